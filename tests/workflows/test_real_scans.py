"""The workflows on public scans. These tests are skipped where the scans are absent."""

import itertools

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813

import clms_monai
from clms_monai.io import read_label
from clms_monai.selection.validators import compute_class_dice
from tests.io.factories import PUBLIC_DATA_DIRECTORY
from tests.tiny_models import TINY_MODEL_OPTIONS, read_nifti_masks

MANIFEST = PUBLIC_DATA_DIRECTORY / "prostate" / "manifest.csv"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MANIFEST.exists(), reason="needs the public scans")]


def write_reoriented_copies(image, directory):
    """Write `image` in each of the six axis orders, with varying flips, as NIfTI, NRRD and MetaImage."""
    directory.mkdir()
    original = nib.Nifti1Image(image[0].numpy(), image.affine.numpy())
    for index, axis_order in enumerate(itertools.permutations(range(3))):
        directions = [-1 if index >> axis & 1 else 1 for axis in range(3)]
        nifti_path = directory / f"nifti{index}.nii"
        nib.save(original.as_reoriented(np.c_[axis_order, directions]), nifti_path)
        for suffix in ("nrrd", "mha"):
            sitk.WriteImage(sitk.ReadImage(nifti_path), directory / f"{suffix}{index}.{suffix}")
    return directory


def test_full_preset_trains_adapts_and_predicts(tmp_path):
    options = {"steps": 2, "batch_size": 1}
    source = {"task": "prostate", "data": MANIFEST, "site": "runmc", "pretrained": False}
    model = clms_monai.train(output=tmp_path / "source", **source, **options)
    scan = nib.load(MANIFEST.parent / "ucl/images/Case35.nii.gz").slicer[:, :, 10:13]
    nib.save(scan, tmp_path / "scan.nii.gz")
    target = {"data": tmp_path / "scan.nii.gz", "site": "ucl"}
    for method in ("clms", "clms_plus"):
        adapted_model = clms_monai.adapt(model=model, method=method, output=tmp_path / method, **target, **options)
        output = clms_monai.predict(model=adapted_model, output=tmp_path / f"{method}_masks", **target)
        assert np.shape(read_nifti_masks(output)["scan.nii.gz"]) == scan.shape


def test_mask_does_not_depend_on_format_or_axis_order(tmp_path):
    options = {**TINY_MODEL_OPTIONS, "presets#compact#size": 64, "presets#compact#window": 64, "steps": 200}
    model = clms_monai.train(data=MANIFEST, site="runmc", output=tmp_path / "model", **options)
    series = PUBLIC_DATA_DIRECTORY / "prostate_dicom" / "ProstateX-0000"
    image = clms_monai.read_image(series)
    (seg_path,) = clms_monai.predict(model=model, data=series, output=tmp_path / "seg", format="dicom-seg").glob(
        "*.dcm"
    )
    expected = read_label(seg_path, like=image).as_tensor()
    assert expected.sum() > 10_000

    scans = write_reoriented_copies(image, tmp_path / "scans")
    mask_paths = list(clms_monai.predict(model=model, data=scans, output=tmp_path / "masks").glob("*.nii.gz"))
    assert len(mask_paths) == 18
    for path in mask_paths:
        assert compute_class_dice(expected, read_label(path, like=image).as_tensor(), 1, empty_value=0.0) >= 0.99
