"""Converting an item of a MONAI config to the JSON that a model directory stores."""

import json
from typing import Any

from monai.bundle import ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver

from clms_monai.bundle.config_items import IMPORTED_ITEMS_ID
from clms_monai.errors import InputError


def resolve_to_json(parser: ConfigParser, item_id: str) -> Any:
    """Return an item with its references and expressions resolved, and its `_target_` components left unbuilt."""
    item = parser[item_id]
    if isinstance(item, dict):
        return {key: resolve_to_json(parser, f"{item_id}::{key}") for key in item}
    if isinstance(item, list):
        return [resolve_to_json(parser, f"{item_id}::{index}") for index in range(len(item))]
    if isinstance(item, str) and item.startswith(f"@{IMPORTED_ITEMS_ID}::"):
        # An imported bundle's items may be arbitrary code, so references to them are kept.
        return item
    if isinstance(item, str) and item.startswith("@"):
        return resolve_to_json(parser, ReferenceResolver.normalize_id(item[1:]))
    try:
        return json.loads(json.dumps(parser.get_parsed_content(item_id)))
    except TypeError:
        raise InputError(
            f"{item_id}: a model directory can store only JSON values and `_target_` components."
        ) from None
