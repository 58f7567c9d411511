import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Orientation

from clms_monai.reporting.mask_views import build_mask_views
from tests.reporting.factories import create_noise_case, decode_image

UNLIMITED_BYTES = 10**9


def count_bytes(views):
    section_bytes = sum(len(section.scan_uri) + len(section.overlay_uri) for section in views.sections)
    return section_bytes + sum(frame.byte_count for frame in views.stack.frames)


def get_slice_numbers(views):
    return [frame.slice_number for frame in views.stack.frames]


def find_centroid(weights):
    """Return the (row, column) of the centre of mass, as fractions of the image."""
    indices = np.argwhere(weights > weights.max() / 2)
    return ((indices.mean(axis=0) + 0.5) / weights.shape).tolist()


@pytest.fixture(scope="module", params=["RAS", "LPS", "IRP", "ASL"])
def corner_views(request):
    """An axial scan of 20 x 20 x 10 voxels with a bright label at the right, anterior and inferior end."""
    label = torch.zeros(1, 20, 20, 10)
    label[0, 16:, 12:, 1] = 1
    reorient = Orientation(request.param, labels=(("L", "R"), ("P", "A"), ("I", "S")))
    scan = reorient(MetaTensor(label, affine=np.diag([1, 1, 3, 1])))
    return build_mask_views(scan, scan.as_tensor()[0].byte().numpy(), UNLIMITED_BYTES)


def test_planes_are_named_and_labelled(corner_views):
    assert (corner_views.plane_name, corner_views.stack.orientation_labels) == ("Axial", "ALPR")
    sections = [(section.plane_name, section.orientation_labels) for section in corner_views.sections]
    assert sections == [("Coronal", "SLIR"), ("Sagittal", "SPIA")]


@pytest.mark.parametrize(("section_index", "expected"), [(0, [0.85, 0.1]), (1, [0.85, 0.2])])
def test_sections_show_scan_and_mask_where_their_labels_say(corner_views, section_index, expected):
    section = corner_views.sections[section_index]
    alpha = np.asarray(decode_image(section.overlay_uri).convert("RGBA"))[..., 3]
    assert find_centroid(np.sign(alpha)) == pytest.approx(expected, abs=0.01)
    assert find_centroid(np.asarray(decode_image(section.scan_uri))) == pytest.approx(expected, abs=0.01)


def test_slice_marker_lies_on_the_mask(corner_views):
    assert corner_views.slice_positions[corner_views.stack.initial_index] == 0.85
    assert all(section.are_slices_rows for section in corner_views.sections)


def test_sagittal_scan_has_its_slices_as_columns_of_the_sections():
    scan, labels = create_noise_case()
    scan.affine = torch.tensor([[0, 0, 4.0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    views = build_mask_views(scan, labels, UNLIMITED_BYTES)
    sections = [(section.plane_name, section.orientation_labels, section.are_slices_rows) for section in views.sections]
    assert views.plane_name == "Sagittal"
    assert sections == [("Axial", "ALPR", False), ("Coronal", "SLIR", False)]


def test_every_slice_of_the_mask_is_shown_with_a_margin():
    scan, labels = create_noise_case((8, 8, 200))
    assert get_slice_numbers(build_mask_views(scan, labels, UNLIMITED_BYTES)) == list(range(49, 153))


def test_slice_numbers_follow_the_file():
    scan, labels = create_noise_case()
    labels[..., 4:] = 0
    stack = build_mask_views(scan, labels, UNLIMITED_BYTES).stack
    assert stack.frames[stack.initial_index].slice_number == 4


def test_empty_mask_shows_the_whole_scan():
    scan, labels = create_noise_case()
    views = build_mask_views(scan, np.zeros_like(labels), UNLIMITED_BYTES)
    assert get_slice_numbers(views) == list(range(1, 13))
    assert decode_image(views.stack.frames[0].scan_uri).size == (32, 32)


def test_2d_image_keeps_its_resolution_and_colour():
    scan = MetaTensor(255 * torch.rand(3, 900, 500), meta={"spacing_known": False})
    views = build_mask_views(scan, np.ones((900, 500), np.uint8), UNLIMITED_BYTES)
    image = decode_image(views.stack.frames[0].scan_uri)
    assert (image.size, image.mode) == ((900, 500), "RGB")
    assert (views.sections, views.stack.orientation_labels, views.stack.scale_bar) == ([], "", None)


def test_resolution_is_reduced_before_slices_are_omitted():
    views = build_mask_views(*create_noise_case((400, 400, 8)), 500_000)
    assert views.resolution_fraction < 1
    assert get_slice_numbers(views) == list(range(1, 9))
    assert count_bytes(views) <= 500_000


def test_omitted_slices_are_counted():
    views = build_mask_views(*create_noise_case((64, 64, 200)), 100_000)
    assert views.omitted_slice_count == 100 - sum(50 < number <= 150 for number in get_slice_numbers(views)) > 0
    assert count_bytes(views) <= 100_000


def test_window_gives_soft_tissue_contrast_beside_air_and_bone():
    scan, labels = create_noise_case((40, 40, 4))
    scan[:] = 0
    scan[:, :8] = -1000
    scan[:, -8:] = 1000
    scan[0][torch.from_numpy(labels > 0)] = 100
    stack = build_mask_views(scan, labels, UNLIMITED_BYTES).stack
    pixels = np.asarray(decode_image(stack.frames[stack.initial_index].scan_uri)).astype(int)
    assert pixels[17, 17] - pixels[2, 17] == pytest.approx(255 * 100 / 400, abs=3)


def test_window_of_a_section_covers_tissue_outside_the_crop():
    scan, labels = create_noise_case((40, 40, 4))
    labels[:] = 0
    labels[:2, :2] = 1
    scan[:] = 0
    scan[:, 20:30] = 100
    scan[:, 30:] = 200
    section = build_mask_views(scan, labels, UNLIMITED_BYTES).sections[0]
    assert np.asarray(decode_image(section.scan_uri))[2, 15] == pytest.approx(128, abs=4)
