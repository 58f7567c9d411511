import itertools

import numpy as np
import pytest

from clms_monai.errors import InputError
from clms_monai.io import Case, read_image
from clms_monai.io.labels import IGNORE_LABEL, read_case_label, read_label
from tests.io.factories import (
    AXIS_ALIGNED_AFFINE,
    OBLIQUE_AFFINE,
    create_box_mask,
    reorient_array,
    write_itk_file,
    write_nifti_file,
)
from tests.io.label_factories import LESION, write_layers


@pytest.fixture
def image(tmp_path):
    return read_image(write_nifti_file(tmp_path / "scan.nii"))


def create_shifted_affine(x=0, y=0, z=0):
    affine = AXIS_ALIGNED_AFFINE.copy()
    affine[:3, 3] = x, y, z
    return affine


def read_values(directory, values, **options):
    path = write_nifti_file(directory / "values.nii", np.array([[values]], np.float32))
    return read_label(path, **options).ravel().tolist()


def test_rounding_in_the_origin_is_accepted(tmp_path, image):
    path = write_nifti_file(tmp_path / "a.nii", create_box_mask(), create_shifted_affine(0.0003))
    assert np.array_equal(read_label(path, like=image)[0], create_box_mask())


@pytest.mark.parametrize(
    ("array", "affine", "message"),
    [
        (create_box_mask(), create_shifted_affine(5), r"origins differ.*origin \(5, 0, 0\).*origin \(0, 0, 0\)"),
        (create_box_mask(), create_shifted_affine(0.25), "origins differ"),
        (create_box_mask()[..., :6], AXIS_ALIGNED_AFFINE, "shapes differ.*12 x 10 x 6.*12 x 10 x 8"),
        (create_box_mask(), np.eye(4), "spacings or orientations differ"),
        (create_box_mask(), OBLIQUE_AFFINE, "orientations differ"),
        (create_box_mask(), AXIS_ALIGNED_AFFINE * [-1, 1, 1, 1], "origins differ"),
    ],
)
def test_label_on_another_grid_is_rejected(tmp_path, image, array, affine, message):
    with pytest.raises(InputError, match=message):
        read_label(write_nifti_file(tmp_path / "a.nii", array, affine), like=image)


def test_label_in_any_axis_order_is_aligned_by_world_position(tmp_path):
    image = read_image(write_nifti_file(tmp_path / "scan.nii", affine=OBLIQUE_AFFINE))
    for axes, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        array, affine = reorient_array(create_box_mask(), OBLIQUE_AFFINE, np.c_[axes, signs])
        label = read_label(write_itk_file(tmp_path / "a.nrrd", array, affine), like=image)
        assert np.array_equal(label[0], create_box_mask())
        assert np.array_equal(label.affine, image.affine)


def test_unknown_value_is_named(tmp_path):
    with pytest.raises(InputError, match="has the value 7,"):
        read_values(tmp_path, [0, 1, 7], classes=1)


def test_any_value_is_kept_without_classes(tmp_path):
    assert read_values(tmp_path, [0, 1, 7]) == [0, 1, 7]


def test_floats_near_integers_are_rounded(tmp_path):
    assert read_values(tmp_path, [0, 0.9999, 2.0001]) == [0, 1, 2]


@pytest.mark.parametrize("value", [0.5, np.nan])
def test_other_floats_are_rejected(tmp_path, value):
    with pytest.raises(InputError, match=f"not whole numbers .{value}"):
        read_values(tmp_path, [0, value, 1])


@pytest.mark.parametrize(
    ("label_map", "expected"),
    [
        ("1:1,2:1,500:1", [0, 1, 1, 1]),
        ({1: 2, 2: 1, 500: 3}, [0, 2, 1, 3]),
        ("500:0", [0, 1, 2, 0]),
        ("500:ignore", [0, 1, 2, IGNORE_LABEL]),
        ("0:3,500:0", [3, 1, 2, 0]),
    ],
)
def test_label_map_assigns_values(tmp_path, label_map, expected):
    assert read_values(tmp_path, [0, 1, 2, 500], classes=3, label_map=label_map) == expected


def test_ignore_value_255_is_not_the_foreground_of_a_binary_mask(tmp_path):
    assert read_values(tmp_path, [0, 255], classes=1, ignore_value=255) == [0, IGNORE_LABEL]


def test_value_255_is_not_ignored_by_default(tmp_path):
    with pytest.raises(InputError, match="has the value 255.*255:ignore"):
        read_values(tmp_path, [0, 1, 255], classes=1)


def test_class_values_become_class_indices(tmp_path):
    assert read_values(tmp_path, [0, 1, 2, 4], classes=["a", "b", "c"], class_values=(1, 2, 4)) == [0, 1, 2, 3]


def test_case_supplies_value_names_and_ignore_value(tmp_path):
    path = write_nifti_file(tmp_path / "a.nii", np.array([[[0, 1, 2, 3]]], np.uint8))
    case = Case("a", (path,), label=path, ignore_value=3, label_names={1: "lesion", 2: "gland"})
    assert read_case_label(case, classes=["gland", "lesion"]).ravel().tolist() == [0, 2, 1, IGNORE_LABEL]


def test_nested_segment_takes_precedence_in_one_label_map(tmp_path, image, caplog):
    path = write_layers(tmp_path / "a.seg.nrrd", {"Lesion": LESION, "Whole gland": create_box_mask()})
    label = read_label(path, like=image, classes=["whole_gland", "lesion"])
    assert np.array_equal(label[0], create_box_mask() + LESION)
    assert not caplog.text


def test_partial_overlap_is_rejected_in_one_label_map(tmp_path, image):
    path = write_layers(
        tmp_path / "a.seg.nrrd", {"liver": create_box_mask(), "kidney": np.roll(create_box_mask(), 2, axis=0)}
    )
    with pytest.raises(InputError, match="'liver' and 'kidney' overlap in 8 voxels"):
        read_label(path, like=image, classes=["liver", "kidney"])


def test_dropping_an_inner_segment_leaves_the_outer_one_whole(tmp_path, image):
    path = write_layers(tmp_path / "a.seg.nrrd", {"Lesion": LESION, "Gland": create_box_mask()})
    assert np.array_equal(read_label(path, like=image, classes=["gland"], label_map="lesion:0")[0], create_box_mask())
