"""Selecting the rows of a config's `presets`, `recipes`, `methods` and `dimension_overrides` tables."""

from pydoc import locate
from typing import Any

from monai.bundle.reference_resolver import ReferenceResolver

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.config.overrides import Config, apply_overrides, copy_config, format_id, get_item
from clms_monai.errors import InputError, create_unknown_name_error
from clms_monai.methods import METHODS, get_method_class, get_method_target

TABLE_IDS = ("presets", "recipes", "methods", "dimension_overrides")
# The rows that `preset_def`, `recipe_def` and `method_def` refer to in a shipped config.
_DEFAULT_ROWS = {"preset": "full", "recipe": "robust", "method": "clms_plus"}
_METHOD_OPTIONS = ("steps", "batch_size")


def apply_dimension_overrides(config: Config, spatial_dims: int) -> None:
    """Set, in place, the items that differ for a network with `spatial_dims` spatial dimensions."""
    table = config.get("dimension_overrides", {"2": {}})
    if str(spatial_dims) not in table:
        raise InputError(f"spatial_dims: this bundle supports {' and '.join(table)}, not {spatial_dims}.")
    row = table[str(spatial_dims)]
    apply_overrides(config, {ReferenceResolver.normalize_id(key): value for key, value in row.items()})


def select_row(config: Config, option: str, name: str, file_default: str | None) -> dict[str, str]:
    """Copy the row `name` of the table `{option}s` to `{option}_def`, in place.

    Args:
        file_default: the value of `option` in the config file, if it has one.

    Returns:
        A mapping from the row's id to the id of its copy.
    """
    table_id = f"{option}s"
    copy_id = f"{option}_def"
    table = config[table_id]
    if name not in table:
        raise create_unknown_name_error(option, name, list(table))
    unedited_names = {name, file_default, _DEFAULT_ROWS[option]} & table.keys()
    unedited_values: list[Any] = [None]
    for row_name in unedited_names:
        unedited_values += [f"%{table_id}::{row_name}", f"%{table_id}#{row_name}", table[row_name]]
    if config.get(copy_id) not in unedited_values:
        raise InputError(
            f"{copy_id}: cannot be changed, because it is a copy of the selected row. "
            f"Change {table_id}#{name}, or select another row."
        )
    row = table[name]
    if isinstance(row, str) and row.startswith("%"):
        row = get_item(config, row[1:])
    if not isinstance(row, dict):
        raise InputError(f"{table_id}#{name}: must be a JSON object, not {row!r}.")
    config[copy_id] = copy_config(row)
    return {f"{table_id}::{name}": copy_id}


def select_method(config: Config, options: Config, model: ModelFolder, file_default: str | None) -> dict[str, str]:
    """Select a row of `methods`, as `select_row` does, and complete it with the method's defaults for `model`.

    `options["method"]` may also be the dotted path of a class. A `steps` or `batch_size` that refers to an option
    that was not given is left to the method.
    """
    name = options["method"]
    table = config["methods"]
    if name not in table:
        if name not in METHODS and "." not in name:
            raise create_unknown_name_error("method", name, list(METHODS | table))
        get_method_class(name)  # Raises if the name is not that of an importable method.
        table[name] = {"_target_": get_method_target(name)}
    selected_rows = select_row(config, "method", name, file_default)
    row = config["method_def"]
    if "_target_" not in row:
        raise InputError(f"{format_id(f'methods::{name}')}: has no _target_.")
    for option in _METHOD_OPTIONS:
        row.setdefault(option, f"@{option}")
        if row[option] == f"@{option}" and options.get(option) is None:
            del row[option]
    config["method_def"] = _get_default_settings(locate(row["_target_"]), model) | row
    return selected_rows


def _get_default_settings(method_type: Any, model: ModelFolder) -> Config:
    """Return the constructor arguments with which a method suits `model`."""
    if not hasattr(method_type, "get_default_settings"):  # building the row reports a `_target_` that is no method
        return {}
    metadata = model.metadata
    return method_type.get_default_settings(spatial_dims=metadata.spatial_dims, compact=metadata.preset == "compact")
