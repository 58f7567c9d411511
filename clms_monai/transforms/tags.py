"""Slice tags: which classes each slice of a scan contains."""

import re
from collections.abc import Sequence

import torch
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.transforms.orient import get_acquisition_axis

_RANGE_PATTERN = re.compile(r"(\d+)(?:\.0)?(?:[-\u2013](\d+))?")


def create_tag_masks(text: str, classes: Sequence[str], image: MetaTensor, plane: str = "axial") -> list[MetaTensor]:
    """Create a mask (1, X, Y[, Z]) for each class, which is 1 in the slices that `text` lists.

    Args:
        text: tags such as `rv: 2-7; lv: 1-4 6`, or `none`. Slice indices start at 0 and follow the order of `image`.
            With a single class, its name is optional.
        classes: the names of the foreground classes.
        image: the scan, (C, X, Y[, Z]).
        plane: as in `OrientSlicesd`.
    """
    slice_count = 1
    broadcast_shape = [1] * image.ndim
    if image.ndim == 4:
        slice_axis = get_acquisition_axis(image, plane) + 1
        slice_count = image.shape[slice_axis]
        broadcast_shape[slice_axis] = slice_count
    tags = _parse_tags(text, classes, slice_count)
    return [MetaTensor(row.view(broadcast_shape).expand(1, *image.shape[1:]), meta=image.meta) for row in tags]


def _parse_tags(text: str, classes: Sequence[str], slice_count: int) -> torch.Tensor:
    """Return a uint8 tensor (K, slice_count) that is 1 where a class is present."""
    tags = torch.zeros(len(classes), slice_count, dtype=torch.uint8)
    if text.strip().casefold() == "none":
        return tags
    names = [name.casefold() for name in classes]
    for part in filter(str.strip, text.casefold().split(";")):
        name, _, ranges = part.rpartition(":")
        name = name.strip()
        if not name and len(names) == 1:
            name = names[0]
        if name not in names:
            raise InputError(f"the tags {text!r} must start each part with one of {', '.join(classes)} and a colon.")
        for item in re.sub(r"\s*([-\u2013])\s*", r"\1", ranges).replace(",", " ").split():
            indices = _parse_range(item)
            if not indices or indices[-1] >= slice_count:
                raise InputError(f"the tags {text!r} must be slices from 0 to {slice_count - 1}, such as 3-8.")
            tags[names.index(name), indices.start : indices.stop] = 1
    return tags


def _parse_range(text: str) -> range:
    """Parse `3` or the inclusive `3-8`. Invalid text gives an empty range."""
    match = _RANGE_PATTERN.fullmatch(text)
    if match is None:
        return range(0)
    return range(int(match[1]), int(match[2] or match[1]) + 1)
