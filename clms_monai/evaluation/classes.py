"""The classes of an evaluation: from the `classes` parameter, the predictions' records, or the labels themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from clms_monai.errors import InputError
from clms_monai.evaluation.predictions import Predictions, get_recorded_value
from clms_monai.io.cases import Case
from clms_monai.io.class_matching import ClassMatcher, is_placeholder_name, is_reserved_name, normalize_class_name
from clms_monai.io.geometry import Grid
from clms_monai.io.label_layers import find_nonzero_values
from clms_monai.io.label_maps import IGNORE_LABEL, LabelMap
from clms_monai.io.labels import open_label, read_label_layers
from clms_monai.io.validation import format_truncated_list


@dataclass
class _LabelInventory:
    """What the labels contain after `label_map`. `named_values` holds distinct (segment name, value) pairs."""

    values: set[int] = field(default_factory=set)
    named_values: list[tuple[str, int]] = field(default_factory=list)


def resolve_classes(
    cases: Sequence[Case],
    models: Sequence[Predictions],
    grids: Mapping[str, Grid],
    class_names: Sequence[str] | None,
    label_map: LabelMap,
) -> tuple[list[str], list[int] | None]:
    """Return the class names, and the stored value of each class if those values are not 1, 2, 3…

    Args:
        cases: the labelled cases.
        models: the prediction directories.
        grids: the grid of each case, by case id.
        class_names: the names that the caller gave, if any.
        label_map: applies to the labels.
    """
    names = list(class_names or get_recorded_value(models, "classes") or ())
    if len(set(names)) < len(names):
        raise InputError(f"classes: expected distinct names, got {format_truncated_list(names)}.")
    if not names:
        inventory = _collect_label_inventory(cases, grids, label_map)
        return _infer_classes(inventory, cases, models, grids, has_label_map=bool(label_map))
    for model in models:
        if model.record.get("class_values") and get_recorded_class_order(model, names) == list(range(len(names))):
            return names, model.record["class_values"]
    if len(names) == 1 or label_map:
        return names, None
    return names, _infer_class_values(cases, grids, len(names))


def get_recorded_class_order(model: Predictions, class_names: Sequence[str]) -> list[int]:
    """Return the index in `class_names` of each class in the record of `model`.

    Recorded names are matched by name. If none occurs at another index, `class_names` renames them in order.
    """
    recorded_names = model.record.get("classes") or class_names
    indices_by_name = {normalize_class_name(name): index for index, name in enumerate(class_names)}
    order = [indices_by_name.get(normalize_class_name(name), index) for index, name in enumerate(recorded_names)]
    is_reordered = order != list(range(len(order)))
    if is_reordered and any(normalize_class_name(name) not in indices_by_name for name in recorded_names):
        raise InputError(
            f"{model.directory}: has the classes {format_truncated_list(recorded_names)}, "
            f"which do not match the classes {format_truncated_list(class_names)}."
        )
    return order


def _infer_class_values(cases: Sequence[Case], grids: Mapping[str, Grid], class_count: int) -> list[int] | None:
    """Return the labels' values if they have gaps, as 1, 2, 4 do, and none can be mistaken for another class index."""
    value_set: set[int] = set()
    for case in cases:
        inventory = _collect_label_inventory([case], grids, {})
        if inventory.named_values:  # these segments are matched by name, so their values do not identify classes
            return None
        value_set |= inventory.values
        if len(value_set) >= class_count:
            break
    values = sorted(value_set)
    if len(values) != class_count or values[0] != 1 or not class_count < values[-1] < IGNORE_LABEL:
        return None
    is_unambiguous = all(value == index or value > class_count for index, value in enumerate(values, start=1))
    return values if is_unambiguous else None


def _collect_label_inventory(cases: Sequence[Case], grids: Mapping[str, Grid], label_map: LabelMap) -> _LabelInventory:
    inventory = _LabelInventory()
    named_values: dict[tuple[str, int], tuple[str, int]] = {}
    for case in cases:
        assert case.label is not None
        matcher = ClassMatcher(label_map=label_map, ignore_value=case.ignore_value)
        layers, header = read_label_layers(case.label, grids[case.id], matcher, case.label_names)
        segments = header.segments or case.label_names or {}
        values = set(find_nonzero_values(layers))
        has_ignore_label = case.ignore_value is not None or IGNORE_LABEL in label_map.values()
        if has_ignore_label or any(normalize_class_name(name) == "ignore" for name in segments.values()):
            values.discard(IGNORE_LABEL)
        inventory.values |= values
        for value, name in segments.items():
            is_mapped = value in label_map or matcher.find_mapped_segment(name) is not None
            is_class = value not in (0, case.ignore_value) and not is_reserved_name(name)
            if is_class and not is_mapped and not is_placeholder_name(name):
                named_values.setdefault((normalize_class_name(name), value), (name, value))
    inventory.named_values = list(named_values.values())
    return inventory


def _infer_classes(
    inventory: _LabelInventory,
    cases: Sequence[Case],
    models: Sequence[Predictions],
    grids: Mapping[str, Grid],
    *,
    has_label_map: bool,
) -> tuple[list[str], list[int] | None]:
    names_by_value = {value: name for name, value in inventory.named_values}
    names = list({normalize_class_name(name): name for name, _ in inventory.named_values}.values())
    values = sorted(inventory.values | set(names_by_value))
    if len(names) == 1 and set(values) == set(names_by_value) and not has_label_map:
        return names, None
    if set(values) <= {1}:
        return names if len(names) == 1 else ["foreground"], None
    if not _has_one_value_per_name(inventory):
        # Without a common numbering, the values of a prediction are meaningful only through its segment names.
        if all(open_label(model.masks[case.id], grids[case.id]).segments for model in models for case in cases):
            return names, None
        pairs = format_truncated_list(f"{name} = {value}" for name, value in inventory.named_values)
        raise InputError(
            f"The labels number their segments differently ({pairs}). "
            "Set classes to the names of the predictions' values 1, 2, 3…"
        )
    names = [names_by_value.get(value, f"class {value}") for value in values]
    if len(values) == values[-1]:
        return names, None
    if has_label_map or set(values) != set(names_by_value):
        raise InputError(
            f"The labels hold the values {format_truncated_list(values)}, and classes are numbered 1, 2, 3… "
            f"without gaps. Renumber them with label_map, as in '{values[-1]}:1', or set classes."
        )
    return names, values


def _has_one_value_per_name(inventory: _LabelInventory) -> bool:
    names = {normalize_class_name(name) for name, _ in inventory.named_values}
    values = {value for _, value in inventory.named_values}
    return len(names) == len(values) == len(inventory.named_values)
