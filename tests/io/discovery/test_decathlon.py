import json

import numpy as np
import pytest

from clms_monai.errors import InputError
from clms_monai.io import find_cases, read_case
from tests.io.discovery.factories import create_empty_files, find_manifest_cases
from tests.io.factories import create_noise, write_nifti_file

NNUNET_V1 = {
    "modality": {"0": "T2", "1": "ADC"},
    "training": [{"image": "./imagesTr/p_1.nii.gz", "label": "./labelsTr/p_1.nii.gz"}],
    "test": ["./imagesTs/p_2.nii.gz"],
}
NNUNET_V2 = {"channel_names": {"0": "T2", "1": "ADC"}, "numTraining": 1, "file_ending": ".nii.gz"}


def find_json_cases(directory, content):
    return find_manifest_cases(directory, json.dumps(content), "dataset.json")


def test_decathlon_channels_are_on_the_fourth_axis(tmp_path):
    array = create_noise((12, 10, 8, 2))
    write_nifti_file(tmp_path / "imagesTr/p_1.nii.gz", array)
    train_case, _ = find_json_cases(tmp_path, NNUNET_V1)
    assert np.array_equal(read_case(train_case), np.moveaxis(array, 3, 0))


@pytest.mark.parametrize("content", [None, NNUNET_V1, NNUNET_V2], ids=["no dataset.json", "v1", "v2"])
def test_nnunet_numbered_files_are_channels(tmp_path, content):
    train_images = (tmp_path / "imagesTr/p_1_0000.nii.gz", tmp_path / "imagesTr/p_1_0001.nii.gz")
    test_images = (tmp_path / "imagesTs/p_2_0000.nii.gz", tmp_path / "imagesTs/p_2_0001.nii.gz")
    label = tmp_path / "labelsTr/p_1.nii.gz"
    create_empty_files(tmp_path, *train_images, *test_images, label)
    if content:
        (tmp_path / "dataset.json").write_text(json.dumps(content))
    assert [(case.id, case.split, case.images, case.label) for case in find_cases(tmp_path)] == [
        ("p_1", "train", train_images, label),
        ("p_2", "test", test_images, None),
    ]


def test_undeclared_channel_is_refused(tmp_path):
    create_empty_files(tmp_path, *(f"imagesTr/p_000{index}.nii.gz" for index in range(3)))
    with pytest.raises(InputError, match="none of them: p_0002.nii.gz"):
        find_json_cases(tmp_path, NNUNET_V2)


def test_nnunet_dataset_item_lists_cases(tmp_path):
    content = NNUNET_V2 | {"dataset": {"p": {"images": ["t2.nii", "adc.nii"], "label": "l.nii"}}}
    (case,) = find_json_cases(tmp_path, content)
    assert (case.id, case.images, case.label) == ("p", (tmp_path / "t2.nii", tmp_path / "adc.nii"), tmp_path / "l.nii")


def test_list_under_a_custom_key_is_a_split(tmp_path):
    content = {"Training": ["a.nii"], "external": [{"image": "b.nii"}], "authors": ["c"]}
    assert [(case.id, case.split) for case in find_json_cases(tmp_path, content)] == [("a", "train"), ("b", "external")]


@pytest.mark.parametrize(
    ("labels", "expected_names", "expected_ignore_value"),
    [
        ({"0": "background", "1": "PZ", "2": "TZ"}, {1: "PZ", 2: "TZ"}, None),
        ({"background": 0, "organ": 1, "ignore": 2}, {1: "organ"}, 2),
        ({"background": "0", "organ": [1]}, {1: "organ"}, None),
        ({"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, None, 3),
        (None, None, None),
    ],
)
def test_labels_item_gives_the_label_names_and_the_ignore_value(
    tmp_path, labels, expected_names, expected_ignore_value
):
    (case,) = find_json_cases(tmp_path, {"labels": labels, "training": ["a.nii"]})
    assert case.label_names == expected_names
    assert case.ignore_value == expected_ignore_value


def test_syntax_error_names_its_line(tmp_path):
    with pytest.raises(InputError, match="line 2: is not valid JSON"):
        find_manifest_cases(tmp_path, '{\n"training": [a]}', "dataset.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"labels": {"1": None}, "training": ["a.nii"]}, "the entry '1': None of 'labels'"),
        ({"training": [None]}, "each case must be a path or an object"),
        ({"training": [{"scan": "a.nii"}]}, "has no 'image'; its keys are scan"),
        (3, "must hold a JSON object or list"),
    ],
)
def test_invalid_structure_names_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        find_json_cases(tmp_path, content)
