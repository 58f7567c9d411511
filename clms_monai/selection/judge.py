"""The rules by which an adapted model is accepted without labels."""

from dataclasses import dataclass, replace

import torch

from clms_monai.data.sampler import PatchSampler
from clms_monai.data.scan import Scan
from clms_monai.models.model import SegmentationModel
from clms_monai.selection.selector import CandidateSelector
from clms_monai.selection.validators import Scores, StabilityValidator

_MIN_PLAUSIBILITY = 0.1


@dataclass(frozen=True, kw_only=True)
class Judge:
    """The settings of label-free model selection. It holds no state, so one instance can serve many runs.

    Args:
        margin: by how much a candidate's score must exceed the unadapted model's.
        cost: the score penalty for each earlier candidate. Errors accumulate while stability still rises slowly.
        patience: stop after this many consecutive candidates that are not the best.
        tolerance: a class whose size differs from the source's by this factor, either way, keeps 1/e of its score.
        windows: about how many slices each candidate is scored on.
    """

    margin: float = 0.03
    cost: float = 0.003
    patience: int = 2
    tolerance: float = 4.0
    windows: int = 160

    def create_validator(
        self, initial_model: SegmentationModel, sampler: PatchSampler, *, max_windows: int, use_labels: bool
    ) -> StabilityValidator:
        """Return a validator on a fixed sample of the sampler's scans.

        Args:
            max_windows: lowers `windows`.
            use_labels: scans that have a label are selected first, and are scored against it.
        """
        scans = select_validation_samples(sampler, min(self.windows, max_windows), use_labels=use_labels)
        return StabilityValidator(scans, initial_model, size_tolerance=self.tolerance)

    def create_selector(self, validator: StabilityValidator) -> CandidateSelector:
        return CandidateSelector(validator, early_stopping_count=self.patience, candidate_penalty=self.cost)

    def get_rejection_reason(self, unadapted: Scores, candidate: Scores) -> str | None:
        """Return why `candidate` does not replace the `unadapted` model, or None if it does."""
        required_score = unadapted["score"] + self.margin
        if candidate["score"] < required_score:
            return f"no candidate reached the required score {required_score:.3f} (best {candidate['score']:.3f})"
        # A site's structures may differ in size from the source's, so size alone suffices only if the
        # unadapted model's masks have an implausible size.
        if candidate["stability"] < unadapted["stability"] and unadapted["plausibility"] > _MIN_PLAUSIBILITY:
            return "the best candidate's masks were closer to the source's size, but less stable"
        return None


def select_validation_samples(sampler: PatchSampler, window_count: int, *, use_labels: bool) -> list[Scan]:
    """Return scans that hold about `window_count` windows, or all scans if they hold fewer.

    A 2D network is scored on every second slice of twice as many volumes, which covers more patients at the same cost.
    """
    scan_indices = sampler.select_scans(torch.Generator().manual_seed(0), 2 * window_count, labelled_first=use_labels)
    scans = [sampler.scans[index] for index in scan_indices]
    if not use_labels:
        scans = [replace(scan, label=None) for scan in scans]
    if sum(map(sampler.count_windows, scans)) <= window_count:
        return scans
    if sampler.spatial_dims == 3 or not sampler.has_volumes:
        return [scan for index, scan in enumerate(scans) if index % 2 == 0 or scan.label is not None]
    return [_subsample_slices(scan, max(2, round(sampler.count_windows(scan) / window_count))) for scan in scans]


def _subsample_slices(scan: Scan, stride: int) -> Scan:
    label = None if scan.label is None else scan.label[..., ::stride]
    return Scan(scan.case, scan.image[..., ::stride], label)
