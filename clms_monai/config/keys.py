"""Rejecting config keys and overrides that would have no effect. MONAI itself accepts any."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from monai.bundle import ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver

from clms_monai.config.overrides import (
    Config,
    apply_overrides,
    copy_config,
    format_id,
    get_item,
    is_within,
    list_keys,
)
from clms_monai.errors import InputError, create_unknown_name_error

# The items that MONAI evaluates by name. Every other item runs only if one of these leads to it.
ENTRY_IDS = ("imports", "initialize", "run", "finalize", "job")


def validate_key(key: str, config: Config) -> None:
    """Raise `InputError` unless `key`, such as `a#b#c`, names an item of `config` or an argument of a component."""
    for item_id in apply_overrides(copy_config(config), {ReferenceResolver.normalize_id(key): None}):
        get_item(config, item_id)


def find_references(item: Any, item_id: str) -> Iterator[str]:
    """Yield the ids that `item` refers to: by `@`, by `%`, or as arguments of `to_json` or `export_config`."""
    if isinstance(item, dict | list):
        for _, child_id, child in ReferenceResolver.iter_subconfigs(item_id, item):
            yield from find_references(child, child_id)
    elif isinstance(item, str):
        text = ConfigParser.resolve_relative_ids(item_id, item)
        yield from ReferenceResolver.match_refs_pattern(text)
        if text.startswith("%"):
            yield text[1:]
        for arguments in re.findall(r"(?:to_json|export_config)\(([^)]*)\)", text):
            yield from re.findall(r"[\w:]+", arguments)


def find_reachable_ids(config: Config, root_ids: Iterable[str]) -> set[str]:
    """Return `root_ids` and every id that they refer to, directly or indirectly."""
    parser = ConfigParser(config)
    reachable_ids: set[str] = set()
    pending_ids = list(root_ids)
    while pending_ids:
        item_id = pending_ids.pop()
        if item_id not in reachable_ids:
            reachable_ids.add(item_id)
            pending_ids.extend(find_references(parser.get(item_id), item_id))
    return reachable_ids


def validate_keys(config: Config, file_config: Config, known_keys: Collection[str]) -> None:
    """Reject top-level keys outside `known_keys`, and keys of presets and recipes, that nothing refers to.

    A reference in `file_config` counts too, since an override may have replaced the only one to a valid key.
    """
    reference_ids = [*find_references(config, ""), *find_references(file_config, "")]
    references = [item_id.split("::") for item_id in reference_ids]
    valid_keys = {keys[0] for keys in references} | set(known_keys)
    for key in config:
        if key not in valid_keys and not key.startswith("_"):
            raise create_unknown_name_error("key", key, sorted(valid_keys & config.keys()))
    for row_id, table_id in (("preset_def", "presets"), ("recipe_def", "recipes")):
        valid_keys = {keys[1] for keys in references if len(keys) > 1 and keys[0] == row_id}
        for row in config.get(table_id, {}).values():
            for key in list_keys(row):
                if key not in valid_keys and not key.startswith("_"):
                    raise create_unknown_name_error("key", key, sorted(valid_keys))


def validate_overrides(
    config: Config,
    override_ids: Iterable[str],
    *,
    added_ids: Collection[str],
    root_ids: Iterable[str],
    selected_rows: Mapping[str, str],
) -> None:
    """Reject overrides of items that this run does not evaluate.

    Args:
        added_ids: the overrides that added a key. Something must refer to such a key by name.
        root_ids: the items that the run evaluates directly.
        selected_rows: maps the id of each selected table row to the id of its copy, such as `preset_def`.
    """
    reachable_ids = find_reachable_ids(config, root_ids)
    for override_id in override_ids:
        item_ids = [override_id]
        for row_id, copy_id in selected_rows.items():
            if is_within(override_id, row_id):
                item_ids.append(copy_id + override_id.removeprefix(row_id))
            elif is_within(row_id, override_id):
                item_ids.append(copy_id)
        pairs = [(item_id, reachable_id) for item_id in item_ids for reachable_id in reachable_ids]
        if any(is_within(reachable_id, item_id) for item_id, reachable_id in pairs):
            continue
        if not any(is_within(item_id, reachable_id) for item_id, reachable_id in pairs):
            raise _create_unused_override_error(override_id, selected_rows)
        if override_id in added_ids:
            parent_id, _, key = override_id.rpartition("::")
            sibling_keys = [name for name in list_keys(get_item(config, parent_id)) if name != key]
            raise create_unknown_name_error("key", key, sibling_keys)


def _create_unused_override_error(override_id: str, selected_rows: Mapping[str, str]) -> InputError:
    cause = "nothing that this run evaluates refers to it"
    for row_id in selected_rows:
        table_id = row_id.partition("::")[0]
        if is_within(override_id, table_id) and not is_within(override_id, row_id):
            cause = f"this run uses {format_id(row_id)}"
    return InputError(f"{format_id(override_id)}: would have no effect, because {cause}.")
