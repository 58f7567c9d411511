import json
import logging
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

import clms_monai
from clms_monai import InputError
from clms_monai.engine.trainer import Trainer
from clms_monai.selection.validators import DiceValidator
from tests.tiny_models import (
    ROOT,
    TINY_MODEL_OPTIONS,
    read_file_contents,
    read_model_record,
    read_nifti_masks,
    run_monai_bundle,
    write_edited_manifest,
)


def train(data, output, **options):
    return clms_monai.train(data=data, output=output, **{**TINY_MODEL_OPTIONS, "site": "site_a", "steps": 4, **options})


def interrupt_at_step(monkeypatch, step_index):
    run_step = Trainer._run_step

    def run_or_interrupt(trainer):
        if trainer.step == step_index:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "_run_step", run_or_interrupt)


def test_model_segments_unseen_cases_of_its_site(tmp_path, phantoms, source_model):
    selection = {"data": phantoms, "site": "site_a", "split": "test"}
    clms_monai.predict(model=source_model, output=tmp_path / "masks", **selection)
    cases = clms_monai.evaluate(predictions=tmp_path / "masks", output=tmp_path / "scores", report=False, **selection)
    assert cases["dice"].min() > 0.75


def test_seed_determines_the_model_directory(tmp_path, phantoms):
    first, second, other = (
        train(phantoms, tmp_path / name, seed=seed) for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert read_file_contents(first) == read_file_contents(second)
    assert read_file_contents(first)["models/model.pt"] != read_file_contents(other)["models/model.pt"]


def test_repeated_run_changes_no_file(tmp_path, phantoms):
    model = train(phantoms, tmp_path / "model")
    times = [path.stat().st_mtime_ns for path in model.rglob("*")]
    train(phantoms, model)
    assert [path.stat().st_mtime_ns for path in model.rglob("*")] == times


@pytest.mark.parametrize(
    ("subdirectory", "message"), [("", "other data or settings"), ("docs", "in the model directory")]
)
def test_other_run_does_not_overwrite_a_model(tmp_path, phantoms, subdirectory, message):
    model = train(phantoms, tmp_path / "model", steps=1)
    times = [path.stat().st_mtime_ns for path in model.rglob("*")]
    with pytest.raises(InputError, match=message):
        train(phantoms, model / subdirectory, steps=2)
    assert [path.stat().st_mtime_ns for path in model.rglob("*")] == times


def test_moved_directory_gives_the_same_masks_under_stock_monai(tmp_path, phantoms, adapted_model):
    expected = clms_monai.predict(model=adapted_model, data=phantoms, output=tmp_path / "expected")
    moved = shutil.copytree(adapted_model, tmp_path / "moved model")
    result = run_monai_bundle("configs/inference.json", "--data", phantoms, "--output", tmp_path / "stock", cwd=moved)
    assert result.returncode == 0, result.stderr
    assert len(read_nifti_masks(expected)) == 8
    assert read_nifti_masks(tmp_path / "stock") == read_nifti_masks(expected)


def test_model_directory_holds_no_case_name_or_path(phantoms, adapted_model):
    for name, content in read_file_contents(adapted_model).items():
        for identifier in ("phantom_a", "phantom_b", str(phantoms.parents[1]), str(ROOT)):
            assert identifier.encode() not in content, name


def test_robust_gives_the_same_mask_in_twice_the_field_of_view(tmp_path, phantoms):
    model = train(phantoms, tmp_path / "model", recipe="robust", steps=80)
    scan = nib.load(phantoms.parent / "images" / "phantom_a3.nii")
    (tmp_path / "scans").mkdir()
    nib.save(scan, tmp_path / "scans" / "plain.nii")
    padded = np.pad(np.asarray(scan.dataobj), [(24, 24), (24, 24), (0, 0)])
    nib.save(nib.Nifti1Image(padded, scan.affine), tmp_path / "scans" / "padded.nii")
    predictions = read_nifti_masks(clms_monai.predict(model=model, data=tmp_path / "scans", output=tmp_path / "masks"))
    assert np.sum(predictions["plain.nii.gz"]) > 100
    assert np.array_equal(
        predictions["padded.nii.gz"], np.pad(predictions["plain.nii.gz"], [(24, 24), (24, 24), (0, 0)])
    )


def test_best_weights_on_the_val_split_are_kept(tmp_path, phantoms, monkeypatch):
    scores = iter([0.2, 0.9, 0.5])
    weights = []

    def score_model(validator, model):
        assert [scan.case for scan in validator.scans] == ["phantom_a3"]
        weights.append(model.network.head.weight.detach().clone())
        return {"score": next(scores)}

    monkeypatch.setattr(DiceValidator, "score", score_model)
    data = write_edited_manifest(
        phantoms, tmp_path / "val.csv", lambda table: table.replace({"split": {"test": "val"}})
    )
    model = train(data, tmp_path / "model", steps=3)
    assert "Step 2" in read_model_record(model)["sites"][0]["outcome"]
    assert torch.equal(torch.load(model / "models/model.pt")["head.weight"], weights[1])


def test_several_classes_and_sequences(tmp_path, phantoms, caplog):
    def split_into_zones(table):
        for path in table["label"]:
            label = nib.load(path)
            zones = np.asarray(label.dataobj).copy()
            zones[:24] *= 2
            nib.save(nib.Nifti1Image(zones, label.affine), tmp_path / path.rsplit("/")[-1])
        labels = [str(tmp_path / path.rsplit("/")[-1]) for path in table["label"]]
        return table.assign(label=labels, image_2=table["image"]).replace({"split": {"test": "val"}})

    data = write_edited_manifest(phantoms, tmp_path / "zones.csv", split_into_zones)
    with caplog.at_level(logging.INFO, "clms_monai"):
        model = train(data, tmp_path / "model", classes="left,right", steps=60, **{"flips": [], "recipe": "paper"})
    assert "best validation Dice" in caplog.text
    metadata = json.loads((model / "configs/metadata.json").read_text())["network_data_format"]
    assert metadata["inputs"]["image"]["num_channels"] == 2
    assert metadata["outputs"]["pred"]["channel_def"] == {"0": "background", "1": "left", "2": "right"}
    for method in ("clms", "clms_plus"):
        adapted = clms_monai.adapt(
            model=model, data=data, site="site_a", output=tmp_path / method, method=method, steps=3
        )
        predictions = read_nifti_masks(
            clms_monai.predict(model=adapted, data=data, site="site_a", output=tmp_path / f"{method}-masks")
        )
        assert np.unique(list(predictions.values())).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="takes 2 channel"):
        clms_monai.predict(model=model, data=phantoms, output=tmp_path / "one-sequence")


def test_diverged_run_saves_no_model(tmp_path, phantoms):
    with pytest.raises(InputError, match="is nan at step"):
        train(phantoms, tmp_path / "model", **{"presets#compact#lr": 1e38})
    assert not (tmp_path / "model").exists()


def test_long_run_warning_names_the_compact_preset(tmp_path, phantoms, monkeypatch, caplog):
    clock = iter(range(0, 10**9, 20))
    monkeypatch.setattr("clms_monai.engine.progress.monotonic", lambda: next(clock))
    interrupt_at_step(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        train(phantoms, tmp_path / "model", steps=5000)
    assert "compact preset" in caplog.text


@pytest.mark.parametrize("method", ["train", "clms", "clms_plus"])
def test_interrupted_run_resumes_to_the_same_model(tmp_path, phantoms, source_model, monkeypatch, caplog, method):
    def run_method(name):
        if method == "train":
            return train(phantoms, tmp_path / name, steps=12, **{"training#runner#checkpoint_seconds": 0})
        options = {"method": method, "steps": 12, "report": False, "adaptation#runner#checkpoint_seconds": 0}
        return clms_monai.adapt(model=source_model, data=phantoms, site="site_b", output=tmp_path / name, **options)

    uninterrupted = run_method("uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_step(patch, 7)
        run_method("interrupted")
    (checkpoint,) = (tmp_path / "interrupted.run").glob("checkpoint-*")
    checkpoint_bytes = checkpoint.read_bytes()
    checkpoint.write_bytes(checkpoint_bytes[: len(checkpoint_bytes) // 2])
    with pytest.raises(InputError, match="incomplete"):
        run_method("interrupted")
    checkpoint.write_bytes(checkpoint_bytes)
    with caplog.at_level(logging.INFO, "clms_monai"):
        assert read_file_contents(run_method("interrupted")) == read_file_contents(uninterrupted)
    assert "Resuming from step 7" in caplog.text
    assert not checkpoint.exists()


def test_run_resumes_after_a_full_disk_left_an_incomplete_directory(tmp_path, phantoms, monkeypatch):
    def raise_disk_full(path, value):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("clms_monai.bundle.writer.write_json", raise_disk_full)
        train(phantoms, tmp_path / "model")
    with pytest.raises(InputError, match="incomplete"):
        clms_monai.ModelFolder(tmp_path / "model")
    assert read_file_contents(train(phantoms, tmp_path / "model")) == read_file_contents(
        train(phantoms, tmp_path / "uninterrupted")
    )


def test_tensorboard_events_are_written_to_the_run_directory(tmp_path, phantoms):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(phantoms, tmp_path / "model", tensorboard=True)
    events = EventAccumulator(str(tmp_path / "model.run" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("segmentation")] == [1, 2, 3, 4]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_model_trained_on_a_gpu_predicts_on_a_cpu(tmp_path, phantoms):
    model = train(phantoms, tmp_path / "model", device="cuda", steps=80)
    model = clms_monai.adapt(
        model=model, data=phantoms, site="site_b", output=tmp_path / "adapted", steps=20, device="cuda"
    )
    cpu, cuda = (
        np.array(
            list(
                read_nifti_masks(
                    clms_monai.predict(model=model, data=phantoms, output=tmp_path / name, device=name)
                ).values()
            )
        )
        for name in ("cpu", "cuda")
    )
    assert (cpu != cuda).sum() < 0.02 * cpu.sum()


def test_model_trained_in_bfloat16_is_stored_in_float32(tmp_path, phantoms, monkeypatch):
    monkeypatch.setattr("clms_monai.runtime.devices.has_native_bfloat16", lambda device: True)
    network = {"_target_": "clms_monai.ResUNet", "widths": [4, 4], "in_channels": 3}
    options = {**TINY_MODEL_OPTIONS, "presets#compact#network": network, "site": "site_a", "steps": 1, "batch_size": 2}
    del options["presets#compact#network#stages"]
    model = clms_monai.train(data=phantoms, output=tmp_path / "model", **options)
    options = {"data": phantoms, "site": "site_b", "steps": 1, "batch_size": 1}
    for method, overrides in {"clms": {"presets#compact#generator": [4, 4]}, "clms_plus": {}}.items():
        model = clms_monai.adapt(model=model, method=method, output=tmp_path / method, **options, **overrides)
    assert {tensor.dtype for tensor in torch.load(model / "models/model.pt").values()} == {torch.float32, torch.int64}
    assert (
        len(read_nifti_masks(clms_monai.predict(model=model, data=phantoms, site="site_b", output=tmp_path / "masks")))
        == 4
    )


def test_sequences_in_one_file_are_channels(tmp_path, phantoms):
    for directory in ("imagesTr", "labelsTr"):
        (tmp_path / directory).mkdir()
    scan = nib.load(phantoms.parent / "images/phantom_a0.nii")
    nib.save(nib.Nifti1Image(np.stack([scan.get_fdata()] * 2, -1), scan.affine), tmp_path / "imagesTr/a.nii")
    shutil.copy(phantoms.parent / "labels/phantom_a0.nii", tmp_path / "labelsTr/a.nii")
    cases = [{"image": "./imagesTr/a.nii", "label": "./labelsTr/a.nii"}]
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": {"0": "T2", "1": "ADC"}, "training": cases}))
    model = train(tmp_path / "dataset.json", tmp_path / "model", steps=1, flips=[])
    assert clms_monai.ModelFolder(model).input_channels == 2
    assert clms_monai.ModelFolder(model).definitions["inferer"]["flips"] == []


def test_model_from_a_custom_bundle_keeps_its_adapt_config(tmp_path, phantoms):
    bundle = shutil.copytree(ROOT / "bundles/clms_prostate", tmp_path / "custom")
    config = bundle / "configs/adapt.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "method": "clms"}))
    scan = phantoms.parent / "images/phantom_b0.nii"
    data = write_edited_manifest(phantoms, tmp_path / "data.csv", lambda table: table.drop(columns="site"))
    model = train(data, tmp_path / "model", task=bundle, site="site_2", steps=1)
    adapted = clms_monai.adapt(model=model, data=scan, output=tmp_path / "adapted", steps=1, report=False)
    assert [(site["name"], site["method"]) for site in read_model_record(adapted)["sites"]] == [
        ("site_2", "train"),
        ("site_3", "clms"),
    ]


def test_disk_cache_gives_the_same_model(tmp_path, phantoms):
    for name, megabytes in (("memory", 128), ("disk", 0)):
        options = {**TINY_MODEL_OPTIONS, "steps": 2, "training#runner#memory_mb": megabytes}
        clms_monai.train(data=phantoms, output=tmp_path / name, **options)
    assert read_file_contents(tmp_path / "disk") == read_file_contents(tmp_path / "memory")
    assert not (tmp_path / "disk.run").exists()


def test_bundle_metadata_lists_the_background_channel_of_a_single_softmax_class(tmp_path, phantoms):
    model = train(phantoms, tmp_path / "model", steps=1, out_channels=2)
    metadata = json.loads((model / "configs" / "metadata.json").read_bytes())
    pred_format = metadata["network_data_format"]["outputs"]["pred"]
    assert pred_format["num_channels"] == 2
    assert pred_format["channel_def"] == {"0": "background", "1": "prostate"}
