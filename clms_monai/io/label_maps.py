"""Parsing of `label_map`, which assigns the values, colours or segment names of a mask to class indices."""

import json
import re
from collections.abc import Mapping
from typing import Any

from clms_monai.errors import InputError

IGNORE_LABEL = 255  # marks the voxels of a uint8 label map that losses and metrics exclude
MAX_CLASS_COUNT = IGNORE_LABEL - 1

type LabelMap = dict[int | str, int]

_PAIR = re.compile(r"\s*(?P<key>\([^)]*\)|\[[^]]*]|[^:=,;]+?)\s*(?::|=>?|->)\s*(?P<value>[^,;\s]+)\s*(?:[,;]\s*|\s|$)")
_RGB_TRIPLE = re.compile(r"(?:rgb)?[(\[]?\s*(\d+)[\s,]+(\d+)[\s,]+(\d+)\s*[)\]]?")
_EXAMPLES = "Write pairs such as '1:1,2:1', '#ff0000:1,#00ff00:2', 'Prostate:1' or '3:ignore'."


def parse_label_map(label_map: str | Mapping | None) -> LabelMap:
    """Parse `1:1,2:1`, `1=1 2=1`, JSON or a mapping.

    Returns:
        A dictionary that can be stored as JSON and parsed again. Its keys are integers, `#rrggbb` colours or
        lower-case segment names. Its values are class indices, 0 for the background, or `IGNORE_LABEL` for `ignore`.
    """
    result: LabelMap = {}
    for source, target in _split_pairs(label_map):
        key = _parse_key(source)
        class_index = _parse_target(source, target)
        if result.setdefault(key, class_index) != class_index:
            raise InputError(f"label_map: {source} maps to both {result[key]} and {target}.")
    return result


def _split_pairs(label_map: Any) -> list[tuple[Any, Any]]:
    if label_map is None:
        return []
    if isinstance(label_map, Mapping):
        return list(label_map.items())
    if isinstance(label_map, str):
        text = label_map.strip().removeprefix("{").removesuffix("}").strip()
        if not _PAIR.sub("", text):
            return [(pair["key"].strip("\"'"), pair["value"].strip("\"'")) for pair in _PAIR.finditer(text)]
    raise InputError(f"label_map: cannot parse {json.dumps(label_map, default=str)}. {_EXAMPLES}")


def _parse_key(key: Any) -> int | str:
    text = str(key).strip().casefold()
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        return int(float(text))
    if triple := _RGB_TRIPLE.fullmatch(text):
        return "#" + "".join(f"{int(component):02x}" for component in triple.groups())
    return text


def _parse_target(source: Any, target: Any) -> int:
    text = str(target).strip().casefold()
    if text == "ignore":
        return IGNORE_LABEL
    if not re.fullmatch(r"\d+(\.0*)?", text) or float(text) > IGNORE_LABEL:
        raise InputError(
            f"label_map: {source} must map to a class index from 0 to {MAX_CLASS_COUNT} or to 'ignore', "
            f"got {target!r}. {_EXAMPLES}"
        )
    return int(float(text))
