"""The scans that the datastore sends to Slicer, and the masks that it stores."""

import numpy as np
import pytest

from clms_monai import InputError, read_image
from clms_monai.io import find_cases, read_case, read_label
from clms_monai.server import temporary_storage
from clms_monai.server.datastore import Datastore
from clms_monai.server.studies import Studies, write_unlabelled_manifest
from tests.io import factories


def create_datastore(directory, class_names=("organ",)):
    storage = temporary_storage.TemporaryStorage(directory.parent / "temporary")
    storage.request_directory.mkdir(parents=True)
    return Datastore(Studies(directory, site=None, class_names=class_names), storage)


def test_download_and_manifest_of_a_dicom_series_equal_the_series(tmp_path):
    factories.write_dicom_series(tmp_path / "studies" / "patient")
    store = create_datastore(tmp_path / "studies")
    (case,) = store.studies.cases.values()
    (manifest_case,) = find_cases(write_unlabelled_manifest(tmp_path / "cases.csv", [case]))
    for copy in (read_image(store.get_image_uri(case.id)), read_case(manifest_case)):
        assert np.array_equal(copy, read_case(case))
        np.testing.assert_allclose(copy.affine, read_case(case).affine, atol=1e-5)


@pytest.fixture
def rgb_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (10, 12, 3), np.uint8)
    factories.write_image_2d(tmp_path / "studies" / "photo.png", pixels)
    return pixels


def test_an_rgb_image_keeps_its_channels(rgb_pixels, tmp_path):
    download = factories.sitk.ReadImage(create_datastore(tmp_path / "studies").get_image_uri("photo"))
    assert np.array_equal(factories.sitk.GetArrayFromImage(download)[0], rgb_pixels)


def test_an_rgb_image_accepts_a_mask_of_one_slice(rgb_pixels, tmp_path):
    store = create_datastore(tmp_path / "studies")
    mask = (rgb_pixels[..., :1].transpose(1, 0, 2) > 99).astype(np.uint8)
    mask_path = factories.write_nifti_file(tmp_path / "mask.nii.gz", mask, factories.LPS_TO_RAS_AFFINE)
    store.save_label("photo", str(mask_path), "final", {})
    assert np.array_equal(read_label(store.get_label_uri("photo", "final"))[0], mask[..., 0])


def test_a_segment_with_a_placeholder_name_is_rejected(studies_directory, mask_path):
    store = create_datastore(studies_directory, ["gland", "lesion"])
    with pytest.raises(InputError, match="Segment_1"):
        store.save_label("scan_0", str(mask_path), "final", {"label_info": [{"name": "Segment_1"}]})
    assert store.status()["completed"] == 0


def test_segments_are_matched_to_classes_by_name(studies_directory, mask_path):
    store = create_datastore(studies_directory, ["gland", "lesion"])
    store.save_label("scan_0", str(mask_path), "final", {"label_info": [{"name": "lesion"}, {"name": "gland"}]})
    assert np.array_equal(read_label(store.get_label_uri("scan_0", "final"))[0], 2 * factories.create_box_mask())
