"""nnU-Net's preprocessing, from a scan in any format to the network's grid."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from torch import Tensor

from clms_monai.data.scan import to_slice_major
from clms_monai.errors import InputError, create_unknown_name_error
from clms_monai.interop.nnunet.grid import NetworkGrid, Reorientation, create_resampler
from clms_monai.interop.nnunet.library import import_nnunet
from clms_monai.interop.nnunet.plans import NormalizationName
from clms_monai.interop.nnunet.readers import get_reader_view
from clms_monai.transforms.load import LoadScand
from clms_monai.transforms.steps import record_step

_MAX_VOXEL_COUNT = 2**31


class NnunetPreprocessing(Transform):
    """Reorient, crop, normalise and resample `image` and any `label` to (C, rows, columns, slices), as nnU-Net does.

    A scan that states no voxel size, such as a plain tensor, is taken to have the network's.

    Args:
        reader: the plans' `image_reader_writer`.
        transpose_forward: the plans' permutation of the reader's axes.
        spacing: the network's voxel size in nnU-Net's axis order. A 2D network has none between slices.
        normalization: for each channel, `scheme`, `use_mask` and, for CT, `properties`.
        resampling: `function` and `arguments` for each of `data`, `seg` and `probabilities`.
    """

    def __init__(
        self,
        *,
        reader: str,
        transpose_forward: Sequence[int],
        spacing: Sequence[float],
        normalization: Sequence[Mapping[str, Any]],
        resampling: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self.reader = reader
        self.transpose_forward = tuple(transpose_forward)
        self.spacing = tuple(spacing)
        self.normalizers = [_create_normalizer(**channel) for channel in normalization]
        self.resamplers = {name: create_resampler(**entry) for name, entry in resampling.items()}
        self.load = LoadScand("image", channels=len(normalization))

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image: MetaTensor = self.load(data)["image"]
        if image.ndim not in (3, 4) or (image.ndim == 3 and len(self.spacing) == 3):
            expected = "(C, X, Y, Z)" if len(self.spacing) == 3 else "(C, X, Y) or (C, X, Y, Z)"
            raise InputError(f"Expected an image of shape {expected}, got shape {tuple(image.shape)}.")
        view = get_reader_view(image, self.reader)
        order = tuple(view.order[axis] for axis in self.transpose_forward)
        reorientation = Reorientation(view.flips, order, is_2d=image.ndim == 3)
        if view.spacing is None:
            scan_spacing = (max(self.spacing), *self.spacing)[-3:]
        else:
            scan_spacing = tuple(view.spacing[axis] for axis in self.transpose_forward)
        network_spacing = (scan_spacing[0], *self.spacing)[-3:]

        volume = reorientation.apply(image.as_tensor().float().numpy())
        box = _find_nonzero_box(volume)
        volume = self._normalize(volume[:, *box])
        shape = _compute_shape(volume.shape[1:], scan_spacing, network_spacing)
        grid = NetworkGrid(
            tuple(image.shape[1:]), reorientation, box, scan_spacing, network_spacing, self.resamplers["probabilities"]
        )
        result = record_step(data, grid)
        result["image"] = _to_tensor(self.resamplers["data"](volume, shape, scan_spacing, network_spacing))
        if "label" in data:
            label = reorientation.apply(np.asarray(data["label"]))[:, *box].astype(np.int16)
            result["label"] = _to_tensor(self.resamplers["seg"](label, shape, scan_spacing, network_spacing)).byte()
        has_millimetres = view.spacing is not None and self.reader != "NaturalImage2DIO"
        result["pixel_spacing"] = network_spacing[1:] if has_millimetres else None
        return result

    def _normalize(self, volume: np.ndarray) -> np.ndarray:
        """Return a normalised copy of the cropped `volume` (C, slices, rows, columns)."""
        volume = volume.copy(order="K")
        if not np.isfinite(volume).all():
            raise InputError("The image contains NaN or infinite values.")
        region = None
        if any(normalizer.use_mask_for_norm for normalizer in self.normalizers):
            is_inside = import_nnunet("preprocessing.cropping.cropping").create_nonzero_mask(volume)
            region = is_inside.astype(np.int8) - 1  # nnU-Net marks the outside with -1
        for channel, normalizer in enumerate(self.normalizers):
            try:
                volume[channel] = normalizer.run(volume[channel], region)
            except AssertionError as error:
                raise InputError(f"{type(normalizer).__name__} does not accept channel {channel}: {error}.") from error
        return volume


def _create_normalizer(*, scheme: str, use_mask: bool, properties: Mapping[str, float] | None = None) -> Any:
    valid_schemes = get_args(NormalizationName.__value__)
    if scheme not in valid_schemes:
        raise create_unknown_name_error("normalisation scheme", scheme, valid_schemes)
    module = import_nnunet("preprocessing.normalization.default_normalization_schemes")
    return getattr(module, scheme)(use_mask_for_norm=use_mask, intensityproperties=dict(properties or {}))


def _find_nonzero_box(volume: np.ndarray) -> tuple[slice, ...]:
    """Return the box of `crop_to_nonzero`, without its filling of holes, which is slow and cannot change the box."""
    is_nonzero = volume.any(axis=0)
    box = []
    for other_axes in ((1, 2), (0, 2), (0, 1)):
        indices = np.flatnonzero(is_nonzero.any(axis=other_axes))
        box.append(slice(int(indices[0]), int(indices[-1]) + 1) if indices.size else slice(None))
    return tuple(box)


def _compute_shape(shape: Sequence[int], spacing: Sequence[float], new_spacing: Sequence[float]) -> list[int]:
    compute_new_shape = import_nnunet("preprocessing.resampling.default_resampling").compute_new_shape
    new_shape = compute_new_shape(shape, spacing, new_spacing).tolist()
    if not 0 < math.prod(new_shape) <= _MAX_VOXEL_COUNT:
        raise InputError(
            f"The scan's non-zero region of {tuple(shape)} voxels of {np.round(spacing, 4).tolist()} mm would have the "
            f"shape {tuple(new_shape)} at the model's {np.round(new_spacing, 4).tolist()} mm. Check its voxel size."
        )
    return new_shape


def _to_tensor(volume: np.ndarray) -> Tensor:
    """Convert (C, slices, rows, columns) to (C, rows, columns, slices)."""
    return to_slice_major(torch.from_numpy(np.ascontiguousarray(volume)).movedim(1, -1))
