"""Adaptation that must end in plain weights, and the adaptation of ensembles and overlapping regions."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from clms_monai import ToneTranslator
from clms_monai.engine.adaptation import AdaptationInputs, adapt_to_scans
from clms_monai.engine.running import RunSettings
from clms_monai.engine.trainer import Handler
from clms_monai.methods.clms_plus import CLMSPlus
from clms_monai.models.ensemble import Ensemble
from clms_monai.selection.judge import Judge
from clms_monai.selection.validators import StabilityValidator, compute_class_dice
from tests.methods.factories import CPU, create_method, create_model, create_scans

ACCEPTING_JUDGE = Judge(margin=-2, tolerance=1.0001)  # no size is plausible, so stability is not compared either


class Shift(nn.Module):
    def forward(self, image):
        return image + 0.4


class Interruption(Handler):
    def on_step(self, trainer):
        if trainer.last_step.stage.name == "distillation" and trainer.step == 2:
            raise KeyboardInterrupt


def create_threshold_model(thresholds, *, activation="sigmoid", **spec_changes):
    """Return a 2D model whose sigmoid channels are the voxels brighter than each of `thresholds`."""
    model = create_model(len(thresholds))
    network = nn.Conv2d(1, len(thresholds), 1)
    network.weight.data.fill_(10)
    network.bias.data = -10 * torch.tensor(thresholds)
    return model.replace(network=network, spec=replace(model.spec, activation=activation, **spec_changes))


def forbid_translator(model):
    return model.replace(spec=replace(model.spec, allows_translator=False))


def adapt(model, method, settings=None, **options):
    scans = [replace(scan, label=None) for scan in create_scans(model.spec.class_count)]
    return adapt_to_scans(model, AdaptationInputs(scans=scans), method, settings or RunSettings(device=CPU), **options)


def list_stages(result):
    return [row["stage"] for row in result.history]


@pytest.fixture
def select_translator(monkeypatch):
    monkeypatch.setattr("clms_monai.methods.alignment.select_translator", lambda *arguments: 1)


@pytest.mark.parametrize("spatial_dims", [2, 3])
@pytest.mark.parametrize("name", ["clms", "clms_plus"])
@pytest.mark.usefixtures("select_translator")
def test_translator_is_distilled_if_the_spec_forbids_it(name, spatial_dims):
    model = forbid_translator(create_model(2, spatial_dims))
    result = adapt(model, create_method(name, spatial_dims), use_judge=False)
    assert result.model.translator is None
    assert list_stages(result)[-2:] == ["distillation", "distillation"]
    assert [row["step"] for row in result.history] == list(range(1, len(result.history) + 1))


@pytest.mark.usefixtures("select_translator")
def test_translator_is_kept_by_default():
    result = adapt(create_model(), create_method("clms_plus"), use_judge=False)
    assert isinstance(result.model.translator, ToneTranslator)


def test_nothing_is_distilled_without_a_translator():
    result = adapt(forbid_translator(create_model()), create_method("clms_plus", translate=False), use_judge=False)
    assert "distillation" not in list_stages(result)


def test_distilled_network_gives_the_masks_of_the_translated_model(monkeypatch):
    monkeypatch.setattr("clms_monai.methods.distillation._LEARNING_RATE", 0.2)  # the network has two parameters
    model = create_threshold_model([0.7], allows_translator=False).replace(translator=Shift())
    method = CLMSPlus(steps=60, batch_size=2, translate=False, optimizer=lambda weights: torch.optim.SGD(weights, lr=0))
    distilled_model = adapt(model, method, use_judge=False).model
    image = create_scans(seed=1)[0].image.float()
    expected = model.predict(image)
    assert compute_class_dice(expected, model.replace(translator=None).predict(image), 1, empty_value=0) < 0.4
    assert compute_class_dice(expected, distilled_model.predict(image), 1, empty_value=0) > 0.95


@pytest.mark.usefixtures("select_translator")
def test_judge_scores_the_distilled_model():
    model = forbid_translator(create_model())
    result = adapt(model, create_method("clms_plus"), judge=ACCEPTING_JUDGE)
    validator = StabilityValidator([replace(scan, label=None) for scan in create_scans()], model, size_tolerance=4)
    assert result.selected_candidate == result.candidates[-1]["name"] == "distilled"
    assert result.candidates[-1]["stability"] == validator.score(result.model)["stability"]


@pytest.mark.usefixtures("select_translator")
def test_unadapted_model_is_kept_if_the_distilled_model_is_rejected(monkeypatch):
    reasons = iter([None, "it was worse"])
    monkeypatch.setattr(Judge, "get_rejection_reason", lambda *arguments: next(reasons))
    model = forbid_translator(create_model())
    result = adapt(model, create_method("clms_plus"))
    assert (result.accepted, result.selected_candidate) == (False, "unadapted")
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("select_translator")
def test_distillation_resumes_exactly(tmp_path):
    model = forbid_translator(create_model())
    expected = adapt(model, create_method("clms_plus", steps=4), use_judge=False).model
    settings = RunSettings(device=CPU, checkpoint_path=tmp_path / "checkpoint.pt", checkpoint_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        adapt(model, create_method("clms_plus", steps=4), replace(settings, handlers=[Interruption()]), use_judge=False)
    # The handler would interrupt again if step 2 were repeated.
    settings = replace(settings, handlers=[Interruption()])
    actual = adapt(model, create_method("clms_plus", steps=4), settings, use_judge=False).model
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


class TestEnsemble:
    @pytest.fixture
    def model(self):
        members = [create_threshold_model([threshold]).network for threshold in (2.0, -2.0)]
        return create_threshold_model([0.0]).replace(network=Ensemble(members))

    def test_one_member_is_trained(self, model):
        assert isinstance(adapt(model, create_method("clms_plus"), use_judge=False).model.network, nn.Conv2d)

    def test_ensemble_is_the_baseline_and_is_kept_if_no_candidate_is_better(self, model):
        expected = copy.deepcopy(model.state_dict())
        result = adapt(model, create_method("clms_plus", translate=False))
        assert result.candidates[0]["stability"] > 0.5  # its first member finds nothing
        torch.testing.assert_close(result.model.state_dict(), expected, rtol=0, atol=0)

    def test_ensemble_gives_the_first_labels(self, model):
        method = create_method("clms_plus", translate=False, whole_scans=False)
        adapt(model, method, use_judge=False)
        expected = model.infer(create_scans()[0].image).probabilities
        torch.testing.assert_close(method.state.aligned_probabilities[0].float(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("activation", ["sigmoid", "regions"])
def test_nested_regions_stay_nested(activation):
    model = create_threshold_model([-0.25, 0.25], activation=activation)
    result = adapt(model, CLMSPlus(steps=20, batch_size=2, translate=False), use_judge=False)
    outer, inner = result.model.infer(create_scans(2)[0].image).logits > 0
    assert 0 < inner.sum() < outer.sum()
    assert outer[inner].all()


def test_region_is_trained_where_an_inner_region_covers_it():
    method = CLMSPlus(steps=1, batch_size=1, translate=False)
    adapt(create_threshold_model([-0.25, 0.25], activation="regions"), method, use_judge=False)
    bias = method.student.network.bias
    bias.data[0] = -30  # the student has lost the outer region, which the label map does not show
    inner_everywhere = torch.tensor([0.0, 1.0]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    losses = method._compute_losses({"image": torch.ones(1, 1, 4, 4), "target": inner_everywhere})
    (gradient,) = torch.autograd.grad(sum(losses.values()), bias)
    assert gradient.tolist() == pytest.approx([-1, 0], abs=1e-3)
