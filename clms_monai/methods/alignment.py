"""The first stage of `clms_plus`: the best model that needs no training."""

import math
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from clms_monai.data.sampler import PatchSampler
from clms_monai.methods.base import Context
from clms_monai.methods.teachers import copy_frozen
from clms_monai.models.intensity import Remapped, are_z_scores
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.norms import find_batch_norms, reestimate_batch_norm
from clms_monai.networks.tone import ToneTranslator
from clms_monai.selection.validators import Validator

_VOLUME_BRIGHTNESS_GAINS = (1.0, 1.3)
_TYPICAL_TONES = ((0.2, 0.5), (0.35, 0.5), (0.3, 0.9))  # `brightness` and `flatten` of a ToneTranslator
_SAMPLED_SLICE_COUNT = 64
_STATISTICS_BATCH_SLICES = 16
_MIN_SCORE_GAIN = 0.03
_MIN_IN_DOMAIN_SCORE = 0.6
_MIN_SCORE_GAIN_OUT_OF_DOMAIN = -0.1


def create_candidate_translators(context: Context) -> list[nn.Module]:
    """Return tone curves to the source's brightness, or to typical ones if that is unknown."""
    model = context.initial_model
    if (brightness := model.spec.source_statistics.brightness) is not None:
        # A camera exposes every image to about one level; in a volume, bright fat or coil regions can darken the organ.
        gains = _VOLUME_BRIGHTNESS_GAINS if context.scans.has_volumes else (1.0,)
        tones = [ToneTranslator(brightness=[gain * mean for mean in brightness]) for gain in gains]
    else:
        channel_count = model.spec.in_channels
        tones = [ToneTranslator(brightness=[mean] * channel_count, flatten=power) for mean, power in _TYPICAL_TONES]
    stride = math.ceil(len(context.scans.indices) / _SAMPLED_SLICE_COUNT)
    images = [scan.image for scan in context.scans.scans[::stride]]
    if model.spec.intensity_range != "unit" and are_z_scores([model.intensity_scale.apply(image) for image in images]):
        return [_preserve_moments(tone, images) for tone in tones]
    return list(tones)


def _preserve_moments(translator: nn.Module, images: Sequence[Tensor]) -> nn.Module:
    """Rescale the output of `translator` to the mean and deviation of `images`, for a network that takes z-scores."""
    deviation, mean = torch.std_mean(torch.cat([image.float().flatten() for image in images]))
    translated = torch.cat([translator(image[None].float()).flatten() for image in images])
    translated_deviation, translated_mean = torch.std_mean(translated)
    factor = float(deviation / translated_deviation.clamp(min=1e-6))
    return Remapped(translator, after=[factor, float(mean - factor * translated_mean)])


def select_translator(model: SegmentationModel, translators: Sequence[nn.Module | None], validator: Validator) -> int:
    """Return the index of the best of `translators`. The first is kept unless another exceeds it by a margin."""
    scores = [validator.score(model.replace(translator=translator))["score"] for translator in translators]
    # Far outside its domain, a model's incorrect masks can be as stable as a translated model's correct ones.
    min_gain = _MIN_SCORE_GAIN if scores[0] > _MIN_IN_DOMAIN_SCORE else _MIN_SCORE_GAIN_OUT_OF_DOMAIN
    scores[0] += min_gain
    return scores.index(max(scores))


def try_target_statistics(
    model: SegmentationModel, sampler: PatchSampler, validator: Validator, rng: torch.Generator, *, max_batches: int
) -> bool:
    """Give `model` the target's batch-norm statistics if they score higher by a margin, and return whether they did."""
    if not find_batch_norms(model):
        return False
    batch_size = math.ceil(_STATISTICS_BATCH_SLICES / sampler.slices_per_patch)
    batch_count = min(max_batches, _SAMPLED_SLICE_COUNT // _STATISTICS_BATCH_SLICES)
    candidate = copy_frozen(model)
    reestimate_batch_norm(candidate, islice(sampler.iterate_epoch(rng, batch_size), batch_count))
    if validator.score(candidate)["score"] < validator.score(model)["score"] + _MIN_SCORE_GAIN:
        return False
    model.load_state_dict(candidate.state_dict())
    return True
