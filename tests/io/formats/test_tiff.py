"""TIFF stack layouts, sample formats and calibration."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from clms_monai.errors import InputError
from clms_monai.io import read_image, read_label
from tests.io.factories import create_noise, write_case_mask, write_nifti_file

STACK = create_noise((5, 2, 12, 16)).astype(np.uint16) * 60  # (Z, C, Y, X)
VOLUME = STACK[:, 0]
PLANE = VOLUME[0]


def write_tiff(directory, array, name="a.tif", **options):
    tifffile.imwrite(directory / name, array, **options)
    return directory / name


@pytest.mark.parametrize("metadata_format", ["imagej", "ome"])
def test_hyperstack_channels_are_not_slices(tmp_path, metadata_format):
    path = write_tiff(tmp_path, STACK, metadata={"axes": "ZCYX"}, **{metadata_format: True})
    assert np.array_equal(read_image(path), STACK.transpose(1, 3, 2, 0))


def test_imagej_stack_with_one_page_is_read_in_full(tmp_path):
    path = write_tiff(tmp_path, VOLUME, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    assert np.array_equal(read_image(path)[0], VOLUME.T)


def test_appended_pages_are_slices(tmp_path):
    for plane in VOLUME:
        path = write_tiff(tmp_path, plane, append=True)
    assert np.array_equal(read_image(path)[0], VOLUME.T)


def test_thumbnail_is_ignored(tmp_path):
    write_tiff(tmp_path, PLANE, metadata=None)
    path = write_tiff(tmp_path, PLANE[:3, :5], append=True, subfiletype=1, metadata=None)
    assert np.array_equal(read_image(path)[0], PLANE.T)


def test_pages_of_different_sizes_are_refused(tmp_path):
    write_tiff(tmp_path, PLANE)
    with pytest.raises(InputError, match="pages differ in size"):
        read_image(write_tiff(tmp_path, PLANE[:7], append=True))


def test_time_series_is_refused(tmp_path):
    with pytest.raises(InputError, match="time series of 5 frames"):
        read_image(write_tiff(tmp_path, VOLUME, imagej=True, metadata={"axes": "TYX"}))


@pytest.mark.parametrize(
    "options", [{"metadata": None}, {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}]
)
@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.85])
def test_truncated_stack_is_refused(tmp_path, options, fraction):
    path = write_tiff(tmp_path, VOLUME, **options)
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(InputError, match="damaged or incomplete"):
        read_image(path)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint32, np.float16, np.float64])
def test_sample_formats_keep_their_values(tmp_path, dtype):
    plane = (create_noise((12, 16)) // 8 - (0 if dtype == np.uint32 else 60)).astype(dtype)
    assert np.array_equal(read_image(write_tiff(tmp_path, plane, compression="lzw"))[0], plane.T)


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_16_bit_colour_keeps_its_values(tmp_path, planarconfig):
    stored = VOLUME[:3] if planarconfig == "separate" else np.moveaxis(VOLUME[:3], 0, -1)
    path = write_tiff(tmp_path, stored, photometric="rgb", planarconfig=planarconfig)
    assert np.array_equal(read_image(path), VOLUME[:3].transpose(0, 2, 1))


def test_miniswhite_is_inverted(tmp_path):
    assert np.array_equal(read_image(write_tiff(tmp_path, PLANE, photometric="miniswhite"))[0], 65535 - PLANE.T)


@pytest.mark.parametrize("mode", ["1", "P", "LA", "RGBA"])
def test_mask_reads_as_its_png_does(tmp_path, mode):
    mask = Image.fromarray((PLANE > 30000).astype(np.uint8) * 255).convert(mode)
    for name in ("a.tif", "a.png"):
        mask.save(tmp_path / name)
        assert np.array_equal(read_label(tmp_path / name)[0], PLANE.T > 30000)


def test_cmyk_is_refused_by_name(tmp_path):
    Image.new("CMYK", (4, 4)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"colour space \(SEPARATED\) is not supported"):
        read_image(tmp_path / "a.tif")


def write_calibrated_stack(directory):
    metadata = {"axes": "ZYX", "unit": "micron", "spacing": 500}
    return write_tiff(directory, VOLUME, imagej=True, resolution=(1 / 50, 1 / 100), metadata=metadata)


def test_imagej_calibration_gives_the_spacing(tmp_path):
    assert np.allclose(read_image(write_calibrated_stack(tmp_path)).pixdim, (0.05, 0.1, 0.5))


def test_ome_physical_size_gives_the_spacing(tmp_path):
    path = write_tiff(tmp_path, PLANE, ome=True, metadata={"PhysicalSizeX": 50, "PhysicalSizeY": 100})
    assert np.allclose(read_image(path).pixdim, (0.05, 0.1))


def test_print_resolution_is_not_a_spacing(tmp_path):
    path = write_tiff(tmp_path, PLANE, resolution=(72, 72), resolutionunit="inch")
    assert read_image(path).meta["spacing_known"] is False


def test_label_of_a_calibrated_stack_is_matched_by_index(tmp_path):
    image = read_image(write_calibrated_stack(tmp_path))
    mask = (VOLUME.T > 30000).astype(np.uint8)
    assert np.array_equal(read_label(write_nifti_file(tmp_path / "label.nii", mask), like=image)[0], mask)


def test_pages_of_a_tiff_are_slices(tmp_path):
    volume = create_noise().astype(np.uint16)
    first, *others = (Image.fromarray(page.copy()) for page in volume.T)
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    image = read_image(tmp_path / "a.tif")
    assert np.array_equal(image[0], volume)
    assert np.array_equal(read_label(write_case_mask(volume % 2, image, tmp_path), like=image)[0], volume % 2)
