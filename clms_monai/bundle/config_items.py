"""The items of a model directory's `inference.json`."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from monai.bundle import ConfigParser

# The items that belong to the model, as opposed to the options of a run.
DEFINITION_IDS = ("size", "network_def", "preprocessing", "inferer", "postprocessing")
# The key under which an imported bundle's own items are stored.
IMPORTED_ITEMS_ID = "theirs"


def build_item(config: dict[str, Any], item_id: str) -> Any:
    """Build one item of `config`, which is left unchanged."""
    return ConfigParser(copy.deepcopy(config)).get_parsed_content(item_id)


class Components(NamedTuple):
    """The parts of a `SegmentationModel` that all of a directory's site states share."""

    preprocessing: Callable
    inferer: Callable
    postprocessing: Callable


def build_components(config: dict[str, Any], *, batch_size: int | None = None) -> Components:
    """Build the components of an inference config. `batch_size` is an upper limit on the config's own."""
    batch_size_limits = [limit for limit in (config["batch_size"], batch_size) if limit]
    config = {**config, "batch_size": min(batch_size_limits, default=None)}
    # One parser builds all items, because `Invertd` needs the same transform instances that were applied.
    parser = ConfigParser(copy.deepcopy(config))
    return Components(*map(parser.get_parsed_content, Components._fields))
