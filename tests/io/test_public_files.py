"""Files from real scanners and other programs, with known answers. Skipped where they are absent."""

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest

from clms_monai.errors import InputError
from clms_monai.io import find_cases, read_case, read_image, read_label
from tests.io import factories
from tests.io.factories import LPS_TO_RAS_AFFINE, PUBLIC_DATA_DIRECTORY, assert_same_in_world, write_case_mask

pytestmark = factories.needs_public_data
FORMATS = PUBLIC_DATA_DIRECTORY / "formats"
DIRECTORIES_WITH_REFERENCE = [
    *(f"mr_{name}/dicom" for name in ("siemens_sagittal", "ge_sagittal_oblique", "philips_coronal_oblique")),
    *(f"mr_{name}/dicom" for name in ("hitachi_double_oblique", "nonsquare_rescaled")),
    *(f"mr_compressed/{name}" for name in ("jpeg_lossless", "jpeg_ls", "jpeg2000", "rle")),
    *(f"enhanced_{name}/dicom" for name in ("philips", "siemens", "hyperfine")),
]


def get_lps_position(image, *index):
    return (LPS_TO_RAS_AFFINE @ image.affine.numpy() @ [*index, 1])[:3]


@pytest.mark.parametrize("directory", DIRECTORIES_WITH_REFERENCE)
def test_series_matches_its_reference_and_its_seg_reads_back(tmp_path, directory):
    path = (FORMATS / directory).parent / "reference.nii.gz"
    reference = nib.load(path)
    image = read_case(*find_cases(FORMATS / directory))
    assert_same_in_world(image, reference.get_fdata().squeeze(), reference.affine)
    assert read_image(path).ndim == 4
    mask = image > image.mean()
    assert np.array_equal(read_label(write_case_mask(mask[0], image, tmp_path, "seg"), like=image), mask)


def test_enhanced_slice_spacing_comes_from_the_positions():
    image = read_image(FORMATS / "enhanced_philips_phantom_t2/dicom")
    export = read_image(FORMATS / "enhanced_philips_phantom_t2/scanner_export.nii.gz")
    assert image.shape == (1, 80, 80, 10)
    assert np.allclose(image.pixdim, (1.9118, 1.9118, 12.33), atol=1e-3)
    assert np.allclose(get_lps_position(image, 0, 0, 0), (-90.8068, -95.0176, -35.9029), atol=0.02)
    assert np.allclose(get_lps_position(image, 0, 0, 9), (-94.6394, -95.0542, 75.0009), atol=0.02)
    assert np.allclose(np.sort(image.numpy(), axis=None), np.sort(export.numpy(), axis=None), rtol=1e-4)


def test_gantry_tilt_keeps_its_shear():
    image = read_image(FORMATS / "ct_gantry_tilt_phantom/dicom")
    assert (image.shape, image.min(), image.max()) == ((1, 512, 512, 4), -1024, 784)
    expected = [(0.48242, 0, 0), (0, 0.45749, -0.15307), (0, 0, 2.5), (-123.5, -15.64097, 802.34519)]
    assert np.allclose((LPS_TO_RAS_AFFINE @ image.affine.numpy())[:3].T, expected, atol=1e-4)


def test_monochrome1_radiograph_is_inverted():
    image = read_image(FORMATS / "cr_monochrome1/dicom")
    stored = pydicom.dcmread(FORMATS / "cr_monochrome1/dicom/6154").pixel_array.T
    assert np.allclose([*image.pixdim, image.min(), image.max()], [0.1, 0.1, 1563.9, 2116.6], rtol=1e-4)
    assert np.corrcoef(image.numpy().ravel(), stored.ravel())[0, 1] == pytest.approx(-1)


def test_localizers_are_listed_and_skipped(caplog):
    image = read_case(*find_cases(FORMATS / "ct_two_series/dicom"))
    assert image.shape == (1, 16, 16, 5)
    assert np.allclose([get_lps_position(image, 0, 0, index)[2] for index in (0, 4)], (-1.2375, 8.7625))
    assert "localizer series" in caplog.text


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("ct_uneven_spacing/dicom", "gap from 28.11 to 38.11 mm"),
        ("mr_mixed_orientations/dicom", "mixed orientations"),
        ("mr_ge_phantom_4d/dicom", "50 slices at 10 positions: a time series"),
        ("mr_ge_phantom_4d/reference.nii", "4D"),
        ("enhanced_philips_phantom_4d/dicom", "20 slices at 10 positions: a time series"),
        ("seg_highdicom/dicom", "gap from -99.48 to 103.02 mm"),
        ("synthetic/image10x11x12x13.mha", "4D"),
    ],
)
def test_irregular_and_4d_scans_are_refused(path, message):
    with pytest.raises(InputError, match=message):
        read_image(FORMATS / path)


@pytest.mark.parametrize("source", ["dicom", "multiframe/mf.dcm"])
def test_seg_from_dcmqi_equals_its_source_label(source):
    image = read_image(FORMATS / "seg_dcmqi" / source)
    label = read_label(FORMATS / "seg_dcmqi/label.seg", like=image)
    assert label.sum((0, 1, 2)).tolist() == [4, 314, 4]
    assert np.array_equal(label, read_label(FORMATS / "seg_dcmqi/label.nrrd", like=image))


def test_segs_from_highdicom_have_the_known_voxel_counts():
    def count_voxels_per_slice(name, value):
        label = read_label(FORMATS / f"seg_highdicom/seg_image_ct_{name}.dcm")
        counts = {
            round(get_lps_position(label, 0, 0, k)[2], 2): int((label[..., k] == value).sum())
            for k in range(label.shape[3])
        }
        return [counts.get(z, 0) for z in (-99.48, 103.02, 104.27, 105.52)]

    assert count_voxels_per_slice("binary", 1) == [0, 127, 256, 255]
    assert count_voxels_per_slice("binary_overlap", 1) == [16 - 4] * 4
    assert count_voxels_per_slice("binary_overlap", 2) == [4] * 4
    with pytest.raises(InputError, match="fractions, not labels"):
        count_voxels_per_slice("true_fractional", 1)


@pytest.mark.parametrize(
    ("name", "shape", "spacing", "total"),
    [
        ("image10x10x10.mha", (10, 10, 10), (1, 1, 1), 514.3966),
        ("image5x6x7.mhd", (5, 6, 7), (1, 1, 1), 15),
        ("image10x11x12_compressed.nrrd", (10, 11, 12), (1, 2, 3), 870540),
    ],
)
def test_metaimage_and_nrrd_have_the_known_geometry_and_sum(name, shape, spacing, total):
    image = read_image(FORMATS / "synthetic" / name)
    assert image.shape[1:] == shape
    assert np.allclose([*image.pixdim, image.sum()], [*spacing, total])


@pytest.mark.slow
def test_real_prostate_mask_keeps_its_world_coordinates_in_every_format(tmp_path):
    pytest.importorskip("dcmqi")
    case, _, _ = find_cases(PUBLIC_DATA_DIRECTORY / "prostate_dicom")
    image = read_case(case)
    gland = read_label(
        PUBLIC_DATA_DIRECTORY / "prostate_dicom/ProstateX-0000_zones.nii.gz", like=image, label_map="2:1"
    ).numpy()[0]
    affine = image.affine.numpy()
    for write_scan, name, orientation in [
        (factories.write_nifti_file, "a.nii", [[0, -1], [1, -1], [2, 1]]),
        (factories.write_itk_file, "a.nrrd", [[2, 1], [0, -1], [1, 1]]),
        (factories.write_itk_file, "a.mha", [[1, 1], [2, 1], [0, -1]]),
    ]:
        copy = read_image(write_scan(tmp_path / name, *factories.reorient_array(image.numpy()[0], affine, orientation)))
        assert np.array_equal(read_label(write_case_mask(copy[0] > 300, copy, tmp_path), like=image), image > 300)
    path = write_case_mask(gland, image, tmp_path, "seg")
    volume = hd.seg.segread(path).get_volume(combine_segments=True)
    assert_same_in_world(read_label(path), volume.array, LPS_TO_RAS_AFFINE @ volume.affine)
    assert_same_in_world(factories.read_with_dcmqi(path), gland, affine)
