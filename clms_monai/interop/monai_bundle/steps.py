"""Running and adjusting the single transforms of a bundle's preprocessing and post-processing."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from monai import transforms
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.runtime.devices import is_out_of_memory

CLEANUP_STEPS = (transforms.KeepLargestConnectedComponentd, transforms.RemoveSmallObjectsd, transforms.FillHolesd)
_INTERPOLATING_STEPS = (transforms.Resized, transforms.Zoomd)
_GRID_SAMPLING_STEPS = (
    transforms.Spacingd,
    transforms.ResampleToMatchd,
    transforms.SpatialResampled,
    transforms.Rotated,
    transforms.Affined,
)
RESAMPLING_STEPS = (transforms.Invertd, *_INTERPOLATING_STEPS, *_GRID_SAMPLING_STEPS)


def flatten_transforms(transform: Any) -> Iterator[Any]:
    """Yield the single transforms in any nesting of `Compose` and lists."""
    if isinstance(transform, transforms.Compose):
        transform = transform.transforms
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from flatten_transforms(step)
    elif transform is not None:
        yield transform


def run_step(step: Callable, data: dict[str, Any]) -> dict[str, Any]:
    """Apply one transform, and report its failure as an `InputError`."""
    try:
        return step(data)
    except (RuntimeError, ValueError, KeyError, IndexError, TypeError, ImportError) as error:
        # `Invertd` wraps the errors of the transforms that it inverts.
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, Exception) and is_out_of_memory(cause):
                raise cause from None
            cause = cause.__cause__
        raise InputError(f"the bundle's {type(step).__name__} failed on it: {error}") from error


def use_nearest_interpolation(step: Any) -> Any:
    """Return a variant of `step` for label maps. Interpolating between values 0 and 2 would create class 1."""
    if not isinstance(step, RESAMPLING_STEPS):
        return step
    variant: Any = copy.copy(step)
    key_count = len(step.keys)
    if isinstance(step, transforms.Invertd):
        variant.nearest_interp = (True,) * key_count
        return variant
    variant.mode = ("nearest",) * key_count
    if isinstance(step, _INTERPOLATING_STEPS):
        variant.align_corners = (None,) * key_count
    if isinstance(step, transforms.Resized):
        variant.anti_aliasing = (False,) * key_count
    return variant


def disable_intensity_inversion(step: Any) -> None:
    """Make the inverse of `NormalizeIntensityd` an identity. MONAI's would convert predictions to intensities."""
    if isinstance(step, transforms.NormalizeIntensityd) and isinstance(step.normalizer, transforms.InvertibleTransform):
        step.normalizer.inverse = partial(_pop_transform, step.normalizer)  # type: ignore[method-assign]


def _pop_transform(transform: transforms.InvertibleTransform, data: Tensor) -> Tensor:
    transform.pop_transform(data)
    return data


def moves_last_axis(step: Any) -> bool:
    """Return whether `step` expects the channels on the last axis."""
    if isinstance(step, transforms.EnsureChannelFirstd):
        return step.adjuster.input_channel_dim != 0
    return isinstance(step, transforms.Transposed)
