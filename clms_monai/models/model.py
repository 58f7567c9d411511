"""`SegmentationModel`, the in-memory representation of every model."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from monai.transforms import Compose
from torch import Tensor, nn

from clms_monai.acceleration import accelerate
from clms_monai.data.scan import Scan, to_slice_major
from clms_monai.errors import InputError
from clms_monai.models.activations import ScanOutput, get_primary_output, to_exclusive_logits
from clms_monai.models.inferers import MonaiInferer, ScanInferer
from clms_monai.models.intensity import IDENTITY, IntensityScale, Remapped
from clms_monai.models.probing import probe_network
from clms_monai.models.spec import Activation, ModelSpec
from clms_monai.models.views import Predictor, View
from clms_monai.networks.norms import evaluation_mode
from clms_monai.transforms.postprocess import MostLikelyClassd
from clms_monai.transforms.slice_axis import EnsureSliceAxisd
from clms_monai.transforms.steps import STEPS_KEY, RestoreGridd

DictTransform = Callable[[Any], Any]


class Segmentation(NamedTuple):
    """A prediction on the scan's own grid: `labels` (1, *spatial), and `probabilities` (K, *spatial) if requested."""

    labels: Tensor
    probabilities: Tensor | None


class SegmentationModel(nn.Module):
    """A network with everything that is needed to segment a scan.

    Calling the model maps patches (B, C, *patch_size) to class logits: one sigmoid channel for a single class, or else
    softmax channels with the background first. `predict` segments a whole scan.

    Args:
        network: maps patches to logits with `spec.out_channels` channels.
        inferer: a `ScanInferer`, or any MONAI inferer.
        preprocessing: a dictionary transform from `image` and `label` to tensors (C, rows, columns, slices).
        postprocessing: a dictionary transform from `pred` to a label map on the scan's own grid. `pred` holds
            foreground probabilities, or the network's logits if the transform has `takes_logits = True`. Such a
            transform is also given `probabilities` when those are to be restored.
        translator: maps a site's patches to the appearance that `network` expects.
        intensity_scale: maps the model's input to the intensities that `network` was trained on.
    """

    def __init__(
        self,
        network: nn.Module,
        spec: ModelSpec,
        *,
        inferer: Callable[..., Any],
        preprocessing: DictTransform | None = None,
        postprocessing: DictTransform | None = None,
        translator: nn.Module | None = None,
        intensity_scale: IntensityScale = IDENTITY,
    ) -> None:
        super().__init__()
        self.network = network
        self.translator = translator
        self.spec = spec
        self.intensity_scale = intensity_scale
        if not isinstance(inferer, ScanInferer):
            inferer = MonaiInferer(inferer, spatial_dims=spec.spatial_dims)
        self.inferer: ScanInferer = inferer
        self.preprocessing = preprocessing or EnsureSliceAxisd(["image", "label"])
        self.postprocessing = postprocessing or Compose([RestoreGridd("pred"), MostLikelyClassd("pred")])

    @classmethod
    def from_module(
        cls,
        network: nn.Module,
        *,
        spatial_dims: int,
        patch_size: Sequence[int],
        class_names: Sequence[str],
        in_channels: int | None = None,
        activation: Activation | None = None,
        flip_axes: Sequence[int] = (),
        inferer: Callable[..., Any] | None = None,
    ) -> Self:
        """Wrap `network`, without copying or changing it. The model takes images as `network` was trained on them.

        Args:
            spatial_dims: 2 or 3. A 2D network segments a volume slice by slice, along its last axis.
            patch_size: an input size that `network` accepts.
            class_names: the K foreground classes.
            in_channels: by default, that of the network's first convolution.
            activation: by default `softmax` for K + 1 output channels, and `sigmoid` for K. Give `regions` if the
                sigmoid channels overlap; later channels then cover earlier ones in a label map.
            flip_axes: the spatial axes along which training may mirror an image.
            inferer: any MONAI inferer; by default, sliding windows of `patch_size`.
        """
        if isinstance(class_names, str):
            raise InputError(f"class_names must be a sequence of names, such as [{class_names!r}].")
        spec = ModelSpec(
            spatial_dims=spatial_dims,
            in_channels=in_channels or 1,
            class_names=tuple(class_names),
            activation=activation or "softmax",
            patch_size=tuple(patch_size),
            flip_axes=tuple(flip_axes),
        )
        in_channels, out_channels = probe_network(network, patch_size, in_channels)
        spec = replace(spec, in_channels=in_channels)
        if activation is None and out_channels == spec.class_count:
            spec = replace(spec, activation="sigmoid")
        if out_channels != spec.out_channels:
            raise InputError(
                f"class_names={list(class_names)} with activation={spec.activation!r} needs {spec.out_channels} "
                f"output channels, but {type(network).__name__} returns {out_channels}."
            )
        inferer = inferer or SlidingWindowInferer(patch_size, sw_batch_size=4, overlap=0.25, mode="gaussian")
        return cls(network, spec, inferer=inferer)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def replace(self, **changes: Any) -> Self:
        """Return a model that shares this one's parts, except for the constructor arguments in `changes`."""
        names = ("network", "spec", "inferer", "preprocessing", "postprocessing", "translator", "intensity_scale")
        return type(self)(**{name: getattr(self, name) for name in names} | changes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the modules, and share the transforms: MONAI inverts a transform only through the same instance."""
        return self.replace(network=copy.deepcopy(self.network, memo), translator=copy.deepcopy(self.translator, memo))

    def rescale_input(self, intensity_scale: IntensityScale) -> Self:
        """Return the same function for other input units, which `intensity_scale` maps to the network's."""
        if intensity_scale == self.intensity_scale:
            return self
        translator = self.translator
        if translator is not None:
            old_inverse = self.intensity_scale.invert()
            to_old_units = IntensityScale(
                intensity_scale.factor * old_inverse.factor,
                intensity_scale.offset * old_inverse.factor + old_inverse.offset,
            )
            translator = Remapped(translator, before=to_old_units, after=to_old_units.invert())
        return self.replace(translator=translator, intensity_scale=intensity_scale)

    def translate(self, patches: Tensor) -> Tensor:
        """Apply the translator, if there is one, to `patches` (B, C, *patch_size)."""
        return patches if self.translator is None else self.translator(patches)

    def compute_network_logits(self, patches: Tensor) -> Tensor:
        """Return the network's own logits (B, out_channels, *patch_size)."""
        return get_primary_output(self.network(self.intensity_scale.apply(self.translate(patches))), patches.ndim)

    def forward(self, patches: Tensor) -> Tensor:
        return to_exclusive_logits(self.compute_network_logits(patches), self.spec)

    def predict(self, image: Tensor) -> Tensor:
        """Return the integer label map (1, *spatial) of `image` (C, *spatial), on the CPU."""
        scan = self.preprocess(image)
        return self.restore(scan, self.infer(scan.image)).labels

    def preprocess(self, image: Tensor, label: Tensor | None = None, *, case: str = "image") -> Scan:
        """Map `image` (C, *spatial), and its label map (1, *spatial) if given, to the network's grid."""
        data = {"image": _to_meta_tensor(image)}
        if label is not None:
            data["label"] = _to_meta_tensor(label, like=data["image"])
        result = _apply_transforms(self.preprocessing, data)
        if len(result["image"]) != self.spec.in_channels:
            raise InputError(
                f"Expected a channel-first image with {self.spec.in_channels} channel(s), "
                f"got shape {tuple(image.shape)}."
            )
        if self.spec.spatial_dims == 3 and image.ndim != 4:
            raise InputError(f"The network takes volumes (spatial_dims=3), got an image of shape {tuple(image.shape)}.")
        # Half precision resolves the unit range well enough, and halves the cache.
        dtype = torch.half if self.spec.intensity_range == "unit" else torch.float32
        spacing = result.get("pixel_spacing")
        return Scan(
            case,
            to_slice_major(result["image"].to(dtype)),
            None if label is None else to_slice_major(result["label"].byte()),
            result[STEPS_KEY],
            pixel_area=math.prod(spacing[:2]) if spacing else None,
        )

    def infer(self, image: Tensor, *, average_flips: bool = True, view: View | None = None) -> ScanOutput:
        """Apply the inferer to a preprocessed `image` (C, rows, columns, slices). See `infer_scans`."""
        return self.infer_scans([image], average_flips=average_flips, view=view)[0]

    @torch.no_grad()
    def infer_scans(
        self, images: Sequence[Tensor], *, average_flips: bool = True, view: View | None = None
    ) -> list[ScanOutput]:
        """Apply the inferer to preprocessed `images`, each (C, rows, columns, slices), in evaluation mode.

        Args:
            average_flips: False skips the inferer's test-time mirroring.
            view: perturbs each window before it is passed to the model.
        """
        # An inferer pads with a constant in the network's own units, so it is given the images in those.
        model = self.rescale_input(IDENTITY)
        images = [self.intensity_scale.apply(image) for image in images]
        predictor: Predictor = model.compute_network_logits if self.inferer.returns_logits else model
        if view is not None:
            predictor = partial(view, predictor)
        with evaluation_mode(model), accelerate(model, frozen=True):
            outputs = self.inferer.infer_scans(images, predictor, device=self.device, average_flips=average_flips)
        if self.inferer.returns_logits:
            return [ScanOutput(self.spec, logits=logits) for logits in outputs]
        return [ScanOutput(self.spec, probabilities=probabilities) for probabilities in outputs]

    def postprocess(self, output: ScanOutput) -> Tensor:
        """Return the post-processed class indices (1, rows, columns, slices), still on the network's grid."""
        return self._run_postprocessing(output, {STEPS_KEY: ()})["pred"]

    def restore(self, scan: Scan, output: ScanOutput, *, with_probabilities: bool = False) -> Segmentation:
        """Return the post-processed prediction on the grid that `scan` had before preprocessing."""
        data: dict[str, Any] = {STEPS_KEY: scan.steps}
        if with_probabilities and self._postprocessing_takes_logits:
            data["probabilities"] = output.probabilities
        data = self._run_postprocessing(output, data)
        if not with_probabilities:
            return Segmentation(data["pred"], None)
        if "probabilities" not in data:
            raise InputError("The model's postprocessing keeps no probabilities; it needs a MostLikelyClassd step.")
        return Segmentation(data["pred"], data["probabilities"])

    @property
    def _postprocessing_takes_logits(self) -> bool:
        return getattr(self.postprocessing, "takes_logits", False)

    def _run_postprocessing(self, output: ScanOutput, data: dict[str, Any]) -> dict[str, Any]:
        prediction = output.logits if self._postprocessing_takes_logits else output.probabilities
        return _apply_transforms(self.postprocessing, {**data, "pred": prediction})


def _apply_transforms(transforms: DictTransform, data: dict[str, Any]) -> dict[str, Any]:
    # Calling `Compose` itself would wrap errors, and log the scan's header with them.
    steps = transforms.transforms if isinstance(transforms, Compose) else [transforms]
    for transform in steps:
        data = transform(data)
    return data


def _to_meta_tensor(array: Tensor, like: MetaTensor | None = None) -> MetaTensor:
    """Return `array` on the CPU with a geometry: its own, that of `like`, or one whose spacing is unknown."""
    if isinstance(array, MetaTensor):
        return array.detach().cpu()  # type: ignore[return-value]
    meta = {"spacing_known": False} if like is None else like.meta
    return MetaTensor(torch.as_tensor(array).detach().cpu(), meta=dict(meta))
