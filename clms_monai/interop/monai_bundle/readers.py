"""The axis order and affine that a bundle's image reader would give, without that reader."""

import ast
import copy
from dataclasses import dataclass
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import LoadImaged
from monai.utils import MetaKeys, SpaceKeys, get_equivalent_dtype
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.items import find_components

_LOADER_NAMES = ("LoadImaged", "LoadImageD", "LoadImageDict")
# `LoadImaged` passes every other argument to its reader.
_LOADER_ARGUMENTS = {
    "keys",
    "dtype",
    "meta_keys",
    "meta_key_postfix",
    "overwriting",
    "image_only",
    "ensure_channel_first",
    "simple_keys",
    "prune_meta_pattern",
    "prune_meta_sep",
    "allow_missing_keys",
    "expanduser",
}
_READER_NAMES = ("", "itkreader", "nibabelreader", "nrrdreader", "numpyreader", "pilreader", "pydicomreader")
# Options that change the voxels or their order, and are not reproduced, with their defaults.
_UNSUPPORTED_OPTIONS = {"as_closest_canonical": False, "index_order": "F", "swap_ij": True, "converter": None}


def extract_reader_options(items: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `items` without the reader arguments of its `LoadImaged` steps, and those arguments.

    The steps can then be built whether or not the reader's package, such as `itk`, is installed.
    """
    items = copy.deepcopy(items)
    options: dict[str, Any] = {}
    for loader in find_components(items, _LOADER_NAMES):
        names = [name for name in loader if name not in _LOADER_ARGUMENTS and not name.startswith("_")]
        loader_options = {name: _follow_reference(loader.pop(name), items) for name in names}
        loader_options |= _parse_reader(loader_options.pop("reader", None), items)
        if options and loader_options and options != loader_options:
            raise InputError(f"the bundle's LoadImaged steps use different readers: {options} and {loader_options}.")
        options = options or loader_options
    return items, options


def _follow_reference(value: Any, items: dict[str, Any]) -> Any:
    if not (isinstance(value, str) and value.startswith("@")):
        return value
    target: Any = items
    for part in value.split("::")[1:]:  # the first part is the key under which `items` is stored
        target = target[int(part) if isinstance(target, list) else part]
    return _follow_reference(target, items)


def _parse_reader(reader: Any, items: dict[str, Any]) -> dict[str, Any]:
    """Return the name and arguments of a reader that is given as a name, a component or a constructor call."""
    if reader is None:
        return {}
    if isinstance(reader, dict):
        arguments = {name: _follow_reference(value, items) for name, value in reader.items() if name[0] != "_"}
        return {"reader": reader.get("_target_"), **arguments}
    if not (isinstance(reader, str) and reader.startswith("$")):
        return {"reader": reader}
    try:
        call = ast.parse(reader[1:].strip(), mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            return {"reader": ast.unparse(call)}
        arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except SyntaxError, ValueError:
        return {"reader": reader.removeprefix("$")}  # `ReaderLayout.from_options` rejects it by name
    return {"reader": ast.unparse(call.func), **arguments}


@dataclass(frozen=True)
class ReaderLayout:
    """How a MONAI reader's output differs from a scan as this package reads it.

    Attributes:
        reverses_axes: the spatial axes are in reverse order. As in MONAI, the affine is not permuted with them.
        uses_lps: the affine maps to LPS coordinates instead of RAS.
    """

    reverses_axes: bool = False
    uses_lps: bool = False

    @classmethod
    def from_options(cls, options: dict[str, Any], *, is_volume: bool) -> ReaderLayout:
        """Return the layout for the options of `extract_reader_options`, or raise `InputError` if it is unknown."""
        reader = options.get("reader") or ""
        name = str(reader).rpartition(".")[2].lower()
        if name not in _READER_NAMES:
            raise InputError(
                f"the bundle's reader {reader} is not supported. Use one of MONAI's readers in its config."
            )
        for option, default in _UNSUPPORTED_OPTIONS.items():
            value = options.get(option, default)
            # The scan is converted to the network's channel count in any case.
            is_rgb_conversion = option == "converter" and str(value).replace('"', "'").endswith(".convert('RGB')")
            if value != default and not is_rgb_conversion:
                raise InputError(
                    f"the bundle's reader option {option}={value!r} is not supported. Use a transform in its place."
                )
        for option in ("reverse_indexing", "affine_lps_to_ras"):
            if not isinstance(options.get(option, False), bool):
                raise InputError(f"the bundle's reader option {option} must be true or false, not {options[option]!r}.")
        reverses_axes = False
        if name == "itkreader":
            reverses_axes = options.get("reverse_indexing", False)
        elif name in ("", "pilreader") and not is_volume:
            reverses_axes = not options.get("reverse_indexing", True)
        return cls(reverses_axes, uses_lps=not options.get("affine_lps_to_ras", True))

    def permute_axes(self, array: Tensor) -> Tensor:
        """Convert (C, *spatial) to the reader's axis order, or back."""
        return array.permute(0, *range(array.ndim - 1, 0, -1)) if self.reverses_axes else array

    def convert_image(self, image: MetaTensor) -> MetaTensor:
        """Return a copy of `image` (C, *spatial) in this layout."""
        converted = MetaTensor(self.permute_axes(image.as_tensor()).clone(), meta=copy.deepcopy(image.meta))
        if self.uses_lps:
            converted.affine[:2] *= -1
            converted.meta[MetaKeys.SPACE] = SpaceKeys.LPS
        converted.meta[MetaKeys.ORIGINAL_AFFINE] = converted.affine.clone()
        converted.meta[MetaKeys.SPATIAL_SHAPE] = converted.shape[1:]
        return converted

    def compute_spacing(self, image: MetaTensor, scan: MetaTensor) -> list[float]:
        """Return the true voxel spacing of `image`, which the bundle's transforms made from the converted `scan`."""
        if not self.reverses_axes:
            return [float(length) for length in image.pixdim]
        axis_count = scan.ndim - 1
        scan_axes = scan.affine[:axis_count, :axis_count]
        image_to_scan_index = torch.linalg.solve(scan_axes, image.affine[:axis_count, :axis_count])
        return (scan_axes.flip(1) @ image_to_scan_index).norm(dim=0).tolist()


def emulate_loader(image: MetaTensor, loader: LoadImaged, *, is_file_list: bool) -> MetaTensor:
    """Return `image` (C, *spatial) with the dtype and channel axis that `loader` would give.

    MONAI's readers omit a single channel. They put the channels of one file last, and those of a list of files first.
    """
    settings = loader._loader
    voxels = image.as_tensor().clone()
    if settings.dtype is not None:
        voxels = voxels.to(get_equivalent_dtype(settings.dtype, Tensor))
    meta = copy.deepcopy(image.meta)
    if settings.ensure_channel_first or is_file_list:
        return MetaTensor(voxels, meta=meta)
    if len(voxels) == 1:
        return MetaTensor(voxels[0], meta={**meta, MetaKeys.ORIGINAL_CHANNEL_DIM: torch.nan})
    return MetaTensor(voxels.movedim(0, -1), meta={**meta, MetaKeys.ORIGINAL_CHANNEL_DIM: -1})
