import pytest
import torch

from clms_monai.data.scan import Scan
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.selection.validators import StabilityValidator, _Measurement, compute_class_dice
from tests.methods.factories import create_model, create_scans


def test_class_dice_excludes_ignored_voxels():
    reference = torch.tensor([1, 1, IGNORE_LABEL, 0])
    assert compute_class_dice(reference, torch.tensor([1, 0, 1, 0]), 1, empty_value=1.0).item() == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("initial_stability", "stability", "expected"),
    [
        ([0.4, 0.4, 0.6], [1.0, 1.0, 0.25], 0.0),  # the mean rises, but a class is lost
        ([0.4, 0.4, 0.6], [1.0, 1.0, 0.4], 0.8),
        ([0.4, 0.4, 0.2], [0.9, 0.9, 0.0], 0.6),  # a class that was never detected cannot be lost
        ([0.8], [0.3], 0.3),  # the rule does not apply to a single class
    ],
)
def test_candidate_that_loses_a_class_scores_zero(monkeypatch, initial_stability, stability, expected):
    initial_model = create_model(len(stability))
    validator = StabilityValidator([], initial_model, size_tolerance=4)

    def measure_model(model):
        values = initial_stability if model is initial_model else stability
        return _Measurement(torch.tensor(values), torch.full([len(values)], 0.1))

    monkeypatch.setattr(validator, "_measure_model", measure_model)
    assert validator.score(create_model(len(stability)))["score"] == pytest.approx(expected)


def test_scan_with_a_label_is_scored_against_it():
    model = create_model()
    image = create_scans()[0].image
    prediction = model.postprocess(model.infer(image))
    agreeing, opposing = (
        StabilityValidator([Scan("a", image, label)], model, size_tolerance=4).score(model)["stability"]
        for label in (prediction, 1 - prediction)
    )
    assert agreeing > opposing + 0.1
