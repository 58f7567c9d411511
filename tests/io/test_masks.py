import errno

import numpy as np
import pytest
import torch

from clms_monai.errors import InputError
from clms_monai.io import Case, read_case, read_label, write_mask
from clms_monai.io.masks import find_masks, to_class_values
from tests.io.factories import limit_file_size, write_dicom_series

FORMATS = ["nifti", "nrrd", "dicom-seg"]
CLASSES = ["core", "Ödem", "enhancing\\tumour"]
CLASS_VALUES = (1, 2, 4)
INDICES = np.random.default_rng(0).integers(0, 4, (12, 10, 4), np.uint8)
VALUES = np.array([0, *CLASS_VALUES], np.uint8)[INDICES]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case("a", (write_dicom_series(tmp_path_factory.mktemp("scan")),))


@pytest.fixture(scope="module")
def image(case):
    return read_case(case)


@pytest.mark.parametrize("class_values", [CLASS_VALUES, None])
@pytest.mark.parametrize("format", FORMATS)
def test_every_value_reads_back(tmp_path, case, image, format, class_values):
    options = {"classes": CLASSES, "format": format, "class_values": class_values}
    path = write_mask(VALUES, like=image, folder=tmp_path, case=case, **options)
    assert np.array_equal(read_label(path, like=image)[0], VALUES)


@pytest.mark.parametrize("format", FORMATS)
def test_class_values_read_back_as_class_indices(tmp_path, case, image, format):
    options = {"like": image, "classes": CLASSES, "class_values": CLASS_VALUES}
    path = write_mask(VALUES, folder=tmp_path, case=case, format=format, **options)
    assert np.array_equal(read_label(path, **options)[0], INDICES)


@pytest.mark.parametrize("format", ["nrrd", "dicom-seg"])
def test_written_names_identify_the_classes(tmp_path, case, image, format):
    path = write_mask(INDICES, like=image, folder=tmp_path, case=case, classes=CLASSES, format=format)
    assert np.array_equal(read_label(path, like=image, classes=CLASSES[::-1])[0], (4 - INDICES) % 4)


@pytest.mark.parametrize("format", FORMATS)
def test_short_write_raises_and_leaves_no_file(tmp_path, case, image, format):
    options = {"like": image, "case": case, "classes": CLASSES, "format": format}
    size = write_mask(INDICES, folder=tmp_path / "complete", **options).stat().st_size
    with pytest.raises(OSError) as error, limit_file_size(size - 1):
        write_mask(INDICES, folder=tmp_path / "short", **options)
    assert error.value.errno == errno.EFBIG
    assert list((tmp_path / "short").iterdir()) == []


def test_value_above_255_is_rejected(tmp_path, case, image):
    with pytest.raises(InputError, match="got 420"):
        write_mask(np.full(INDICES.shape, 420), like=image, folder=tmp_path, case=case, classes=CLASSES)


def test_class_indices_convert_to_class_values():
    assert to_class_values(torch.tensor([0, 1, 2, 3, 255]), (2, 1, 4)).tolist() == [0, 2, 1, 4, 255]


def test_every_format_of_a_mask_is_found(tmp_path):
    for name in ("a.nii.gz", "a.seg.nrrd", "ab.nii.gz"):
        (tmp_path / name).touch()
    assert {path.name for path in find_masks(tmp_path, "a")} == {"a.nii.gz", "a.seg.nrrd"}
