import numpy as np
import pytest
import torch

from clms_monai.errors import InputError
from clms_monai.evaluation.metrics import VolumeMetrics
from clms_monai.evaluation.predictions import Predictions
from clms_monai.evaluation.study import Study
from clms_monai.io import Case, read_case
from tests.evaluation.factories import AFFINE, create_block_mask, save_nifti
from tests.io.label_factories import write_layers, write_segments

GLAND = create_block_mask()
LESION = GLAND * (np.arange(8) == 2).astype(np.uint8)
ZONES = GLAND + LESION
SWAPPED_ZONES = 2 * GLAND - LESION
SPARSE_VALUES = ZONES + create_block_mask(10, value=4)
CLASS_INDICES = ZONES + create_block_mask(10, value=3)


def write_label(path, label):
    """`label` is an array, an (array, names by value) pair, or binary masks by name."""
    path.parent.mkdir(exist_ok=True)
    if isinstance(label, dict):
        return write_layers(path.with_suffix(".seg.nrrd"), label, AFFINE)
    if isinstance(label, tuple):
        return write_segments(path.with_suffix(".seg.nrrd"), *label, AFFINE)
    save_nifti(path.with_suffix(".nii"), label)
    return path.with_suffix(".nii")


def create_study(directory, labels, predictions, *, records=None, case_options=None, **options):
    """Return a study with one case per label, and one model per prediction, which it uses for every case."""
    scan_path = write_label(directory / "scan", GLAND)
    cases = [
        Case(str(index), (scan_path,), write_label(directory / f"label{index}", label), **case_options or {})
        for index, label in enumerate(labels)
    ]
    models = []
    for index, prediction in enumerate(predictions):
        path = write_label(directory / f"model{index}" / "mask", prediction)
        record = records[index] if records else {}
        models.append(Predictions(f"model{index}", path.parent, {case.id: path for case in cases}, record))
    defaults = {"classes": None, "label_map": None, "prediction_map": None, "plane": "axial"}
    return Study(cases, models, **defaults | options)


def compute_dice(study):
    """Return the lowest Dice of each class."""
    return study.score_cases(VolumeMetrics(), torch.device("cpu")).groupby("class")["dice"].min().to_dict()


DIFFERENTLY_NUMBERED = [(ZONES, {1: "gland", 2: "lesion"}), (SWAPPED_ZONES, {1: "Lesion", 2: "Gland"})]


def test_labels_with_different_segment_values_score_equally(tmp_path):
    study = create_study(tmp_path, DIFFERENTLY_NUMBERED, [ZONES], classes=["gland", "lesion"])
    assert compute_dice(study) == {"gland": 1, "lesion": 1}


def test_different_segment_values_need_classes_for_unnamed_predictions(tmp_path):
    with pytest.raises(InputError, match="number their segments differently.*gland = 1"):
        create_study(tmp_path, DIFFERENTLY_NUMBERED, [ZONES])


def test_named_predictions_need_no_classes(tmp_path):
    assert list(compute_dice(create_study(tmp_path, DIFFERENTLY_NUMBERED, DIFFERENTLY_NUMBERED)).values()) == [1, 1]


def test_recorded_classes_are_matched_by_name(tmp_path):
    records = [{"classes": ["gland", "lesion"]}, {"classes": ["lesion", "gland"]}]
    study = create_study(tmp_path, [ZONES], [ZONES, SWAPPED_ZONES], records=records, classes=["gland", "lesion"])
    assert compute_dice(study) == {"gland": 1, "lesion": 1}


def test_classes_may_rename_recorded_classes(tmp_path):
    study = create_study(tmp_path, [ZONES], [ZONES], records=[{"classes": ["a", "b"]}], classes=["gland", "lesion"])
    assert compute_dice(study) == {"gland": 1, "lesion": 1}


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        (GLAND, {"gland": 1, "lesion": 0}),
        (ZONES, {"gland": 1, "lesion": 1}),
        ({"lesion": LESION, "gland": GLAND}, {"gland": 1, "lesion": 1}),
        ({"lesion": LESION, "gland": GLAND - LESION}, {"gland": 6 / 7, "lesion": 1}),
    ],
    ids=["outer class only", "one label map", "layers", "layers with a hole"],
)
def test_nested_segments_are_scored_whole(tmp_path, prediction, expected):
    study = create_study(tmp_path, [{"gland": GLAND, "lesion": LESION}], [prediction], classes=["gland", "lesion"])
    assert compute_dice(study) == pytest.approx(expected)


def test_partially_overlapping_segments_are_scored_whole(tmp_path):
    study = create_study(
        tmp_path, [{"a": create_block_mask(), "b": create_block_mask(4)}], [create_block_mask()], classes=["a", "b"]
    )
    assert compute_dice(study) == {"a": 1, "b": 0}


@pytest.mark.parametrize("options", [{"case_options": {"ignore_value": 2}}, {"label_map": "2:ignore"}])
def test_ignore_label_is_neither_a_class_nor_background(tmp_path, options):
    assert compute_dice(create_study(tmp_path, [ZONES], [GLAND], **options)) == {"foreground": 1}


def test_displayed_masks_omit_ignored_voxels(tmp_path):
    study = create_study(tmp_path, [ZONES], [GLAND], label_map="2:ignore")
    case = study.cases["0"]
    assert np.array_equal(study.read_display_label(case, read_case(case))[0], GLAND - LESION)
    assert np.array_equal(study.read_display_prediction(study.models[0], case, read_case(case))[0], GLAND - LESION)


@pytest.mark.parametrize("label", [SPARSE_VALUES, CLASS_INDICES], ids=["class values", "class indices"])
def test_recorded_class_values_apply_to_labels_and_other_tools(tmp_path, label):
    records = [{"classes": ["a", "b", "c"], "class_values": [1, 2, 4]}, {}, {}]
    study = create_study(tmp_path, [label], [SPARSE_VALUES, SPARSE_VALUES, CLASS_INDICES], records=records)
    assert compute_dice(study) == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("record", [{}, {"classes": ["a", "b", "c"]}])
def test_sparse_class_values_are_inferred_from_the_labels(tmp_path, record):
    study = create_study(tmp_path, [SPARSE_VALUES], [SPARSE_VALUES], records=[record], classes=["a", "b", "c"])
    assert compute_dice(study) == {"a": 1, "b": 1, "c": 1}


def test_invalid_prediction_value_names_prediction_map(tmp_path):
    with pytest.raises(InputError, match="has the value 2.*prediction_map"):
        compute_dice(create_study(tmp_path, [GLAND], [ZONES]))
