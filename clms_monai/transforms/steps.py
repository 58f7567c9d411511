"""The history of spatial operations on a scan, and the transform that inverts them."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import torch
from monai.transforms import MapTransform
from torch import Tensor

STEPS_KEY = "grid_steps"


class GridStep(Protocol):
    """An invertible spatial operation."""

    def undo(self, array: Tensor) -> Tensor: ...


def record_step(data: Mapping[Hashable, Any], step: GridStep) -> dict[Hashable, Any]:
    """Return a shallow copy of `data` with `step` appended to its history."""
    return {**data, STEPS_KEY: (*data.get(STEPS_KEY, ()), step)}


class RestoreGridd(MapTransform):
    """Map foreground probabilities (K, H, W, D) back to the scan's original grid. Apply thresholds afterwards."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        if STEPS_KEY not in data:
            raise KeyError(f"RestoreGridd needs the '{STEPS_KEY}' entry that preprocessing made for this scan.")
        result = dict(data)
        for key in self.key_iterator(result):
            result[key] = result[key].as_subclass(torch.Tensor)
            for step in reversed(data[STEPS_KEY]):
                result[key] = step.undo(result[key])
        return result
