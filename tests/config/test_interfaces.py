"""The command line, the Python functions and `monai.bundle run` accept the same keys and give the same results."""

import inspect

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import clms_monai
from clms_monai.cli import main
from tests.tiny_models import (
    ROOT,
    TINY_MODEL_OPTIONS,
    format_cli_arguments,
    read_file_contents,
    read_nifti_masks,
    run_monai_bundle,
)

PROSTATE_CONFIGS = ROOT / "bundles" / "clms_prostate" / "configs"


def test_stock_monai_and_the_command_line_train_identical_models(tmp_path, phantoms):
    options = {**TINY_MODEL_OPTIONS, "data": phantoms, "site": "site_a", "steps": 3}
    assert main(["train", *format_cli_arguments(options), "--output", str(tmp_path / "cli")]) == 0
    del options["task"]
    arguments = [f"--{key}={value}".replace("False", "false") for key, value in options.items()]
    result = run_monai_bundle(PROSTATE_CONFIGS / "train.json", *arguments, "--output", tmp_path / "stock")
    assert result.returncode == 0, result.stderr
    assert read_file_contents(tmp_path / "stock") == read_file_contents(tmp_path / "cli")


def test_stock_monai_adapts_predicts_and_evaluates(tmp_path, phantoms, source_model):
    data_arguments = ["--data", phantoms, "--site", "site_b"]
    for config, *arguments in (
        ("adapt", "--model", source_model, "--method", "clms", "--steps", 2, "--output", tmp_path / "model"),
        ("inference", "--model", tmp_path / "model", "--output", tmp_path / "masks"),
        ("evaluate", "--predictions", tmp_path / "masks", "--report", "false", "--output", tmp_path / "scores"),
    ):
        result = run_monai_bundle(PROSTATE_CONFIGS / f"{config}.json", *data_arguments, *arguments)
        assert result.returncode == 0, result.stderr
    expected_directory = clms_monai.predict(
        model=tmp_path / "model", data=phantoms, site="site_b", output=tmp_path / "expected"
    )
    assert read_nifti_masks(expected_directory) == read_nifti_masks(tmp_path / "masks")
    assert {"case", "dice", "asd_mm", "hd95_mm"} <= set(pd.read_csv(tmp_path / "scores" / "cases.csv"))


def test_stock_monai_refuses_an_unknown_key():
    result = run_monai_bundle(PROSTATE_CONFIGS / "adapt.json", "--setps", 5)
    assert result.returncode
    assert "Unknown key 'setps'. Did you mean 'steps'?" in result.stderr


@pytest.mark.parametrize(
    ("task", "preset", "methods"),
    [
        ("polyp", "compact", ["clms_plus", "clms"]),
        ("fundus", "compact", ["clms_plus", "clms"]),
        ("fundus", "full", ["clms_plus"]),
    ],
)
def test_2d_image_tasks_run_end_to_end(tmp_path, task, preset, methods):
    rng = np.random.default_rng(0)
    for index in range(5):
        mask = np.zeros((40, 60), np.uint8)
        mask[5 + index : 25, 10:40] = 255
        Image.fromarray(mask).save(tmp_path / f"mask{index}.png")
        pixels = mask[..., None] // 2 + rng.integers(0, 99, (40, 60, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    data = tmp_path / "manifest.csv"
    data.write_text("image,label\n" + "".join(f"{index}.png,mask{index}.png\n" for index in range(5)))
    size_overrides = {f"presets#{preset}#size": 48, f"presets#{preset}#window": 40}
    run_options = {"data": data, "steps": 2, "batch_size": 1}
    model = clms_monai.train(
        task=task, preset=preset, pretrained=False, output=tmp_path / "model", **size_overrides, **run_options
    )
    for method in methods:
        model = clms_monai.adapt(model=model, method=method, output=tmp_path / method, **run_options)
    output = clms_monai.predict(model=model, data=data, output=tmp_path / "masks")
    assert Image.open(output / "0.png").size == (60, 40)
    assert "asd_px" in clms_monai.evaluate(predictions=output, data=data, output=tmp_path / "scores", report=False)


def test_every_public_name_is_callable():
    assert all(callable(getattr(clms_monai, name)) for name in clms_monai.__all__)


def test_annotations_of_public_functions_can_be_evaluated():
    public_objects = [getattr(clms_monai, name) for name in clms_monai.__all__]
    for function in filter(inspect.isfunction, public_objects):
        assert inspect.signature(function)
