"""Reorient a scan to (C, H, W, D), with slices in its acquisition plane and in radiological orientation."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import look_up_option
from nibabel.orientations import io_orientation
from torch import Tensor

from clms_monai.io.geometry import Grid
from clms_monai.transforms.steps import record_step

_ALWAYS_PREFIX = "always_"
_PLANE_NORMALS = {
    f"{prefix}{name}": axis
    for prefix in ("", _ALWAYS_PREFIX)
    for axis, name in enumerate(("sagittal", "coronal", "axial"))
}
_MIN_ANISOTROPY = 1.25  # the ratio of the largest to the median spacing that identifies the slice axis


def get_acquisition_axis(image: MetaTensor, plane: str = "axial") -> int:
    """Return the slice axis of `image` (C, X, Y, Z), from 0 to 2.

    In order of priority, it is the DICOM slice axis, the only axis of length 1, an axis with distinctly coarser
    spacing, or the normal of `plane`. The prefix `always_` in `plane` disables the first and the third rule.
    """
    use_acquisition = not plane.startswith(_ALWAYS_PREFIX)
    if use_acquisition and "slice_axis" in image.meta:
        return int(image.meta["slice_axis"])
    if image.shape[1:].count(1) == 1:
        return image.shape[1:].index(1)
    affine = np.asarray(image.affine)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if use_acquisition and spacing.max() >= _MIN_ANISOTROPY * np.median(spacing):
        return int(spacing.argmax())
    return io_orientation(affine)[:, 0].tolist().index(look_up_option(plane, _PLANE_NORMALS))


@dataclass(frozen=True)
class Reorientation:
    """The flips and the permutation that map a scan's array to (C, H, W, D), and the spacing along those axes.

    Attributes:
        spacing: along H and W, in mm, or None if the file does not state it.
        slice_spacing: the same along D. It is None for a 2D image too.
    """

    order: tuple[int, ...]
    flips: tuple[int, ...]
    spacing: tuple[float, float] | None
    slice_spacing: float | None = None

    @classmethod
    def from_image(cls, image: MetaTensor, plane: str) -> Reorientation:
        """Compute the reorientation of `image` (C, X, Y[, Z]). `plane` is as in `OrientSlicesd`."""
        if image.ndim == 3 and not image.meta.get("spacing_known", False):
            return cls((1, 0), (), None)
        affine = Grid.from_image(image).affine
        world_axes, signs = io_orientation(affine).T
        slice_axis = get_acquisition_axis(image, plane) if image.ndim == 4 else 2
        rows, columns = sorted({0, 1, 2} - {slice_axis}, key=lambda axis: -world_axes[axis])
        voxel_size = np.linalg.norm(affine[:3, :3], axis=0)
        spacing = None
        slice_spacing = None
        if image.meta.get("spacing_known", True):
            spacing = (float(voxel_size[rows]), float(voxel_size[columns]))
            slice_spacing = float(voxel_size[slice_axis]) if image.ndim == 4 else None
        # Every axis runs towards left, posterior or inferior, which is how radiologists view slices.
        spatial_dims = image.ndim - 1
        flips = tuple(axis for axis in range(spatial_dims) if signs[axis] > 0)
        return cls((rows, columns, slice_axis)[:spatial_dims], flips, spacing, slice_spacing)

    def apply(self, array: Tensor) -> Tensor:
        """Map (C, X, Y[, Z]) to (C, H, W, D)."""
        array = array.flip([axis + 1 for axis in self.flips]).permute(0, *(axis + 1 for axis in self.order))
        return array if array.ndim == 4 else array[..., None]

    def undo(self, array: Tensor) -> Tensor:
        """Map (C, H, W, D) to (C, X, Y[, Z])."""
        if len(self.order) == 2:
            array = array[..., 0]
        return array.permute(0, *(np.argsort(self.order) + 1).tolist()).flip([axis + 1 for axis in self.flips])


class OrientSlicesd(MapTransform):
    """Reorient to (C, H, W, D). The result does not depend on the order and direction of the axes in the file.

    A 2D image becomes one slice. The first key determines the reorientation of all keys.
    `pixel_spacing` and `slice_spacing` are added to the dictionary.

    Args:
        plane: axial, coronal or sagittal; used only if the scan does not determine its own plane. With the
            prefix `always_`, as in `always_axial`, it is used regardless of the acquisition.
    """

    def __init__(self, keys: KeysCollection, *, plane: str = "axial", allow_missing_keys: bool = True) -> None:
        super().__init__(keys, allow_missing_keys)
        look_up_option(plane, _PLANE_NORMALS)
        self.plane = plane

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        step = Reorientation.from_image(data[self.keys[0]], self.plane)
        result = record_step(data, step)
        for key in self.key_iterator(result):
            result[key] = step.apply(result[key].as_tensor())
        result["pixel_spacing"] = step.spacing
        result["slice_spacing"] = step.slice_spacing
        return result
