"""Rendering the files of every shipped bundle."""

import json
from pathlib import Path
from typing import Any

from bundles.template.adapt import create_adapt_config
from bundles.template.common import create_multi_gpu_overlay
from bundles.template.inference import create_3d_inference_overlay, create_evaluate_config, create_inference_config
from bundles.template.metadata import create_metadata, create_readme
from bundles.template.tasks import TASKS
from bundles.template.train import create_train_config

BUNDLES_DIRECTORY = Path(__file__).parents[1]
_MAX_LINE_LENGTH = 120


def render_bundles() -> dict[Path, str]:
    """Return the text of each file of each bundle, by path."""
    license_text = (BUNDLES_DIRECTORY.parent / "LICENSE").read_text(encoding="utf-8")
    logging_text = Path(__file__).with_name("logging.conf").read_text(encoding="utf-8")
    files = {}
    for name, task in TASKS.items():
        configs = {
            "train.json": create_train_config(name, task),
            "adapt.json": create_adapt_config(name, task),
            "inference.json": create_inference_config(task),
            "evaluate.json": create_evaluate_config(task),
            "metadata.json": create_metadata(name, task),
        }
        if task.is_volumetric:
            configs["inference_3d.json"] = create_3d_inference_overlay(task)
        for config_name in ("train.json", "adapt.json", "inference.json"):
            configs[f"multi_gpu_{config_name}"] = create_multi_gpu_overlay(config_name)
        root = BUNDLES_DIRECTORY / f"clms_{name}"
        for config_name, config in configs.items():
            files[root / "configs" / config_name] = _format_json(config) + "\n"
        files[root / "configs" / "logging.conf"] = logging_text
        files[root / "docs" / "README.md"] = create_readme(name, task)
        files[root / "LICENSE"] = license_text
    return files


def _format_json(value: Any, indent: str = "", prefix: str = "") -> str:
    """Format `value` as ASCII JSON after `indent` and `prefix`, on one line where it fits."""
    line = f"{indent}{prefix}{json.dumps(value)}"
    if len(line) < _MAX_LINE_LENGTH or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        opening, closing = "{}"
        children = [_format_json(item, f"{indent}  ", f"{json.dumps(key)}: ") for key, item in value.items()]
    else:
        opening, closing = "[]"
        children = [_format_json(item, f"{indent}  ") for item in value]
    return f"{indent}{prefix}{opening}\n{',\n'.join(children)}\n{indent}{closing}"
