"""Applying overrides to a MONAI config, and recovering them from one.

An id names an item of a config, such as `presets::full::size`. An override maps an id to a new value.
"""

from typing import Any

from monai.bundle import ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver

from clms_monai.errors import InputError, create_unknown_name_error

Config = dict[str, Any]


def format_id(item_id: str) -> str:
    """Return an id as users type it, with `#` between its keys."""
    return item_id.replace("::", "#")


def is_within(item_id: str, ancestor_id: str) -> bool:
    """Return whether `item_id` is `ancestor_id` or an item nested in it."""
    return item_id == ancestor_id or item_id.startswith(f"{ancestor_id}::")


def copy_config(item: Any) -> Any:
    """Copy the dicts and lists of a config. Other objects, which Python callers may pass, are shared."""
    if isinstance(item, dict):
        return {key: copy_config(value) for key, value in item.items()}
    if isinstance(item, list):
        return [copy_config(value) for value in item]
    return item


def escape_text(value: Any) -> Any:
    """Return a config item that evaluates to `value`, although MONAI gives `$`, `@`, `%` and `#` a meaning."""
    if isinstance(value, dict):
        return {key: escape_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_text(item) for item in value]
    if isinstance(value, str) and (value.startswith(("$", "@", "%")) or "#" in value):
        return "$" + repr(value).replace("@", r"\x40").replace("#", r"\x23").replace("%", r"\x25")
    return value


def get_item(config: Config, item_id: str) -> Any:
    """Return an item of `config`. Raises `InputError` if there is none."""
    item: Any = config
    for key in ReferenceResolver.split_id(item_id):
        if key not in list_keys(item):
            raise create_unknown_key_error(item_id, key, item)
        item = item[int(key) if isinstance(item, list) else key]
    return item


def list_keys(item: Any) -> list[str]:
    if isinstance(item, list):
        return [str(index) for index in range(len(item))]
    return list(item) if isinstance(item, dict) else []


def create_unknown_key_error(item_id: str, key: str, parent: Any) -> InputError:
    if isinstance(parent, dict | list):
        return create_unknown_name_error("key", key, list_keys(parent))
    return InputError(f"{format_id(item_id)}: there is no key {key!r} in the value {parent!r}.")


def apply_overrides(config: Config, overrides: Config) -> list[str]:
    """Set the overridden items in place, outermost first.

    Returns:
        The ids of the keys that were added, other than the arguments of a `_target_` component.
    """
    added_ids = []
    for item_id in sorted(overrides, key=lambda item_id: item_id.count("::")):
        parent_id, _, key = item_id.rpartition("::")
        parent: Any = get_item(config, parent_id) if parent_id else config
        if key not in list_keys(parent):
            if not isinstance(parent, dict):
                raise create_unknown_key_error(item_id, key, parent)
            if "_target_" not in parent:
                added_ids.append(item_id)
        index: Any = int(key) if isinstance(parent, list) else key
        parent[index] = copy_config(overrides[item_id])
    return added_ids


def find_overrides(original: Config, modified: Config) -> Config:
    """Return the overrides that turn `original` into `modified`, whose macros MONAI may have expanded."""
    overrides: Config = {}

    def collect_overrides(item_id: str, old: Any, new: Any) -> None:
        if isinstance(old, str):
            old = ConfigParser.resolve_relative_ids(item_id, old)
            if old.startswith("%") and old != new:
                old = ConfigParser(modified).get(old[1:])
        if _has_same_structure(old, new):
            for key, child_id, child in ReferenceResolver.iter_subconfigs(item_id, new):
                if str(key) in list_keys(old):
                    collect_overrides(child_id, old[key], child)
                else:
                    overrides[child_id] = copy_config(child)
        elif old is not new and (type(old), old) != (type(new), new):
            overrides[item_id] = copy_config(new)

    for key, value in modified.items():
        if key in original:
            collect_overrides(key, original[key], value)
        else:
            overrides[key] = copy_config(value)
    return overrides


def _has_same_structure(old: Any, new: Any) -> bool:
    """Return whether `new` is `old` with items changed or added, and not a replacement of it."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() <= new.keys() and old.get("_target_") == new.get("_target_")
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_has_same_structure, old, new, strict=True))
    return False
