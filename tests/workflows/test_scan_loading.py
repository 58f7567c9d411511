"""Labels reach `train` and `adapt` as the model's classes, however their files number and name them."""

import json

import numpy as np
import pytest
import torch

import clms_monai
from clms_monai import InputError
from clms_monai.io.formats.seg_nrrd import write_seg_nrrd
from tests.io.factories import write_nifti_file
from tests.tiny_models import TINY_MODEL_OPTIONS

AFFINE = np.diag([1.0, 1.0, 4.0, 1.0])
SHAPE = (48, 48, 4)
CLASSES = {1: "gland", 2: "wall"}
SWAPPED_VALUES = np.array([0, 2, 1], np.uint8)


def create_label():
    label = np.zeros(SHAPE, np.uint8)
    label[14:34, 6:16] = 1
    label[20:28, 20:28] = 2
    return label


def write_scan(path):
    noise = np.random.default_rng(0).random(SHAPE, np.float32)
    return write_nifti_file(path, create_label() + noise, AFFINE)


def write_segmentation(path, label, segment_names):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_seg_nrrd(path, label, AFFINE, segment_names)
    return path


def write_manifest(directory, label, segment_names):
    write_scan(directory / "a.nii")
    write_segmentation(directory / "a.seg.nrrd", label, segment_names)
    (directory / "data.csv").write_text("case,image,label\na,a.nii,a.seg.nrrd\n")
    return directory / "data.csv"


def train(data, output):
    return clms_monai.train(data=data, output=output, classes="gland,wall", steps=2, batch_size=2, **TINY_MODEL_OPTIONS)


def adapt_with_correction(model, directory, label, segment_names):
    write_segmentation(directory / "corrections/a.seg.nrrd", label, segment_names)
    options = {"corrections": directory / "corrections", "steps": 2, "batch_size": 2, "judge": False, "report": False}
    return clms_monai.adapt(model=model, data=write_scan(directory / "a.nii"), output=directory / "model", **options)


def have_equal_weights(first_model, second_model):
    first, second = (torch.load(model / "models/model.pt") for model in (first_model, second_model))
    return all(torch.equal(first[key], second[key]) for key in first)


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_classes")
    return train(write_manifest(directory, create_label(), CLASSES), directory / "model")


@pytest.fixture(scope="module")
def corrected_model(tmp_path_factory, trained_model):
    return adapt_with_correction(trained_model, tmp_path_factory.mktemp("corrected"), create_label(), CLASSES)


@pytest.fixture
def loss_inputs(monkeypatch):
    """The `(target, counted)` arguments of each call of the segmentation loss that has a mask of counted voxels."""
    calls = []
    forward = clms_monai.ConsistencyLoss.forward

    def record_call(self, logits, target, *arguments, **options):
        calls.extend((target, counted) for counted in (*arguments, *options.values()) if counted is not None)
        return forward(self, logits, target, *arguments, **options)

    monkeypatch.setattr(clms_monai.ConsistencyLoss, "forward", record_call)
    return calls


def test_training_matches_segments_by_name(tmp_path, trained_model):
    data = write_manifest(tmp_path, SWAPPED_VALUES[create_label()], {1: "Wall", 2: "GLAND"})
    assert have_equal_weights(train(data, tmp_path / "model"), trained_model)


def test_training_rejects_segments_with_other_names(tmp_path):
    data = write_manifest(tmp_path, create_label(), {1: "liver", 2: "spleen"})
    with pytest.raises(InputError, match=r"(?s)liver.*gland|gland.*liver"):
        train(data, tmp_path / "model")


def test_training_leaves_the_ignore_label_of_nnunet_out_of_the_loss(tmp_path, loss_inputs):
    write_scan(tmp_path / "data/imagesTr/a_0000.nii.gz")
    label = create_label()
    label[:, 30:] = 3
    write_nifti_file(tmp_path / "data/labelsTr/a.nii.gz", label, AFFINE)
    labels = {"background": 0, "gland": 1, "wall": 2, "ignore": 3}
    description = {"channel_names": {"0": "T2"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}
    (tmp_path / "data/dataset.json").write_text(json.dumps(description))
    model = train(tmp_path / "data", tmp_path / "model")
    assert clms_monai.ModelFolder(model).classes == ["gland", "wall"]
    expected_fraction = np.mean(label != 3)
    assert len(loss_inputs) == 2
    for target, counted in loss_inputs:
        assert target.shape[1] == len(CLASSES)
        assert counted.float().mean() == pytest.approx(expected_fraction, abs=0.15)  # patches are rotated and zoomed


def test_correction_segments_are_matched_by_name(tmp_path, trained_model, corrected_model):
    model = adapt_with_correction(trained_model, tmp_path, SWAPPED_VALUES[create_label()], {1: "Wall", 2: "GLAND"})
    assert have_equal_weights(model, corrected_model)


def test_correction_with_swapped_classes_gives_another_model(tmp_path, trained_model, corrected_model):
    model = adapt_with_correction(trained_model, tmp_path, SWAPPED_VALUES[create_label()], CLASSES)
    assert not have_equal_weights(model, corrected_model)
