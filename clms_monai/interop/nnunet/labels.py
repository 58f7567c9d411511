"""The classes that `dataset.json` declares."""

from dataclasses import dataclass
from typing import Any, Literal

from clms_monai.errors import InputError
from clms_monai.interop.nnunet.library import import_nnunet
from clms_monai.io.label_maps import MAX_CLASS_COUNT


@dataclass(frozen=True)
class Labels:
    """The K foreground classes, in the order of the network's output channels.

    Attributes:
        values: the mask value of each class. For regions, it is the region's entry in `regions_class_order`.
        ignore_value: the value of unlabelled voxels in the training labels, if there is one.
    """

    names: list[str]
    values: list[int]
    activation: Literal["softmax", "regions"]
    ignore_value: int | None

    @property
    def class_values(self) -> list[int] | None:
        """`values`, or None if they are 1 to K."""
        return None if self.values == list(range(1, len(self.values) + 1)) else self.values

    @property
    def out_channels(self) -> int:
        return len(self.names) + 1 if self.activation == "softmax" else len(self.names)


def parse_labels(dataset: dict[str, Any]) -> Labels:
    """Return the classes in the content of `dataset.json`."""
    manager_class = import_nnunet("utilities.label_handling.label_handling").LabelManager
    try:
        manager = manager_class(dataset["labels"], dataset.get("regions_class_order"))
        members = {name: _to_value_set(value) for name, value in dataset["labels"].items() if name != "ignore"}
        region_values = [int(value) for value in manager.regions_class_order or ()]
    except KeyError as error:
        raise InputError(f"lacks the entry {error}.") from error
    except (RuntimeError, AssertionError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its labels are not valid. {error}") from error
    members = {name: values for name, values in members.items() if values != {0}}
    if not 1 <= len(members) <= MAX_CLASS_COUNT:
        raise InputError(f"expected 1 to {MAX_CLASS_COUNT} foreground labels, got {len(members)}.")
    for name in members:
        # MONAI would evaluate such a name when it reads the model directory's metadata.
        if not name or name.startswith(("$", "@", "%")):
            raise InputError(f"a label name must not be empty or start with $, @ or %, got {name!r}.")
    if manager.has_regions:
        are_in_range = all(0 < value <= MAX_CLASS_COUNT for value in region_values)
        if len(set(region_values)) != len(members) or not are_in_range:
            raise InputError(
                f"regions_class_order must give each region its own value from 1 to {MAX_CLASS_COUNT}, "
                f"got {region_values}."
            )
        return Labels(list(members), region_values, "regions", manager.ignore_label)
    names = sorted(members, key=lambda name: min(members[name]))
    values = [min(members[name]) for name in names]
    if values != list(range(1, len(names) + 1)):
        raise InputError(f"the foreground labels must have the values 1 to {len(names)}, got {values}.")
    return Labels(names, values, "softmax", manager.ignore_label)


def parse_channel_names(dataset: dict[str, Any]) -> list[str]:
    """Return the name of each input channel in the content of `dataset.json`."""
    names = dataset.get("modality", dataset.get("channel_names"))
    if not (isinstance(names, dict) and names and all(key.isdecimal() for key in names)):
        raise InputError(f"channel_names must map channel numbers to names, got {names!r}.")
    return [str(names[key]) for key in sorted(names, key=int)]


def _to_value_set(label: Any) -> set[int]:
    return set(map(int, label)) if isinstance(label, list) else {int(label)}
