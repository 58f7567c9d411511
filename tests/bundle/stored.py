"""Model directories as releases wrote them, and the outputs that release 0.3.0 computed from them in float32.

Each file in `releases/` has the directory's `configs`, the `shapes` of its weights, and the `expected` outputs of each
site for the scan of `write_scan`. A formula generates the weights. Never regenerate the outputs with newer code.
"""

import base64
import json
import math
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

RELEASES = Path(__file__).parent / "releases"
SCAN_SHAPE = (20, 14, 5)
PROBABILITY_SCALE = 65535


def read_description(name):
    return json.loads((RELEASES / f"{name}.json").read_text())


def rebuild_model(description, directory):
    for name, config in description["configs"].items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(config))
    (directory / "models").mkdir()
    for phase, (name, shapes) in enumerate(description["shapes"].items()):
        torch.save({key: _generate_tensor(key, shape, phase) for key, shape in shapes.items()}, directory / name)
    return directory


def _generate_tensor(key, shape, phase):
    waves = (torch.arange(math.prod(shape), dtype=torch.float64) ** 2 + phase).sin().float().view(shape)
    if len(shape) > 1:
        return 1.5 * waves / math.prod(shape[1:]) ** 0.5
    return 0.1 * waves + key.endswith(("running_var", "weight"))


def write_scan(path):
    """Write a scan with no symmetry, three different spacings and a reversed first axis."""
    x, y, z = np.indices(SCAN_SHAPE)
    voxels = 100 + 50 * np.sin(x / 2 + z) * np.cos(y / 3) + 3 * x + y * z
    nib.save(nib.Nifti1Image(voxels, np.diag([-6, 7, 5, 1])), path)
    return path


def read_outputs(output_directory):
    """Return the mask (X, Y, Z) and the probabilities (X, Y, Z, K) that `predict` wrote for the one scan."""
    (mask_path,) = output_directory.glob("*.nii.gz")
    probability_paths = sorted((output_directory / "probabilities").glob("*.nii.gz"))
    probabilities = [nib.load(path).get_fdata().reshape(*SCAN_SHAPE, -1) for path in probability_paths]
    return np.asarray(nib.load(mask_path).dataobj), np.concatenate(probabilities, axis=-1)


def decode_outputs(expected):
    """Return the stored mask (X, Y, Z) and probabilities (X, Y, Z, K)."""
    mask = np.frombuffer(zlib.decompress(base64.b64decode(expected["mask"])), np.uint8)
    probabilities = np.frombuffer(zlib.decompress(base64.b64decode(expected["probabilities"])), "<u2")
    return mask.reshape(SCAN_SHAPE), probabilities.reshape(*SCAN_SHAPE, -1) / PROBABILITY_SCALE
