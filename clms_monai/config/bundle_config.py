"""A bundle's config together with its overrides: the object that configs refer to as `@bundle_config`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from monai.bundle import ConfigParser
from monai.bundle.reference_resolver import ReferenceResolver

from clms_monai.bundle.config_json import resolve_to_json
from clms_monai.bundle.model_folder import DEFINITION_IDS, IMPORTED_ITEMS_ID, ModelFolder
from clms_monai.bundle.scripts import import_scripts
from clms_monai.bundle.tasks import list_shipped_bundles
from clms_monai.config.keys import ENTRY_IDS, find_references, validate_keys, validate_overrides
from clms_monai.config.options import COMMAND_OPTIONS
from clms_monai.config.overrides import Config, apply_overrides, copy_config, escape_text, find_overrides, is_within
from clms_monai.config.tables import TABLE_IDS, apply_dimension_overrides, select_method, select_row
from clms_monai.errors import InputError
from clms_monai.io.json_files import read_json_object
from clms_monai.phantoms import PHANTOM_MODULES
from clms_monai.redaction import get_logger
from clms_monai.runtime.devices import is_out_of_memory

logger = get_logger(__name__)

# Items that are valid whether or not another item refers to them.
_STRUCTURE_IDS = (*ENTRY_IDS, "_desc_", "_meta_", "bundle_config", "bundle_root", "task")
# The options that `prepare` itself reads.
_SELECTOR_IDS = ("model", "preset", "recipe", "method", "spatial_dims")


def unwrap_error(error: BaseException) -> BaseException:
    """Return the exception of a component or expression, which MONAI wraps in `RuntimeError`s."""
    while type(error) is RuntimeError and error.__cause__ is not None:
        error = error.__cause__
    return error


class BundleConfig:
    """One run of a config.

    Args:
        command: `train`, `adapt`, `predict` or `evaluate`.
        parser: holds the running config. `prepare` replaces its content.
        bundle_root: the directory that holds `configs/`.
        file_config: the config as its file holds it. Whatever differs from it in `parser` is an override.
    """

    def __init__(self, command: str, parser: ConfigParser, bundle_root: Path, file_config: Config) -> None:
        self.command = command
        self.parser = parser
        self.bundle_root = bundle_root
        self.is_prepared = False
        self._options_type = COMMAND_OPTIONS[command]
        self._file_config = file_config
        self._previous_config = file_config
        self._overrides: Config = {}
        self._scripts_root = bundle_root

    @classmethod
    def load(cls, command: str, bundle_root: Path, overrides: Config) -> Self:
        """Read a command's config from a bundle. `overrides` holds options, and other items by their ids."""
        options_type = COMMAND_OPTIONS[command]
        file_config = read_json_object(bundle_root / "configs" / str(options_type.config_name))
        metadata_path = bundle_root / "configs" / "metadata.json"
        file_config["_meta_"] = read_json_object(metadata_path) if metadata_path.is_file() else {}
        self = cls(command, ConfigParser(), bundle_root.absolute(), file_config)
        for key, value in overrides.items():
            if key not in options_type.model_fields:
                self._overrides[ReferenceResolver.normalize_id(key)] = value
            elif value is not None:
                self._overrides[key] = escape_text(options_type.parse_value(key, value))
        self._set_config(self._apply_top_level_overrides())
        return self

    def initialize(self) -> None:
        """Evaluate `initialize`, as `monai.bundle run` does before it runs a config."""
        with import_scripts(self._scripts_root):
            self._evaluate_section("initialize")
        if not self.is_prepared:
            self.prepare()

    def run(self) -> Any:
        """Evaluate `run` and `finalize`, and return the result of the first step of `run`."""
        results = self._evaluate_section("run")
        self._evaluate_section("finalize")
        return results[0] if results else None

    def prepare(self, upgrade: Callable[[Config], None] | None = None) -> None:
        """Complete the config, and reject keys and overrides that would have no effect. No component is built.

        A model's definitions replace the file's, and overrides apply on top of both. `preset_def`, `recipe_def`
        and `method_def` become the selected rows of their tables. Each option gets its declared type.

        Args:
            upgrade: rewrites, in place, a config of an earlier release.
        """
        self._collect_overrides()
        config = self._apply_top_level_overrides()
        self._set_config(copy_config(config))
        selectors = self._parse_options((*_SELECTOR_IDS, "data", "steps", "batch_size"))
        is_demo = self.command == "adapt" and selectors.get("model") is None and selectors.get("data") is None
        model = None if is_demo else self._open_model(config, selectors)
        if model is not None:
            config |= model.get_definitions_for(config)
            self._scripts_root = model.path if (model.path / "scripts").is_dir() else self.bundle_root
        if self.command == "train":
            apply_dimension_overrides(config, selectors.get("spatial_dims") or 2)
        added_ids = apply_overrides(config, self._overrides)
        if upgrade is not None:
            upgrade(config)
        option_names = list(self._options_type.model_fields)
        known_keys = [
            *option_names,
            *_STRUCTURE_IDS,
            *TABLE_IDS,
            *DEFINITION_IDS,
            IMPORTED_ITEMS_ID,
            *self._property_ids,
        ]
        validate_keys(config, self._file_config, known_keys)
        if is_demo:
            config["job"] = [_create_demo_expression(config)]
            root_ids = list(_STRUCTURE_IDS)
            selected_rows = {}
        else:
            self._validate_required_options(config, selectors | {"model": model})
            root_ids = [*_STRUCTURE_IDS, *_SELECTOR_IDS]
            with import_scripts(self._scripts_root):
                selected_rows = self._select_rows(config, selectors, model)
        validate_overrides(config, self._overrides, added_ids=added_ids, root_ids=root_ids, selected_rows=selected_rows)
        if model is not None:
            config["model"] = model.path
        self._set_config(copy_config(config))
        self._set_config(config | escape_text(self._parse_options(option_names)))
        self.is_prepared = True
        if is_demo:
            logger.info("Neither model nor data was given, so this runs the demo on generated phantoms.")

    def run_job(self) -> Any:
        """Build what `job` refers to and evaluate it, with the CPU's RNG seeded from `seed` and restored afterwards."""
        if not self.is_prepared:
            self.prepare()
        with import_scripts(self._scripts_root), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.parser.get("seed") or 0)
            for item_id in find_references(self.parser["job"], "job"):
                self._build_item(item_id)
            return self._evaluate_section("job")[0]

    def to_json(self, *item_ids: str) -> Config:
        """Return items by id, with references and expressions resolved and `_target_` components left unbuilt."""
        return {item_id: resolve_to_json(self.parser, item_id) for item_id in item_ids}

    def is_overridden(self, item_id: str) -> bool:
        """Return whether the caller overrode an item, or anything nested in it."""
        return any(is_within(override_id, item_id) for override_id in self._overrides)

    @property
    def _property_ids(self) -> tuple[str, ...]:
        """The ids that MONAI's property check requires of this config."""
        return ("dataset", "dataset_dir") if self.command == "predict" else ()

    def _collect_overrides(self) -> None:
        """Record what the caller has changed in `parser`, through MONAI's workflow."""
        for item_id, value in find_overrides(self._previous_config, self.parser.get()).items():
            is_plain_text = isinstance(value, str) and not value.startswith(("$", "@"))
            if is_plain_text and item_id in self._options_type.model_fields:
                # MONAI has replaced each `#` with `::`, also in paths and in colours such as `#ff0000`.
                value = escape_text(value.replace("::", "#"))
            self._overrides[item_id] = value

    def _apply_top_level_overrides(self) -> Config:
        overrides = {item_id: value for item_id, value in self._overrides.items() if "::" not in item_id}
        return copy_config(self._file_config | {"bundle_root": self.bundle_root} | overrides)

    def _set_config(self, config: Config) -> None:
        self.parser.set(config | {"bundle_config": self})
        self.parser.parse(reset=True)
        self._previous_config = copy_config(self.parser.get())

    def _parse_options(self, names: tuple[str, ...] | list[str]) -> Config:
        """Evaluate and convert those of the named options that the command and the config both have."""
        return {
            name: self._options_type.parse_value(name, self.parser.get_parsed_content(name))
            for name in names
            if name in self._options_type.model_fields and name in self.parser
        }

    def _open_model(self, config: Config, selectors: Config) -> ModelFolder | None:
        """Open `model`. Inside a model directory, the default is that directory."""
        if "model" not in selectors:
            return None
        path = selectors["model"]
        if path is None:
            path = Path(self.parser.get_parsed_content("bundle_root"))
            if not ModelFolder.is_model_directory(path):
                return None
        model = ModelFolder(path)
        task = model.record["task"]
        if config.get("task") not in (None, task) and task in list_shipped_bundles():
            raise InputError(f"{path}: is a {task} model, and the bundle {self.bundle_root} is for {config['task']}.")
        return model

    def _validate_required_options(self, config: Config, evaluated: Config) -> None:
        values = config | evaluated
        required_names = [name for name, field in self._options_type.model_fields.items() if field.is_required()]
        missing_names = [name for name in required_names if name in config and values[name] is None]
        if missing_names:
            raise InputError(f"{self.command} requires {' and '.join(missing_names)}.")

    def _select_rows(self, config: Config, selectors: Config, model: ModelFolder | None) -> dict[str, str]:
        names = {option: selectors[option] for option in ("preset", "recipe") if option in selectors}
        if model is not None and "presets" in config:
            names["preset"] = model.record["preset"] if model.record["preset"] in config["presets"] else "full"
        selected_rows: dict[str, str] = {}
        for option, name in names.items():
            selected_rows |= select_row(config, option, name, self._file_config.get(option))
        if model is not None and "method" in selectors:
            selected_rows |= select_method(config, selectors, model, self._file_config.get("method"))
        return selected_rows

    def _build_item(self, item_id: str) -> None:
        try:
            self.parser.get_parsed_content(item_id)
        except Exception as error:
            cause = unwrap_error(error)
            if isinstance(cause, InputError | OSError) or is_out_of_memory(cause):
                raise
            config_name = self._options_type.config_name
            raise InputError(f"{config_name}: {item_id} cannot be built as configured: {cause}") from cause

    def _evaluate_section(self, section_id: str) -> list[Any]:
        """Evaluate a list of steps, or a single one, and return the results."""
        section = self.parser.get(section_id, [])
        step_ids = [section_id]
        if isinstance(section, list):
            step_ids = [f"{section_id}::{index}" for index in range(len(section))]
        results = []
        for step_id in step_ids:
            results.append(self.parser.get_parsed_content(step_id))
            self.parser.ref_resolver.remove_resolved_content(step_id)
        return results


def _create_demo_expression(config: Config) -> str:
    task_argument = "task=@task, " if config.get("task") in PHANTOM_MODULES else ""
    return f"$clms_monai.demo({task_argument}output=@output, seed=@seed, device=@device)"
