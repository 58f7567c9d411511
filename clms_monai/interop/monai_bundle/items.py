"""Searching the items of a MONAI config."""

from collections.abc import Collection, Iterator
from typing import Any


def get_target_name(item: dict[str, Any]) -> str:
    """Return the `_target_` of a component without its module, or an empty string if `item` is no component."""
    return str(item.get("_target_", "")).rpartition(".")[2]


def find_components(item: Any, target_names: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield the components at any depth of `item` whose class has one of `target_names`."""
    if isinstance(item, dict):
        if get_target_name(item) in target_names:
            yield item
        item = list(item.values())
    if isinstance(item, list):
        for child in item:
            yield from find_components(child, target_names)
