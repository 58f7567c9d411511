"""Assignment of a mask's stored values to class indices, by segment name wherever the mask has names."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from clms_monai.errors import InputError
from clms_monai.io.label_maps import IGNORE_LABEL, MAX_CLASS_COUNT, LabelMap
from clms_monai.io.validation import format_truncated_list

MAX_SEGMENT_NAME_LENGTH = 64  # of a DICOM SEG's SegmentLabel

_WHITE_VALUES = (255, 65535)
_RESERVED_NAMES = {"background": 0, "ignore": IGNORE_LABEL}
_PLACEHOLDER_NAME = re.compile(r"(?:segment(?:ation)?|class|label|mask|roi|foreground)?(?P<number>\d*)")


def normalize_class_name(name: str) -> str:
    """Return `name` without the differences that matching disregards: letter case and word separators."""
    return re.sub(r"[\s_\\-]", "", unicodedata.normalize("NFC", name).casefold())


def is_placeholder_name(name: str) -> bool:
    """Return whether `name` is a default such as `Segment_1` or `class 2`, which identifies no structure."""
    return _PLACEHOLDER_NAME.fullmatch(normalize_class_name(name)) is not None


def is_reserved_name(name: str) -> bool:
    """Return whether `name` is `background` or `ignore`, which are not classes."""
    return normalize_class_name(name) in _RESERVED_NAMES


@dataclass(frozen=True, kw_only=True)
class ClassMatcher:
    """The rules that assign stored values to class indices.

    Attributes:
        classes: the names of the foreground classes, their count, or None to accept any value.
        label_map: explicit assignments, from `parse_label_map`.
        class_values: the stored value of each class in the model's own masks. Default: 1, 2, 3…
        ignore_value: the stored value of voxels that are not annotated.
        map_parameter: the name of the parameter that supplied `label_map`, for error messages.
    """

    classes: Sequence[str] | int | None = None
    label_map: LabelMap = field(default_factory=dict)
    class_values: Sequence[int] | None = None
    ignore_value: int | None = None
    map_parameter: str = "label_map"

    def __post_init__(self) -> None:
        if isinstance(self.classes, str):
            raise InputError(f"classes: expected a list of names or a count, got the string {self.classes!r}.")
        if (self.class_count or 0) > MAX_CLASS_COUNT:
            raise InputError(f"classes: the limit is {MAX_CLASS_COUNT} classes, got {self.class_count}.")
        if self.class_values and len(set(self.class_values)) != self.class_count:
            raise InputError(
                f"class_values: expected {self.class_count} distinct values, got {list(self.class_values)}."
            )

    @property
    def class_names(self) -> Sequence[str]:
        """The class names; empty if only their count is known."""
        return self.classes if isinstance(self.classes, Sequence) else ()

    @property
    def class_count(self) -> int | None:
        if isinstance(self.classes, Sequence):
            return len(self.classes)
        if self.classes is None and self.class_values:
            return len(self.class_values)
        return self.classes

    def match_values(self, file_name: str, values: Collection[int], segments: Mapping[int, str]) -> dict[int, int]:
        """Return the class index, 0 or `IGNORE_LABEL` for each stored value.

        Args:
            file_name: names the mask in error messages.
            values: the values that occur in the mask; 0 only if `label_map` assigns it.
            segments: the name of each value that the mask declares, whether or not it occurs.
        """
        assigned = self._match_declared(file_name, values, segments)
        if any(value in segments and value not in assigned for value in values):
            assigned |= self._match_unknown_segments(file_name, values, segments, assigned)
        remaining = [value for value in values if value not in assigned]
        has_foreground = any(assigned.get(value, 0) not in (0, IGNORE_LABEL) for value in values)
        is_binary = (self.class_count or 1) == 1 and len(remaining) == 1 and not has_foreground
        if is_binary and remaining[0] in _WHITE_VALUES:
            assigned[remaining[0]] = 1
        else:
            assigned |= self._match_numbers(file_name, remaining, segments)
        return {value: assigned[value] for value in values}

    def find_mapped_segment(self, name: str) -> int | None:
        """Return the class index that `label_map` assigns to the segment `name`, if any."""
        if name.casefold() in self.label_map:
            return self.label_map[name.casefold()]
        for key, class_index in self.label_map.items():
            if isinstance(key, str) and normalize_class_name(key) == normalize_class_name(name):
                return class_index
        return None

    def _match_declared(self, file_name: str, values: Collection[int], segments: Mapping[int, str]) -> dict[int, int]:
        """Match the values that `label_map`, a class name or `ignore_value` identifies."""
        assigned = {}
        for value in sorted({*values, *filter(None, segments)}):
            name = segments.get(value, "")
            mapped_by_name = self.find_mapped_segment(name) if name else None
            mapped_by_value = self.label_map.get(value)
            named_class = self._find_class(name)
            if mapped_by_name is not None:
                assigned[value] = self._resolve_target(file_name, name, mapped_by_name, occurs=value in values)
            elif mapped_by_value is not None:
                assigned[value] = self._resolve_target(file_name, value, mapped_by_value, occurs=value in values)
                if value in values and named_class not in (None, assigned[value]) and not is_placeholder_name(name):
                    raise InputError(
                        f"{file_name}: the segment {name!r} has the name of class {named_class}, but "
                        f"{self.map_parameter} maps its value {value} to {mapped_by_value}. "
                        f"Map it by name, as in {self.map_parameter} '{name}:{named_class}'."
                    )
            elif named_class is not None:
                assigned[value] = named_class
            elif value == self.ignore_value:
                assigned[value] = IGNORE_LABEL
            elif is_reserved_name(name):
                assigned[value] = _RESERVED_NAMES[normalize_class_name(name)]
        return assigned

    def _find_class(self, segment_name: str) -> int | None:
        if not segment_name:
            return None
        if segment_name in self.class_names:
            return self.class_names.index(segment_name) + 1
        matches = []
        for class_index, name in enumerate(self.class_names, start=1):
            spellings = {normalize_class_name(name), normalize_class_name(name[:MAX_SEGMENT_NAME_LENGTH])}
            if normalize_class_name(segment_name) in spellings:
                matches.append(class_index)
        return matches[0] if len(matches) == 1 else None

    def _resolve_target(self, file_name: str, key: int | str, target: int, *, occurs: bool) -> int:
        """Validate a target of `label_map`. One above the class count may be one of `class_values`."""
        if not occurs or self.class_count is None or target <= self.class_count or target == IGNORE_LABEL:
            return target
        if self.class_values and target in self.class_values:
            return self.class_values.index(target) + 1
        raise InputError(
            f"{file_name}: {self.map_parameter} maps {key!r} to {target}, and the classes are 0 to {self.class_count}."
        )

    def _match_unknown_segments(
        self, file_name: str, values: Collection[int], segments: Mapping[int, str], assigned: Mapping[int, int]
    ) -> dict[int, int]:
        """Match the only segment to the only class. Otherwise verify that segment values can serve as classes."""
        unknown = {}
        for value, name in segments.items():
            if value and value not in assigned and (value in values or not is_placeholder_name(name)):
                unknown[value] = name
        matched = {value: index for value, index in assigned.items() if index not in (0, IGNORE_LABEL)}
        if self.class_count == 1 and len(unknown) == 1 and not matched:
            return dict.fromkeys(unknown, 1)
        if all(map(is_placeholder_name, self.class_names)):  # also true if the classes have no names
            return {}

        class_values = self._get_class_values()
        is_in_class_order = all(
            self._find_class(segments.get(value, "")) is None or class_values[index - 1 : index] == [value]
            for value, index in matched.items()
        )
        unknown = {value: name for value, name in unknown.items() if value in values}
        if is_in_class_order and all(_is_named_after_value(name, value) for value, name in unknown.items()):
            return {}
        example = next(iter(unknown.values())) or next(iter(unknown))
        raise InputError(
            f"{file_name}: no class matches the segment {_format_names(unknown.values())}. The segments are "
            f"{_format_names(segments.values())}; the classes are {_format_names(self.class_names)}. Rename it, or "
            f"assign it with {self.map_parameter}, as in '{example}:1' (or '{example}:0' for the background)."
        )

    def _get_class_values(self) -> list[int]:
        count = IGNORE_LABEL if self.class_count is None else self.class_count
        return list(self.class_values or range(1, count + 1))

    def _match_numbers(self, file_name: str, values: Sequence[int], segments: Mapping[int, str]) -> dict[int, int]:
        """Read `values` as `class_values`, or as class indices if no value has a different meaning in the two."""
        class_values = self._get_class_values()
        indices = {value: index for index, value in enumerate(class_values, start=1)}
        invalid = [value for value in values if value not in indices]
        if not invalid:
            return {value: indices[value] for value in values}
        if all(1 <= value <= len(indices) and indices.get(value, value) == value for value in values):
            return {value: value for value in values}
        descriptions = [f"{value} ({segments[value]})" if segments.get(value) else value for value in invalid]
        expected = f"0, {format_truncated_list(class_values)}" if self.class_values else f"0 to {len(class_values)}"
        raise InputError(
            f"{file_name}: has the value {format_truncated_list(descriptions)}, and the classes are {expected}. Merge, "
            f"renumber or exclude values with {self.map_parameter}, as in '{invalid[0]}:1', '{invalid[0]}:0' or "
            f"'{invalid[0]}:ignore'."
        )


def _is_named_after_value(name: str, value: int) -> bool:
    """Return whether `name` is a placeholder whose number, if it has one, equals `value`."""
    placeholder = _PLACEHOLDER_NAME.fullmatch(normalize_class_name(name))
    return placeholder is not None and int(placeholder["number"] or value) == value


def _format_names(names: Collection[str]) -> str:
    return format_truncated_list(map(repr, names), 30)
