"""Adapters for an imported bundle's own preprocessing, inferer and post-processing."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.transforms import (
    Activationsd,
    AsDiscreted,
    Invertd,
    LoadImaged,
    ResampleToMatch,
    SaveImaged,
    allow_missing_keys_mode,
)
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.readers import ReaderLayout, emulate_loader
from clms_monai.interop.monai_bundle.steps import (
    CLEANUP_STEPS,
    disable_intensity_inversion,
    flatten_transforms,
    moves_last_axis,
    run_step,
    use_nearest_interpolation,
)
from clms_monai.models.inferers import ScanInferer
from clms_monai.models.views import Predictor
from clms_monai.transforms.load import LoadScand
from clms_monai.transforms.steps import STEPS_KEY

_AFFINE_TOLERANCE = 0.01


def _to_stack(array: Tensor, slice_axis: int) -> Tensor:
    """Convert (C, *spatial) to (C, rows, columns, slices)."""
    return array[..., None] if array.ndim == 3 else array.movedim(slice_axis + 1, -1)


def _from_stack(stack: Tensor, slice_axis: int, ndim: int) -> Tensor:
    return stack[..., 0] if ndim == 3 else stack.movedim(-1, slice_axis + 1)


def _resample_to(array: MetaTensor, reference: MetaTensor, mode: str) -> Tensor:
    return ResampleToMatch(mode=mode, padding_mode="border")(array, reference).as_subclass(Tensor)


def _is_same_grid(first: MetaTensor, second: MetaTensor) -> bool:
    return first.shape[1:] == second.shape[1:] and torch.allclose(first.affine, second.affine, atol=_AFFINE_TOLERANCE)


@dataclass(frozen=True)
class PreprocessingTrace:
    """What the post-processing needs to return to the scan's grid.

    Attributes:
        data: the output of the bundle's preprocessing.
        network_grid: a tensor with the shape and affine of the network's input, before padding.
        scan_grid: a tensor with the shape and affine of the scan, in the reader's layout.
    """

    data: dict[str, Any]
    network_grid: MetaTensor
    scan_grid: MetaTensor


@dataclass(kw_only=True)
class ImportedPreprocessing:
    """Passes a scan to the bundle's transforms as its `LoadImaged` would, and returns (C, rows, columns, slices).

    Args:
        channels: the number of channels in the scan.
        volumes: whether the bundle takes volumes instead of 2D images.
        key: the bundle's key for the network's input.
        input_keys: the keys that the bundle loads, one for each channel. By default, it loads all channels as `key`.
        slice_axis: the spatial axis along which a 2D network is applied to a volume.
        reader_options: the bundle's reader and its arguments, as `extract_reader_options` returns them.
        size_divisors: for each spatial axis, the number that must divide the input's size. The input is padded to fit.
    """

    transforms: Any
    channels: int
    volumes: bool
    key: str = "image"
    input_keys: Sequence[str] = ()
    slice_axis: int = 2
    reader_options: dict[str, Any] = field(default_factory=dict)
    size_divisors: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.layout = ReaderLayout.from_options(self.reader_options, is_volume=self.volumes)
        self.steps = list(flatten_transforms(self.transforms))
        for step in self.steps:
            disable_intensity_inversion(step)

    @property
    def geometry_key(self) -> str:
        """The key whose tensor records the spatial transforms. Concatenating several inputs may lose them."""
        return self.input_keys[0] if self.input_keys else self.key

    @property
    def takes_file_list(self) -> bool:
        """Whether the transforms expect the channels first, as `LoadImaged` returns those of a list of files."""
        return self.volumes and not any(map(moves_last_axis, self.steps))

    def is_skipped_inversion(self, step: Any) -> bool:
        """Return whether `step` inverts by the key of concatenated inputs, which records no transforms."""
        return bool(self.input_keys) and isinstance(step, Invertd) and self.key in step.orig_keys

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        scan = LoadScand("image", channels=self.channels)({"image": data["image"]})["image"]
        if (scan.ndim == 4) != self.volumes:
            expected = "a 3D volume" if self.volumes else "a 2D image"
            raise InputError(f"the model takes {expected}, and the scan has the shape {tuple(scan.shape[1:])}.")
        scan = self.layout.convert_image(scan)
        bundle_data = self._run_transforms(scan)
        image = self._get_network_input(bundle_data)
        scan_grid = MetaTensor(torch.zeros(()).expand(1, *scan.shape[1:]), affine=scan.affine)
        voxels = image.as_tensor().float()
        result = {
            "image": _to_stack(self._pad_to_divisors(voxels, float(voxels.min())), self.slice_axis),
            STEPS_KEY: (PreprocessingTrace(bundle_data, image, scan_grid),),
        }
        if "label" in data:
            label = _resample_to(self.layout.convert_image(data["label"]), image, "nearest")
            result["label"] = _to_stack(self._pad_to_divisors(label.byte(), 0), self.slice_axis)
        if scan.meta["spacing_known"]:
            spacing = self.layout.compute_spacing(image, scan)[: image.ndim - 1]
            if self.volumes:
                del spacing[self.slice_axis]
            result["pixel_spacing"] = spacing
        return result

    def _run_transforms(self, scan: MetaTensor) -> dict[str, Any]:
        images = {self.key: scan}
        if self.input_keys:
            channels = scan.as_tensor().split(1)
            images = {
                key: MetaTensor(channel, meta=dict(scan.meta))
                for key, channel in zip(self.input_keys, channels, strict=True)
            }
        bundle_data: dict[str, Any] = dict(images)
        for step in self.steps:
            if not isinstance(step, LoadImaged):
                bundle_data = run_step(step, bundle_data)
                continue
            for key in images.keys() & set(step.keys):
                is_file_list = self.takes_file_list and len(images[key]) > 1
                bundle_data[key] = emulate_loader(images[key], step, is_file_list=is_file_list)
                bundle_data[f"{key}_meta_dict"] = dict(bundle_data[key].meta)
        return bundle_data

    def _get_network_input(self, bundle_data: dict[str, Any]) -> MetaTensor:
        if self.key not in bundle_data:
            raise InputError(f"the bundle's preprocessing gives no {self.key!r}, the network's input.")
        image = bundle_data[self.key]
        reference = bundle_data.get(self.geometry_key, image)
        if not isinstance(reference, MetaTensor) or tuple(image.shape[1:]) != reference.shape[1:]:
            raise InputError("the bundle's preprocessing lost the scan's geometry.")
        # A transform may have moved the tensor to a GPU.
        voxels = torch.as_tensor(image).as_subclass(Tensor).cpu()
        if not voxels.isfinite().all():
            raise InputError("the bundle's preprocessing gave values that are not finite.")
        return MetaTensor(voxels, meta=dict(reference.meta))

    def _pad_to_divisors(self, array: Tensor, value: float) -> Tensor:
        padding: list[int] = []
        for size, divisor in zip(array.shape[1:], self.size_divisors, strict=False):
            padding = [0, -size % divisor, *padding]
        return F.pad(array, padding, value=value) if any(padding) else array


@dataclass(kw_only=True)
class ImportedInferer(ScanInferer):
    """Runs the bundle's inferer on whole scans in the bundle's own axis order, in single precision.

    Args:
        volumes, slice_axis: as in `ImportedPreprocessing`.
        roi_size: the smaller in-plane side of the inferer's window. It is for information only.
        sw_batch_size: replaces the inferer's own number of windows in one pass.
    """

    inferer: Callable
    volumes: bool
    slice_axis: int = 2
    roi_size: int | None = None
    sw_batch_size: int | None = None
    returns_logits: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.sw_batch_size and hasattr(self.inferer, "sw_batch_size"):
            self.inferer = copy.copy(self.inferer)
            self.inferer.sw_batch_size = self.sw_batch_size  # type: ignore[attr-defined]

    def infer_scans(
        self, images: Sequence[Tensor], predictor: Predictor, *, device: torch.device, average_flips: bool = True
    ) -> list[Tensor]:
        outputs = []
        for image in images:
            batch = _from_stack(image, self.slice_axis, 4 if self.volumes else 3)[None].to(device).float()
            logits = self.inferer(batch, lambda windows: predictor(windows.to(device)))
            outputs.append(_to_stack(logits[0].float().cpu(), self.slice_axis))
        return outputs


@dataclass(kw_only=True)
class ImportedPostprocessing:
    """Applies the bundle's transforms to the network's logits, without its `SaveImaged`.

    Args:
        sigmoid: whether each channel of the logits is an independent class, with none for the background.
        key: the bundle's key for the prediction.
        has_background_channel: whether the transforms expect a background channel before the sigmoid channels.
    """

    transforms: Any
    preprocessing: ImportedPreprocessing
    sigmoid: bool
    key: str = "pred"
    has_background_channel: bool = False
    takes_logits: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.steps = [step for step in flatten_transforms(self.transforms) if not isinstance(step, SaveImaged)]

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        slice_axis = self.preprocessing.slice_axis
        ndim = 4 if self.preprocessing.volumes else 3
        logits = _from_stack(data["pred"], slice_axis, ndim)
        if not data[STEPS_KEY]:
            return {"pred": _to_stack(self.compute_class_indices(logits), slice_axis)}
        (trace,) = data[STEPS_KEY]
        result = {"pred": self.restore_mask(logits, trace)}
        if "probabilities" in data:
            probabilities = _from_stack(data["probabilities"], slice_axis, ndim)
            result["probabilities"] = self.restore_probabilities(probabilities, trace)
        return result

    def restore_mask(self, logits: Tensor, trace: PreprocessingTrace) -> Tensor:
        """Convert `logits` (channels, *spatial) to a mask (1, *scan_shape) with the bundle's own label values."""
        class_count = self._count_classes(logits)
        logits = self.prepend_background(_remove_padding(logits, trace))
        bundle_data = {**trace.data, self.key: MetaTensor(logits, meta=dict(trace.network_grid.meta))}
        for step in self._list_restoring_steps():
            if _is_label_map(bundle_data.get(self.key), class_count):
                step = use_nearest_interpolation(step)
            bundle_data = run_step(step, bundle_data)
        pred = bundle_data[self.key]
        if not isinstance(pred, MetaTensor) or not _is_same_grid(pred, trace.scan_grid):
            raise InputError("the bundle's transforms do not bring its mask back to the scan's own grid.")
        mask = self.preprocessing.layout.permute_axes(self.to_label_map(pred, class_count))
        return (mask.clamp(max=1) if class_count == 1 else mask).byte()

    def restore_probabilities(self, probabilities: Tensor, trace: PreprocessingTrace) -> Tensor:
        """Resample `probabilities` (K, *spatial) to (K, *scan_shape)."""
        unpadded = MetaTensor(_remove_padding(probabilities, trace).float(), affine=trace.network_grid.affine)
        return self.preprocessing.layout.permute_axes(_resample_to(unpadded, trace.scan_grid, "bilinear"))

    def compute_class_indices(self, logits: Tensor) -> Tensor:
        """Convert `logits` (channels, *spatial) to class indices (1, *spatial) on the same grid.

        Only the activation, discretisation and clean-up steps run. Others may need the image, or renumber the classes.
        """
        bundle_data = {self.key: MetaTensor(self.prepend_background(logits))}
        is_discrete = False
        for step in self.steps:
            if isinstance(step, Activationsd | AsDiscreted) or (is_discrete and isinstance(step, CLEANUP_STEPS)):
                with allow_missing_keys_mode(step):
                    bundle_data = run_step(step, bundle_data)
                is_discrete |= isinstance(step, AsDiscreted) and self.key in step.keys
        return self.to_label_map(bundle_data[self.key], self._count_classes(logits)).byte()

    def prepend_background(self, logits: Tensor) -> Tensor:
        """Return `logits` with as many channels as the bundle's transforms expect."""
        return torch.cat([-logits.amax(0, keepdim=True), logits]) if self.has_background_channel else logits

    def to_label_map(self, pred: Tensor, class_count: int) -> Tensor:
        """Convert the transforms' output (labels, binary masks, probabilities or logits) to labels (1, *spatial)."""
        pred = pred.as_subclass(Tensor).float().cpu()
        if not self.sigmoid and len(pred) > 1:
            return pred.max(0, keepdim=True).indices
        if not self.sigmoid or len(pred) < class_count:
            return pred.round()
        are_logits = pred.min() < 0 or pred.max() > 1
        masks = pred[-class_count:] > (0 if are_logits else 0.5)
        labels = torch.zeros_like(masks[0], dtype=torch.uint8)
        # Smaller regions are written last, so that none is overwritten entirely.
        for index in masks.flatten(1).sum(1).argsort(descending=True, stable=True).tolist():
            labels[masks[index]] = index + 1
        return labels[None]

    def _count_classes(self, logits: Tensor) -> int:
        return len(logits) if self.sigmoid else len(logits) - 1

    def _list_restoring_steps(self) -> list[Any]:
        """Return the steps, with an inversion of the preprocessing at the end if they have none."""
        geometry_key = self.preprocessing.geometry_key
        steps = [step for step in self.steps if not self.preprocessing.is_skipped_inversion(step)]
        if any(isinstance(step, Invertd) for step in steps):
            return steps
        return [*steps, Invertd(self.key, self.preprocessing.transforms, orig_keys=geometry_key, nearest_interp=True)]


def _remove_padding(array: Tensor, trace: PreprocessingTrace) -> Tensor:
    return array[(slice(None), *(slice(size) for size in trace.network_grid.shape[1:]))]


def _is_label_map(pred: Any, class_count: int) -> bool:
    """Return whether `pred` holds label values. A binary mask of 0 and 1 is safe to interpolate and round."""
    if not isinstance(pred, Tensor) or len(pred) > 1:
        return False
    return class_count > 1 or bool(pred.max() > 1 and (pred == pred.long()).all())
