"""Finding the config that stock `monai.bundle run` is running, and reading the configs of earlier releases.

Configs up to model format 3 call `prepare_bundle` and `export_config`, and leave out the options of their jobs.
"""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from clms_monai.config.bundle_config import BundleConfig
from clms_monai.config.options import COMMAND_OPTIONS
from clms_monai.config.overrides import Config, copy_config, find_overrides
from clms_monai.errors import InputError
from clms_monai.io.json_files import read_json_object

# The options that each job received without the config listing them.
_IMPLICIT_ARGUMENTS = {
    "clms_monai.Adaptation": "auxiliary corrections source_data source_site priors derive_tags label_map report",
    "clms_monai.Cohort": "data site series",
    "clms_monai.Evaluation": "predictions data output site split series classes label_map prediction_map names "
    "device report plane all_pairs seed",
    "clms_monai.Prediction": "model data output site split series state format probabilities review report device",
    "clms_monai.Runner": "output seed device tensorboard",
    "clms_monai.SourceTraining": "classes label_map pretrained",
}


def find_running_config(command: str) -> BundleConfig:
    """Return the `BundleConfig` of the config that is being evaluated.

    Under `monai.bundle run`, an expression is given only built items: neither the overrides, nor the JSON of a
    component, nor the config's path. So this searches the call stack for the workflow. `clms` and the Python
    functions set `bundle_config` themselves, and reach this function only through a config of an earlier release.
    """
    owner = _find_owner()
    if isinstance(owner, BundleConfig):
        return owner
    if isinstance(owner.parser.get("bundle_config"), BundleConfig):
        return owner.parser["bundle_config"]
    directory = owner.config_root_path.absolute()
    running_config = owner.parser.get()
    file_config = _find_file_config(directory, command, running_config) | {"_meta_": running_config.get("_meta_", {})}
    bundle_root = directory.parent if directory.name == "configs" else directory
    return BundleConfig(command, owner.parser, bundle_root, file_config)


def prepare_bundle(command: str) -> None:
    """The first step of a config of an earlier release. It upgrades the config and calls `BundleConfig.prepare`."""
    find_running_config(command).prepare(upgrade=_upgrade_config)


def export_config(*item_ids: str) -> Config:
    """`BundleConfig.to_json`, as a config of an earlier release calls it."""
    # `prepare_bundle` replaces these calls. They remain only where MONAI's tools open an inference.json without data.
    return find_running_config("predict").to_json(*item_ids)


def _find_owner() -> BundleConfig | ConfigWorkflow:
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, BundleConfig | ConfigWorkflow):
            return owner
        frame = frame.f_back
    raise RuntimeError("This config must be run by `monai.bundle run` or a ConfigWorkflow, not by a ConfigParser.")


def _find_file_config(directory: Path, command: str, running_config: Config) -> Config:
    """Return the running config without its overrides. MONAI keeps its directory, but not its file name."""
    standard_path = directory / str(COMMAND_OPTIONS[command].config_name)
    # A model's definitions replace those of inference.json, so the edits in a renamed copy of it count as overrides.
    if command == "predict" and standard_path.is_file():
        return read_json_object(standard_path)
    candidates = []
    for path in sorted(directory.glob("*.json")):
        with suppress(InputError, OSError):
            config = read_json_object(path)
            if "run" in config and config.keys() <= running_config.keys():
                candidates.append(config)
    if not candidates:
        return copy_config(running_config)
    return min(candidates, key=lambda config: len(find_overrides(config, running_config)))


def _upgrade_config(config: Config) -> None:
    option_names = set(config)
    config.update({key: _upgrade_item(item, option_names) for key, item in config.items()})
    config["job"] = config["run"]
    config["run"] = ["$@bundle_config.run_job()"]


def _upgrade_item(item: Any, option_names: set[str]) -> Any:
    if isinstance(item, str):
        return item.replace("clms_monai.export_config(", "@bundle_config.to_json(")
    if isinstance(item, list):
        return [_upgrade_item(child, option_names) for child in item]
    if not isinstance(item, dict):
        return item
    upgraded = {key: _upgrade_item(child, option_names) for key, child in item.items()}
    # A job on other data, such as a second cohort, did not receive the options.
    if item.get("data", "@data") == "@data":
        for name in _IMPLICIT_ARGUMENTS.get(str(item.get("_target_")), "").split():
            if name in option_names:
                upgraded.setdefault(name, f"@{name}")
    if item.get("_target_") == "clms_monai.SourceTraining":
        upgraded.setdefault("explicit_flips", "$@bundle_config.is_overridden('flips')")
    return upgraded
