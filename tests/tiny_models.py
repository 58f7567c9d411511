"""Settings and helpers for models small enough to train in seconds."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
TINY_MODEL_OPTIONS = {
    "task": "prostate",
    "preset": "compact",
    "pretrained": False,
    "presets#compact#size": 48,
    "presets#compact#window": 48,
    "presets#compact#lr": 0.003,
    "presets#compact#network#stages": 2,
}


def format_cli_arguments(options):
    """Return `options` as command-line arguments of `clms`."""
    arguments = []
    for key, value in options.items():
        arguments += ["--set", f"{key}={value}"] if "#" in key else [f"--{key}", str(value)]
    return arguments


def run_monai_bundle(config, *arguments, cwd=ROOT):
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", str(config), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def read_model_record(model):
    return json.loads((model / "configs" / "model.json").read_text())


def read_file_contents(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_nifti_masks(directory):
    return {path.name: np.asarray(nib.load(path).dataobj).tolist() for path in directory.glob("*.nii.gz")}


def write_edited_manifest(manifest, path, change):
    """Write `change(table)` to `path`, where `table` is `manifest` with absolute paths."""
    table = pd.read_csv(manifest)
    for column in ("image", "label"):
        table[column] = [str(manifest.parent / name) for name in table[column]]
    change(table).to_csv(path, index=False)
    return path
