"""Finding the bundle of a task or a model."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.errors import create_unknown_name_error
from clms_monai.io.json_files import read_json_object


def find_task_bundle(task: str | Path) -> Path:
    """Return the directory of the shipped bundle named `task`, or `task` itself if it is a user's bundle."""
    shipped_bundles = list_shipped_bundles()
    if task in shipped_bundles:
        return shipped_bundles[str(task)]
    if (Path(task).expanduser() / "configs" / "train.json").is_file():
        return Path(task).expanduser()
    raise create_unknown_name_error("task", str(task), sorted(shipped_bundles))


def find_model_bundle(model: ModelFolder) -> Path:
    """Return the shipped bundle for `model`, so that it gets current options, unless it has its own `adapt.json`."""
    if model.record["own_bundle"]:
        return model.path
    # A model defines everything that is specific to its task, so any shipped bundle serves an unknown task.
    shipped_bundles = list_shipped_bundles()
    return shipped_bundles.get(model.record["task"], shipped_bundles["prostate"])


def read_bundle_config(bundle: Path, name: str) -> dict[str, Any]:
    """Return the content of the JSON file `name` in the bundle's `configs/`."""
    return read_json_object(bundle / "configs" / name)


def is_shipped_bundle(bundle: Path) -> bool:
    """Return whether `bundle` has no `adapt.json`, or that of a shipped bundle."""
    config_path = bundle / "configs" / "adapt.json"
    shipped_paths = (directory / "configs" / "adapt.json" for directory in list_shipped_bundles().values())
    return not config_path.is_file() or any(config_path.read_bytes() == path.read_bytes() for path in shipped_paths)


def list_shipped_bundles() -> dict[str, Path]:
    """Return the directories of the package's bundles, by task name."""
    root = Path(str(files("clms_monai.bundles")))
    return {path.name.removeprefix("clms_"): path for path in root.glob("clms_*")}
