import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813

from clms_monai.errors import InputError
from clms_monai.io import read_image, read_label
from clms_monai.io.formats.seg_nrrd import open_nrrd_label, write_seg_nrrd
from tests.io.factories import AXIS_ALIGNED_AFFINE, OBLIQUE_AFFINE, create_box_mask, write_itk_file, write_nifti_file
from tests.io.label_factories import LESION, write_layers, write_segments


@pytest.fixture
def image(tmp_path):
    return read_image(write_nifti_file(tmp_path / "scan.nii"))


@pytest.mark.parametrize("has_layer_fields", [True, False], ids=["Slicer 5", "Slicer 4.10"])
def test_layers_keep_overlapping_segments_whole(tmp_path, has_layer_fields):
    path = write_layers(
        tmp_path / "a.seg.nrrd", {"lesion": LESION, "gland": create_box_mask()}, has_layer_fields=has_layer_fields
    )
    header = open_nrrd_label(path, None)
    assert header.segments == {1: "lesion", 2: "gland"}
    assert np.array_equal(header.load(), [LESION, 2 * create_box_mask()])


def test_cropped_segmentation_is_padded(tmp_path, image):
    affine = nib.affines.from_matvec(AXIS_ALIGNED_AFFINE[:3, :3], [0.5, 3.75, 3])
    path = write_segments(tmp_path / "a.seg.nrrd", create_box_mask()[1:4, 5:9, 1:3], {1: "gland"}, affine)
    assert np.array_equal(read_label(path, like=image)[0], create_box_mask())


@pytest.mark.parametrize("offset", [-6, 300, -300])
def test_foreground_outside_the_scan_is_rejected(tmp_path, image, offset):
    affine = nib.affines.from_matvec(AXIS_ALIGNED_AFFINE[:3, :3], [0, 0, offset])
    with pytest.raises(InputError, match="outside the image"):
        read_label(write_segments(tmp_path / "a.seg.nrrd", create_box_mask(), {1: "gland"}, affine), like=image)


@pytest.mark.parametrize(
    "fields", [{"Segment0_Name": "lesion"}, {"Segmentation_MasterRepresentation": "Binary labelmap"}]
)
def test_empty_one_voxel_segmentation_is_an_empty_label(tmp_path, fields):
    image = read_image(write_nifti_file(tmp_path / "scan.nii", affine=OBLIQUE_AFFINE))
    path = write_itk_file(tmp_path / "a.seg.nrrd", np.zeros((1, 1, 1), np.uint8), np.eye(4), fields)
    assert np.array_equal(read_label(path, like=image, classes=["gland"]), np.zeros(image.shape))


def test_undeclared_value_is_kept(tmp_path, image):
    path = write_segments(tmp_path / "a.seg.nrrd", create_box_mask() + 3 * LESION, {1: "gland"})
    assert np.array_equal(read_label(path, like=image)[0], create_box_mask() + 3 * LESION)


def test_itk_reads_the_written_voxels_and_geometry(tmp_path):
    write_seg_nrrd(tmp_path / "a.seg.nrrd", create_box_mask(), OBLIQUE_AFFINE, {1: "gland"})
    written = sitk.ReadImage(tmp_path / "a.seg.nrrd")
    assert np.array_equal(sitk.GetArrayFromImage(written).T, create_box_mask())
    expected = nib.affines.apply_affine(OBLIQUE_AFFINE, (1, 2, 3)) * (-1, -1, 1)
    assert written.TransformIndexToPhysicalPoint((1, 2, 3)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["前立腺", "a\nsizes: 1 1 1", "a\\n", "a:=b"])
def test_segment_name_reads_back_unchanged(tmp_path, name):
    write_seg_nrrd(tmp_path / "a.seg.nrrd", create_box_mask(), AXIS_ALIGNED_AFFINE, {1: name})
    assert open_nrrd_label(tmp_path / "a.seg.nrrd", None).segments == {1: name}
