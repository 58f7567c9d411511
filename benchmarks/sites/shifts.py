"""Synthetic domain shifts of real scans. The labels remain valid."""

from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image
from scipy import ndimage

_MAX_LOG_GAINS = {"bias field": 1, "steep bias field": 3}


def write_shifted_case(shift: str, image_path: str, label_path: str, output_directory: Path) -> tuple[str, str]:
    """Write a copy of a case with `shift` applied, and return the paths of its image and its label."""
    output_directory.mkdir(parents=True, exist_ok=True)
    output_path = output_directory / Path(image_path).name
    if shift == "field of view":
        output_label_path = output_directory / f"label-{output_path.name}"
        _write_cropped_volume(image_path, output_path)
        _write_cropped_volume(label_path, output_label_path)
        return str(output_path), str(output_label_path)
    if image_path.endswith(".nii.gz"):
        volume = nib.load(image_path)
        voxels = volume.get_fdata()
        voxels = _shift_intensities(shift, voxels / voxels.max())
        nib.save(nib.Nifti1Image(voxels, None, volume.header, dtype=np.float32), output_path)
    else:
        output_path = output_path.with_suffix(".png")
        pixels = _shift_intensities(shift, np.asarray(Image.open(image_path).convert("RGB")) / 255)
        Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8)).save(output_path)
    return str(output_path), label_path


def _write_cropped_volume(input_path: str, output_path: Path) -> None:
    volume = nib.load(input_path)
    margin = volume.shape[0] // 6
    nib.save(volume.slicer[margin:-margin, margin:-margin], output_path)


def _shift_intensities(shift: str, image: np.ndarray) -> np.ndarray:
    """Apply `shift` to a volume (X, Y, Z) or an RGB image (H, W, 3) with values in [0, 1]."""
    if shift == "gamma":
        return image**0.5
    if shift == "noise":
        return np.abs(image + np.random.default_rng(0).normal(0, 0.06, image.shape))
    if shift == "blur":
        return ndimage.gaussian_filter(image, (2, 2, 0))
    if shift in _MAX_LOG_GAINS:
        log_gains = np.linspace(-_MAX_LOG_GAINS[shift], _MAX_LOG_GAINS[shift], image.shape[1])
        return image * np.exp(log_gains)[None, :, None]
    if shift == "colour cast":
        return image * [0.7, 1.0, 1.4]
    raise ValueError(f"Unknown shift {shift!r}.")
