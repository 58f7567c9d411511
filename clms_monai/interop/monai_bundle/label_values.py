"""The label values and region order of a bundle, measured by passing constant logits to its post-processing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import torch
from monai.data import MetaTensor
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.components import ImportedPostprocessing
from clms_monai.interop.monai_bundle.steps import CLEANUP_STEPS, RESAMPLING_STEPS, run_step

_PROBE_SIZE = 8
_PROBE_LOGIT = 20.0
_MAX_LABEL_VALUE = 255


class MergedClassesError(InputError):
    """The post-processing does not give each class its own mask value."""


@dataclass(frozen=True)
class LabelEncoding:
    """How a bundle's output channels become mask values. The fields are stored in the model's record.

    Attributes:
        activation: `softmax`, `sigmoid`, or `regions` for sigmoid channels that the bundle merges into one label map.
        class_values: the mask value of each class, or None if the values are 1 to K.
        region_order: for `regions`, the channel indices in the order in which they overwrite each other.
    """

    activation: str
    class_values: list[int] | None = None
    region_order: list[int] | None = None


def measure_label_encoding(postprocessing: ImportedPostprocessing, class_names: Sequence[str]) -> LabelEncoding:
    """Return the encoding of `postprocessing`.

    Raises:
        MergedClassesError: if two classes get the same value, or a value does not fit in a byte.
    """
    activation = "sigmoid" if postprocessing.sigmoid else "softmax"
    class_count = len(class_names)
    if class_count == 1:
        return LabelEncoding(activation)  # a single class always gets the value 1
    outputs = [_run_probe(postprocessing, class_count, [index]) for index in range(class_count)]
    if len(outputs[0]) > 1:
        return LabelEncoding(activation)  # `to_label_map` numbers the channels
    values = [_get_centre_value(output) for output in outputs]
    _validate_values(values, class_names)
    region_order = None
    if postprocessing.sigmoid:
        activation = "regions"
        region_order = _measure_region_order(postprocessing, values)
    values = _assign_missing_values(values)
    is_consecutive = values == list(range(1, class_count + 1))
    return LabelEncoding(activation, None if is_consecutive else values, region_order)


def _run_probe(postprocessing: ImportedPostprocessing, class_count: int, active_classes: list[int]) -> Tensor:
    """Return the output of the steps that map values, for logits in which only `active_classes` are present."""
    preprocessing = postprocessing.preprocessing
    shape = [_PROBE_SIZE] * (3 if preprocessing.volumes else 2)
    logits = torch.full((class_count, *shape), -_PROBE_LOGIT)
    logits[active_classes] = _PROBE_LOGIT
    if not postprocessing.sigmoid:
        logits = torch.cat([torch.zeros(1, *shape), logits])
    data = {
        preprocessing.key: MetaTensor(torch.ones(preprocessing.channels, *shape)),
        postprocessing.key: MetaTensor(postprocessing.prepend_background(logits)),
    }
    for step in postprocessing.steps:
        if not isinstance(step, (*RESAMPLING_STEPS, *CLEANUP_STEPS)):
            with suppress(InputError):  # the step needs a real scan, for example to crop it
                data = run_step(step, data)
    return torch.as_tensor(data[postprocessing.key])


def _get_centre_value(label_map: Tensor) -> int:
    return round(float(label_map[tuple(size // 2 for size in label_map.shape)]))


def _validate_values(values: list[int], class_names: Sequence[str]) -> None:
    for name, value in zip(class_names, values, strict=True):
        if not 0 <= value <= _MAX_LABEL_VALUE:
            raise MergedClassesError(
                f"the bundle's postprocessing gives {name} the value {value}, and masks hold 0 to {_MAX_LABEL_VALUE}. "
                "Give a config without the step that renumbers the classes."
            )
    for first, second in combinations(range(len(values)), 2):
        if values[first] == values[second] != 0:
            raise MergedClassesError(
                f"the bundle's postprocessing gives both {class_names[first]} and {class_names[second]} the value "
                f"{values[first]}. Give a config without the step that merges the classes."
            )


def _assign_missing_values(values: list[int]) -> list[int]:
    """Give an unused value to each class that the post-processing removes, so that every class can be declared."""
    unused_values = (value for value in range(1, _MAX_LABEL_VALUE + 1) if value not in values)
    return [value or next(unused_values) for value in values]


def _measure_region_order(postprocessing: ImportedPostprocessing, values: list[int]) -> list[int]:
    """Sort the channels by the number of other channels that they cover where both are present."""
    covered_counts = [0] * len(values)
    for pair in combinations(range(len(values)), 2):
        visible_value = _get_centre_value(_run_probe(postprocessing, len(values), list(pair)))
        for index in pair:
            if values[index] == visible_value:
                covered_counts[index] += 1
    return sorted(range(len(values)), key=covered_counts.__getitem__)
