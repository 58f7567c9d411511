import base64
import io

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Orientation
from PIL import Image

from clms_monai.reporting import viewer
from tests.evaluation.factories import AFFINE, create_block_mask


def create_volume(array, affine=AFFINE):
    return MetaTensor(torch.from_numpy(array)[None], affine=affine)


def decode_image_uri(uri):
    content = base64.b64decode(uri.partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGBA"))


def get_initial_frame(stack):
    return stack.frames[stack.initial_index]


def find_overlay_pixels(stack):
    """Return the rows and the columns of the label's pixels in the initial frame."""
    return np.nonzero(decode_image_uri(get_initial_frame(stack).overlay_uris[0])[..., 3])


@pytest.fixture(scope="module", params=["RAS", "LPS", "IRP", "ASL"])
def axis_codes(request):
    return request.param


@pytest.fixture(scope="module")
def stack(axis_codes):
    """A label of 3 mm by 2 mm in the right anterior corner of the second most inferior slice."""
    label = np.zeros((40, 10, 6), np.uint8)
    label[34:, 8:, 1] = 1
    reorient = Orientation(axis_codes, labels=(("L", "R"), ("P", "A"), ("I", "S")))
    scan = reorient(create_volume(label * np.float32(9)))
    return viewer.build_slice_stack(scan, reorient(create_volume(label)), [], "axial")


def test_right_anterior_corner_is_displayed_top_left(stack):
    rows, columns = find_overlay_pixels(stack)
    assert (rows.min(), columns.min()) == (0, 0)
    assert stack.orientation_labels == "ALPR"


def test_frames_are_numbered_in_file_order(stack):
    assert [frame.slice_number for frame in stack.frames] == [1, 2, 3, 4, 5, 6]


def test_initial_frame_contains_the_label(stack, axis_codes):
    assert get_initial_frame(stack).slice_number == (5 if "I" in axis_codes else 2)


def test_frames_have_the_physical_aspect_ratio(stack):
    rows, columns = find_overlay_pixels(stack)
    assert (columns.max() + 1) / (rows.max() + 1) == pytest.approx(3 / 2, rel=0.02)


def test_scale_bar_measures_the_label(stack):
    _, columns = find_overlay_pixels(stack)
    frame_width_mm = stack.scale_bar.length_mm / stack.scale_bar.width_fraction
    assert (columns.max() + 1) / stack.size[0] * frame_width_mm == pytest.approx(3, rel=0.02)


def test_scan_is_aligned_with_the_overlay(stack):
    rows, columns = find_overlay_pixels(stack)
    assert decode_image_uri(get_initial_frame(stack).scan_uri)[rows.max() // 2, columns.max() // 2, 0] > 200


def test_sagittal_scan_is_displayed_with_superior_at_the_top():
    label = create_volume(create_block_mask(), np.diag([4.0, 1, 1, 1]))
    assert viewer.build_slice_stack(label.float(), label, [], "axial").orientation_labels == "SPIA"


@pytest.fixture
def truncated_stack(monkeypatch):
    """200 slices of noise, labelled on slices 51 to 150, rendered with a limit of 400 kB."""
    monkeypatch.setattr(viewer, "MAX_BYTES_PER_CASE", 400_000)
    label = np.zeros((64, 64, 200), np.uint8)
    label[8:56, 8:56, 50:150] = 1
    noise = np.random.default_rng(0).random(label.shape, np.float32)
    return viewer.build_slice_stack(create_volume(noise), create_volume(label), [create_volume(label)], "axial")


def test_stack_exceeds_the_byte_limit_by_at_most_one_frame(truncated_stack):
    assert sum(len(frame.scan_uri) for frame in truncated_stack.frames[1:]) < 400_000


def test_truncated_stack_spans_the_label(truncated_stack):
    assert 50 < truncated_stack.frames[0].slice_number < 80
    assert 120 < truncated_stack.frames[-1].slice_number <= 150
