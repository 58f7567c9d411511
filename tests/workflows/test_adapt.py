"""`adapt`, from a model directory and scans to a new model directory."""

import shutil
from itertools import count

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch

import clms_monai
from clms_monai import InputError, Requirements, Stage
from clms_monai.io import find_cases, images
from clms_monai.selection.validators import StabilityValidator
from tests.tiny_models import read_file_contents, read_model_record, read_nifti_masks, write_edited_manifest


def adapt(model, data, output, **options):
    defaults = {"site": "site_b", "report": False, "batch_size": 2}
    return clms_monai.adapt(model=model, data=data, output=output, **defaults | options)


def predict_masks(model, data, output, **options):
    return read_nifti_masks(clms_monai.predict(model=model, data=data, output=output, review=False, **options))


def compute_target_dice(model, data, output):
    options = {"data": data, "site": "site_b"}
    mask_directory = clms_monai.predict(model=model, output=output / "masks", review=False, **options)
    scores = clms_monai.evaluate(predictions=mask_directory, output=output / "scores", report=False, **options)
    return scores["dice"].mean()


def load_weights(model):
    return torch.load(model / "models/model.pt")


def get_outcome(model):
    return read_model_record(model)["sites"][-1]["outcome"]


class BiasShift(clms_monai.Method):
    """Adds `bias` to the output's bias in each step, so that masks become empty or oversized."""

    requirements = Requirements(judge=True)
    bias = 0.0

    def stages(self, context):
        self.model = context.initial_model

        def shift_bias(rng, step):
            self.model.network.head.bias.data += self.bias
            return {}

        return [Stage("shift", self.steps, shift_bias)]

    def result(self):
        return self.model


@pytest.fixture(scope="module")
def short_runs(tmp_path_factory, phantoms, source_model):
    """The models of two steps without the judge, by method."""
    directory = tmp_path_factory.mktemp("short_runs")
    return {
        method: adapt(source_model, phantoms, directory / method, method=method, steps=2, judge=False)
        for method in ("clms", "clms_plus")
    }


@pytest.fixture(scope="module")
def three_site_model(tmp_path_factory, phantoms, adapted_model):
    def select_label_as_image(table):
        return table[:1].assign(site="site_c", image=table["label"][0])

    directory = tmp_path_factory.mktemp("three_sites")
    data = write_edited_manifest(phantoms, directory / "data.csv", select_label_as_image)
    return adapt(adapted_model, data, directory / "model", site="site_c", method="clms", steps=2)


@pytest.fixture(scope="module")
def earlier_masks(tmp_path_factory, phantoms, source_model, adapted_model):
    """Each site's masks, from the model that first had its state."""
    directory = tmp_path_factory.mktemp("earlier_masks")
    source_masks = predict_masks(source_model, phantoms, directory / "site_a", site="site_a")
    return source_masks | predict_masks(adapted_model, phantoms, directory / "site_b", site="site_b")


def test_default_method_improves_dice(tmp_path, phantoms, source_model, adapted_model):
    source_dice = compute_target_dice(source_model, phantoms, tmp_path / "source")
    assert compute_target_dice(adapted_model, phantoms, tmp_path / "adapted") > source_dice + 0.05


def test_report_is_written_to_the_run_directory(adapted_model):
    assert "phantom_b0" in (adapted_model.with_name("model.run") / "report.html").read_text()
    assert not list(adapted_model.rglob("*.html"))


@pytest.mark.parametrize("method", ["clms", "clms_plus"])
def test_label_free_method_opens_no_label(tmp_path, phantoms, source_model, short_runs, method):
    data = write_edited_manifest(phantoms, tmp_path / "data.csv", lambda table: table.assign(label="missing.nii"))
    model = adapt(source_model, data, tmp_path / "model", method=method, steps=2, judge=False)
    assert read_file_contents(model) == read_file_contents(short_runs[method])


def test_judge_opens_no_label(tmp_path, phantoms, source_model):
    data = write_edited_manifest(phantoms, tmp_path / "data.csv", lambda table: table.assign(label="missing.nii"))
    expected = adapt(source_model, phantoms, tmp_path / "expected", steps=2)
    assert read_file_contents(adapt(source_model, data, tmp_path / "actual", steps=2)) == read_file_contents(expected)


def test_supervised_method_requires_labels(tmp_path, phantoms, source_model):
    data = write_edited_manifest(phantoms, tmp_path / "data.csv", lambda table: table.drop(columns="label"))
    with pytest.raises(InputError, match="has no label"):
        adapt(source_model, data, tmp_path / "model", method="supervised", steps=1)


def test_clms_stores_a_generator(short_runs):
    assert read_model_record(short_runs["clms"])["sites"][-1]["translator"]["_target_"] == "clms_monai.Generator"


def test_clms_trains_weights_and_keeps_batch_norm_statistics(source_model, short_runs):
    source_weights = load_weights(source_model)
    adapted_weights = load_weights(short_runs["clms"])
    assert torch.equal(adapted_weights["fuse_norm.running_var"], source_weights["fuse_norm.running_var"])
    assert not torch.equal(adapted_weights["fuse_norm.weight"], source_weights["fuse_norm.weight"])


def test_clms_logs_that_it_replays_target_images(tmp_path, phantoms, source_model, caplog):
    caplog.set_level("INFO", "clms_monai")
    adapt(source_model, phantoms, tmp_path / "model", method="clms", steps=1)
    assert "replay uses augmented target images" in caplog.text


@pytest.mark.parametrize("method", ["clms", "clms_plus"])
def test_auxiliary_images_are_replayed(tmp_path, phantoms, source_model, short_runs, caplog, method):
    caplog.set_level("INFO", "clms_monai")
    model = adapt(source_model, phantoms, tmp_path / "model", method=method, steps=2, judge=False, auxiliary=phantoms)
    assert not torch.equal(load_weights(model)["fuse.weight"], load_weights(short_runs[method])["fuse.weight"])
    assert "augmented target" not in caplog.text


@pytest.mark.parametrize("bias", [-30.0, 30.0])
def test_judge_rejects_empty_and_oversized_masks(tmp_path, phantoms, source_model, monkeypatch, bias):
    monkeypatch.setattr(BiasShift, "bias", bias)
    model = adapt(source_model, phantoms, tmp_path / "model", method=f"{__name__}.BiasShift", steps=5)
    assert "The unadapted model was kept" in get_outcome(model)
    expected = predict_masks(source_model, phantoms, tmp_path / "expected")
    assert predict_masks(model, phantoms, tmp_path / "actual") == expected


def test_judge_keeps_the_unadapted_model_after_divergence(tmp_path, phantoms, source_model):
    options = {"method": "clms", "judge": True, "steps": 40, "methods#clms#optimizer#lr": 1e38}
    assert "The unadapted model was kept" in get_outcome(adapt(source_model, phantoms, tmp_path / "model", **options))


@pytest.mark.parametrize(("dropped_columns", "reason"), [([], "site"), (["site"], "features")])
def test_earlier_sites_keep_their_masks(tmp_path, phantoms, three_site_model, earlier_masks, dropped_columns, reason):
    data = write_edited_manifest(phantoms, tmp_path / "data.csv", lambda table: table.drop(columns=dropped_columns))
    assert predict_masks(three_site_model, data, tmp_path / "masks") == earlier_masks
    review = pd.read_csv(tmp_path / "masks/review.csv").sort_values("case")
    assert review["state"].tolist() == ["site_a"] * 4 + ["site_b"] * 4
    assert set(review["state_from"]) == {reason}


def test_latest_state_uses_the_newest_weights(tmp_path, phantoms, three_site_model, earlier_masks):
    assert predict_masks(three_site_model, phantoms, tmp_path / "masks", state="latest") != earlier_masks


@pytest.mark.parametrize("method", ["clms", "clms_plus"])
def test_model_without_foreground_stays_finite_and_warns(tmp_path, phantoms, source_model, caplog, method):
    empty_model = shutil.copytree(source_model, tmp_path / "empty")
    weights = load_weights(empty_model)
    torch.save({**weights, "head.bias": weights["head.bias"] - 1000}, empty_model / "models/model.pt")
    model = adapt(empty_model, phantoms, tmp_path / "model", method=method, steps=3, report=True)
    assert all(tensor.isfinite().all() for tensor in load_weights(model).values())
    assert "No foreground was predicted" in caplog.text


def test_empty_corrections_directory_is_rejected(tmp_path, phantoms, source_model):
    (tmp_path / "corrections").mkdir()
    with pytest.raises(InputError, match="holds no mask named after a case"):
        adapt(source_model, phantoms, tmp_path / "model", corrections=tmp_path / "corrections")


# The judge penalises a structure that is much larger than the source's, so it accepts less of this correction.
@pytest.mark.parametrize(("judge", "max_error_ratio"), [(False, 0.8), pytest.param(True, 0.95, marks=pytest.mark.slow)])
def test_correction_is_learnt_without_the_manifests_label(tmp_path, phantoms, source_model, judge, max_error_ratio):
    case = find_cases(phantoms, site="site_b", split="train")[0]
    label = nib.load(case.label)
    square = np.zeros(label.shape, np.uint8)
    square[12:36, 12:36] = 1
    mask_name = f"{case.id}.nii.gz"
    (tmp_path / "corrections").mkdir()
    nib.save(nib.Nifti1Image(square, label.affine), tmp_path / "corrections" / mask_name)

    def select_case(table):
        return table[table["case"] == case.id].assign(label="missing.nii")

    data = write_edited_manifest(phantoms, tmp_path / "data.csv", select_case)
    options = {"corrections": tmp_path / "corrections", "steps": 80, "judge": judge, "batch_size": None}
    model = adapt(source_model, data, tmp_path / "model", **options)
    source_error = np.mean(predict_masks(source_model, data, tmp_path / "before")[mask_name] != square)
    adapted_error = np.mean(predict_masks(model, data, tmp_path / "after")[mask_name] != square)
    assert adapted_error < max_error_ratio * source_error
    assert read_model_record(model)["sites"][-1]["settings"]["labelled_cases"] == 1


def test_output_inside_the_input_model_is_rejected(phantoms, source_model):
    with pytest.raises(InputError, match="is the model that is being read"):
        adapt(source_model, phantoms, source_model / "inside")


def test_each_scan_is_decoded_once(tmp_path, phantoms, source_model, monkeypatch):
    decoded_names = []
    monkeypatch.setattr(images, "_log_notices", lambda image: decoded_names.append(image.name))  # runs once a decode
    adapt(source_model, phantoms, tmp_path / "model", steps=2, report=True)
    assert len(decoded_names) == len(set(decoded_names)) == 3


def test_long_run_is_announced_before_the_judge_starts(tmp_path, phantoms, source_model, monkeypatch, caplog):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("clms_monai.engine.adaptation.monotonic", count(step=2).__next__)
    monkeypatch.setattr(StabilityValidator, "score", interrupt)
    with pytest.raises(KeyboardInterrupt):
        adapt(source_model, phantoms, tmp_path / "model", batch_size=None)
    assert "A model of the compact preset takes minutes" in caplog.text
