"""Upgrading the stored files of formats 1 to 3 in memory. The files on disk are never changed.

| Format | Change |
|---|---|
| 2 | Added `parts`, `foreign`, `depth` and each site's `per_scan` |
| 3 | Added `classifier` |
| 4 | Replaced `foreign`, `window` and `depth` by the fields of `ModelSpec`, and added `class_values` |
| 4 | Moved an imported model's reader options out of `LoadImaged`, and gave its inferer the batch size |

The defaults of `ModelMetadata` supply the added keys. The functions here derive what has no fixed default.
"""

from contextlib import suppress
from typing import Any

from clms_monai.bundle.config_items import IMPORTED_ITEMS_ID, build_item
from clms_monai.bundle.metadata import FORMAT_VERSION
from clms_monai.interop.monai_bundle.label_values import MergedClassesError, measure_label_encoding
from clms_monai.interop.monai_bundle.readers import extract_reader_options


def migrate_inference_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the content of `inference.json`, stored in format `version`, in the current format."""
    if version >= 4 or not _has_imported_transforms(config):
        return config
    config = {**config, "inferer": {**config["inferer"], "sw_batch_size": "@batch_size"}}
    items, reader_options = extract_reader_options(config[IMPORTED_ITEMS_ID])
    if not reader_options:
        return config
    return {
        **config,
        IMPORTED_ITEMS_ID: items,
        "preprocessing": {**config["preprocessing"], "reader_options": reader_options},
    }


def migrate_record(record: dict[str, Any], inference_config: dict[str, Any], in_channels: int) -> dict[str, Any]:
    """Return the content of a `model.json` of formats 1 to 3 in the current format.

    This builds an imported model's transforms.

    Args:
        inference_config: the result of `migrate_inference_config`.
        in_channels: the number of input channels that the directory's `metadata.json` states.
    """
    migrated = {**record, "format_version": FORMAT_VERSION, "in_channels": in_channels}
    foreign = migrated.pop("foreign", None)
    window = migrated.pop("window")
    depth = migrated.pop("depth", None)
    migrated["spatial_dims"] = 3 if foreign and foreign["volumetric"] else 2
    migrated["intensity_range"] = "unknown" if foreign else "unit"
    in_plane_size = window if isinstance(window, list) else [window, window]
    migrated["patch_size"] = [*in_plane_size, depth][: migrated["spatial_dims"]]
    is_sigmoid = len(record["classes"]) == 1
    if _has_imported_transforms(inference_config):
        postprocessing = build_item(inference_config, "postprocessing")
        is_sigmoid = postprocessing.sigmoid
        with suppress(MergedClassesError):  # earlier releases imported such bundles, so they must still open
            migrated["class_values"] = measure_label_encoding(postprocessing, record["classes"]).class_values
    migrated["activation"] = "sigmoid" if is_sigmoid else "softmax"
    return migrated


def _has_imported_transforms(config: dict[str, Any]) -> bool:
    preprocessing = config["preprocessing"]
    return isinstance(preprocessing, dict) and preprocessing.get("_target_") == "clms_monai.ImportedPreprocessing"
