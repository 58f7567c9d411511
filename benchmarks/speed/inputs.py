"""Generated scans and models for the speed table. Each is written when it is first requested."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

import clms_monai
from clms_monai.io import write_csv
from clms_monai.phantoms.pelvis import PHANTOMS

TRAINING_OPTIONS = {"task": "prostate", "recipe": "paper", "pretrained": False}


class ScanSet(NamedTuple):
    """`case_count` cases of `shape`, which cycle through `distinct_count` different scans."""

    name: str
    shape: tuple[int, int, int]
    case_count: int
    distinct_count: int = 3

    def __str__(self) -> str:
        return f"{self.case_count} of {'×'.join(map(str, self.shape))}"


SMALL_SCANS = ScanSet("small", (256, 256, 20), 3)
LARGE_SCANS = ScanSet("large", (512, 512, 36), 10)
THIN_SCANS = ScanSet("thin", (384, 384, 4), 1)


@dataclass(frozen=True)
class Inputs:
    """The inputs in the directory `root`."""

    root: Path

    def get_manifest(self, scans: ScanSet) -> Path:
        """Return the manifest of `scans`, which are compressed NIfTI files."""
        directory = self.root / scans.name
        manifest_path = directory / "manifest.csv"
        if manifest_path.exists():
            return manifest_path
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(min(scans.case_count, scans.distinct_count)):
            _write_phantom(directory, index, scans.shape)
        rows = []
        for index in range(scans.case_count):
            suffix = f"{index % scans.distinct_count}.nii.gz"
            rows.append(
                {"case": f"case{index}", "image": directory / f"image{suffix}", "label": directory / f"label{suffix}"}
            )
        write_csv(manifest_path, pd.DataFrame(rows).astype(str))
        return manifest_path

    def get_predictions(self, scans: ScanSet) -> Path:
        """Return a mask directory for `scans`, in which each case's mask is the label of another case."""
        directory = self.root / f"{scans.name}-predictions"
        directory.mkdir(parents=True, exist_ok=True)
        manifest = pd.read_csv(self.get_manifest(scans))
        for case_id, label_path in zip(manifest["case"], np.roll(manifest["label"], 2), strict=True):
            shutil.copy(label_path, directory / f"{case_id}.nii.gz")
        return directory

    def get_dicom_series(self, slice_count: int) -> Path:
        """Return a directory of `slice_count` DICOM files of 512×512 pixels."""
        directory = self.root / f"series{slice_count}"
        if not directory.exists():
            temporary_directory = directory.with_suffix(".tmp")
            _write_dicom_series(temporary_directory, slice_count)
            temporary_directory.rename(directory)
        return directory

    def get_compact_model(self) -> Path:
        """Return a model of the `compact` preset that is trained enough to find the phantoms' gland."""
        overrides = {"presets#compact#lr": 2e-3}
        return self._get_model("compact", SMALL_SCANS, preset="compact", steps=80, batch_size=4, **overrides)

    def get_full_model(self) -> Path:
        return self._get_model("full", THIN_SCANS, steps=1, batch_size=1)

    def get_minimal_model(self, size: int) -> Path:
        """Return a model with a one-stage network and input `size`, for rows that measure everything else."""
        settings = {"size": size, "window": 32, "network#stages": 1}
        overrides = {f"presets#compact#{key}": value for key, value in settings.items()}
        return self._get_model(f"minimal{size}", THIN_SCANS, preset="compact", steps=1, **overrides)

    def _get_model(self, name: str, scans: ScanSet, **options: object) -> Path:
        directory = self.root / name
        if not clms_monai.ModelFolder.is_model_directory(directory):
            clms_monai.train(data=self.get_manifest(scans), output=directory, **TRAINING_OPTIONS, **options)
        return directory


def _write_phantom(directory: Path, index: int, shape: tuple[int, int, int]) -> None:
    """Write an upsampled pelvic phantom. Added noise makes it compress about as badly as a real scan."""
    rng = np.random.default_rng(index)
    phantom = PHANTOMS.generate_case(rng, "site_a", (128, 128, shape[2]))
    zoom = np.divide(shape, phantom.image.shape)
    image = ndimage.zoom(phantom.image, zoom, order=0) + rng.integers(20, size=shape, dtype=np.int16)
    label = ndimage.zoom(phantom.label, zoom, order=0)
    affine = np.diag([*np.divide(PHANTOMS.field_of_view_mm, shape), 1]) * [-1, -1, 1, 1]
    nib.save(nib.Nifti1Image(image, affine), directory / f"image{index}.nii.gz")
    nib.save(nib.Nifti1Image(label, affine), directory / f"label{index}.nii.gz")


def _write_dicom_series(directory: Path, slice_count: int) -> None:
    import SimpleITK

    directory.mkdir(parents=True, exist_ok=True)
    writer = SimpleITK.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    volume = np.random.default_rng(0).integers(2000, size=(slice_count, 512, 512), dtype=np.int16)
    for index, pixels in enumerate(volume):
        image = SimpleITK.GetImageFromArray(pixels[None])
        image.SetOrigin((0, 0, 2.0 * index))
        image.SetMetaData("0008|0060", "CT")  # Modality
        image.SetMetaData("0020|000d", "2.25.1")  # StudyInstanceUID
        image.SetMetaData("0020|000e", "2.25.2")  # SeriesInstanceUID
        image.SetMetaData("0020|0052", "2.25.3")  # FrameOfReferenceUID
        image.SetMetaData("0020|0013", str(index))  # InstanceNumber
        writer.SetFileName(str(directory / f"{index}.dcm"))
        writer.Execute(image)
