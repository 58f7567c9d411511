import pytest

from clms_monai.errors import InputError
from clms_monai.io import find_cases
from tests.io.discovery.factories import create_empty_files, find_labels_by_id


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.nii.gz b.v2.nrrd notes.txt ._a.nii.gz __MACOSX/c.nii shot.png", {"a": None, "b.v2": None}),
        ("images/a.jpg images/b.jpg masks/a.png", {"a": "masks/a.png", "b": None}),
        ("Original/1.tif Ground_Truth/1.tif", {"1": "Ground_Truth/1.tif"}),
        ("a.nii a_seg.nii b.nrrd b.seg.nrrd", {"a": "a_seg.nii", "b": "b.seg.nrrd"}),
        ("volume-1.nii segmentation-1.nii", {"volume-1": "segmentation-1.nii"}),
        ("p1/t2.nii p1/mask.nii p2/t2.nii", {"p1_t2": "p1/mask.nii", "p2_t2": None}),
        ("p/t2.nii p/adc.nii p/mask.nii", {"adc": None, "t2": None}),
        ("a.nii a_seg.nii a_mask.nii", {"a": None}),
        ("a.nii a.nrrd", {"a_nii": None, "a_nrrd": None}),
        (
            "train/images/1.png train/masks/1.png test/images/1.png",
            {"test_images_1": None, "train_images_1": "train/masks/1.png"},
        ),
        ("images/gt_1.png images/segment.png", {"gt_1": None, "segment": None}),
        ("imagesTr/amos_0001.nii imagesTr/amos_0004.nii", {"amos_0001": None, "amos_0004": None}),
        ("scan_0000.nii scan_0001.nii", {"scan_0000": None, "scan_0001": None}),
        ("a.nii out/a.nii.gz out/predictions.json model.run/b.nii manifest.csv", {"a": None}),
        ("images/s1_1.png images/s1_2.png more/s1_3.png", {"s1_1": None, "s1_2": None, "s1_3": None}),
    ],
)
def test_layout_yields_ids_and_labels(tmp_path, names, expected):
    assert find_labels_by_id(create_empty_files(tmp_path, *names.split())) == expected


@pytest.mark.parametrize(
    ("names", "candidates"),
    [
        ("images/21_training.tif 1st_manual/21_manual1.gif mask/21_training_mask.gif", "1st_manual/, mask/"),
        ("images/01_dr.jpg manual1/01_dr.tif mask/01_dr_mask.tif", "manual1/, mask/"),
        ("images/a.png vessels/a.png", "vessels/"),
    ],
)
def test_directory_that_may_hold_the_labels_is_refused(tmp_path, names, candidates):
    with pytest.raises(InputError, match=f"Candidates for the labels: {candidates}\\."):
        find_cases(create_empty_files(tmp_path, *names.split()))


def test_unpaired_masks_are_named_in_the_log(tmp_path, caplog):
    find_cases(create_empty_files(tmp_path, "images/a.png", "labels/a.png", "masks/a.png"))
    assert "labels/a.png, masks/a.png" in caplog.text


def test_directory_without_scans_lists_its_file_types(tmp_path):
    with pytest.raises(InputError, match="holds no scans.*.zip files: 1"):
        find_cases(create_empty_files(tmp_path, "export.zip"))


def test_file_name_that_is_not_utf8_yields_a_printable_id(tmp_path):
    assert list(find_labels_by_id(create_empty_files(tmp_path, "caf\udce9.nii"))) == ["caf?"]
