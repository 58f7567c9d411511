"""The parts that every config has."""

from typing import Any

from bundles.template.tasks import Config
from clms_monai.config.options import COMMAND_OPTIONS


def create_component(name: str, *options: str, **arguments: Any) -> Config:
    """Return the component `clms_monai.{name}`, with a reference to each of `options` and with `arguments`."""
    return {"_target_": f"clms_monai.{name}", **{option: f"@{option}" for option in options}, **arguments}


def create_config(command: str, description: str, job: str, items: Config) -> Config:
    """Return a config with the command's options at their defaults, then `items`, which may replace these."""
    fields = COMMAND_OPTIONS[command].model_fields
    options = {name: None if field.is_required() else field.default for name, field in fields.items()}
    options.pop("task", None)
    return {
        "_desc_": description,
        "imports": ["$import clms_monai"],
        "bundle_config": f"$clms_monai.find_running_config('{command}')",
        "initialize": ["$@bundle_config.prepare()"],
        **options,
        **items,
        "job": [f"$@{job}.run()"],
        "run": ["$@bundle_config.run_job()"],
    }


def create_multi_gpu_overlay(config_name: str) -> Config:
    return {
        "_desc_": f"An overlay on {config_name}, with which the processes of torchrun share its work.",
        "initialize": ["$clms_monai.join_processes()", "$@bundle_config.prepare()"],
        "finalize": ["$clms_monai.leave_processes()"],
    }


COHORT = create_component("Cohort", "data", "site", "series")
RUNNER = create_component("Runner", "output", "seed", "device", "tensorboard")
