"""`clms export --format bundle`: stock MONAI gives the masks of `clms predict`."""

import json
import subprocess
import sys
from contextlib import chdir

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigParser
from PIL import Image

import clms_monai
from clms_monai import InputError, ModelFolder
from clms_monai.bundle.scripts import import_scripts
from tests.interop import zoo

SHORT_RUN = {"site": "new", "steps": 2, "judge": False, "report": False}
# A `None` entry in `sys.modules` makes the import of that package fail.
STOCK_SCRIPT = """
import runpy, sys
sys.modules["clms_monai"] = None
runpy.run_module("monai.bundle", run_name="__main__")
"""


def write_normalised_bundle(directory):
    """MONAI 1.6.2 would invert its `NormalizeIntensityd` on the label map."""
    preprocessing = [*zoo.LOAD, *zoo.RESAMPLE, zoo.image_step("NormalizeIntensityd", nonzero=True, channel_wise=True)]
    return zoo.write_bundle(directory, zoo.create_config(preprocessing=preprocessing, postprocessing=[zoo.ARGMAX]))


def write_logits_bundle(directory):
    """Its postprocessing leaves one channel of logits, and its items have ids that the exported config uses."""
    network = {**zoo.UNET, "out_channels": "@dataset"}
    config = zoo.create_config(network, postprocessing=[zoo.INVERT], dataset=1)
    return zoo.write_bundle(directory, config, {"channel_def": {"0": "gland"}})


def import_bundle(bundle):
    return clms_monai.import_model(model=bundle, output=bundle.with_name("model"))


def export_bundle(model):
    return clms_monai.export(model=model, output=model.with_name("exported"), format="bundle")


def run_bundle(bundle, scans):
    """Run the bundle's config in this process, and return the directory of its masks."""
    text = (bundle / "configs/inference.json").read_text()
    assert "clms_monai" not in text
    output_directory = bundle.with_name("stock")
    parser = ConfigParser({**json.loads(text), "dataset_dir": str(scans), "output_dir": str(output_directory)})
    with chdir(bundle), import_scripts(bundle):
        parser.get_parsed_content("run")
    return output_directory


def predict_masks(model, data, **options):
    return clms_monai.predict(model=model, data=data, output=model.with_name("masks"), review=False, **options)


def assert_same_volume(actual_path, expected_path):
    actual = nib.load(actual_path)
    expected = nib.load(expected_path)
    assert len(np.unique(expected.dataobj)) > 1
    np.testing.assert_array_equal(actual.dataobj, expected.dataobj)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-4)


@pytest.fixture
def scans(tmp_path):
    (tmp_path / "scans").mkdir()
    return zoo.write_scan(tmp_path / "scans/scan.nii.gz", (21, 15, 7)).parent


@pytest.fixture
def sequences_manifest(tmp_path):
    (tmp_path / "scans").mkdir()
    paths = [zoo.write_scan(tmp_path / f"scans/scan_{index:04d}.nii.gz", seed=index) for index in range(3)]
    table = pd.DataFrame([["scan", *paths]], columns=["case", "image", "image_2", "image_3"])
    table.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


@pytest.mark.parametrize(
    "write_bundle",
    [
        zoo.write_dints_bundle,
        zoo.write_template_bundle,
        zoo.write_spleen_bundle,
        zoo.write_whole_body_bundle,
        zoo.write_ventricular_bundle,
        zoo.write_prostate_bundle,
        write_normalised_bundle,
        write_logits_bundle,
    ],
)
def test_exported_bundle_gives_the_predicted_mask(tmp_path, scans, write_bundle):
    model = import_bundle(write_bundle(tmp_path / "bundle"))
    stock_masks = run_bundle(export_bundle(model), scans)
    assert_same_volume(stock_masks / "scan_seg.nii.gz", predict_masks(model, scans) / "scan.nii.gz")


def test_import_of_the_export_gives_the_same_mask(tmp_path, scans):
    model = import_bundle(write_normalised_bundle(tmp_path / "bundle"))
    second_model = clms_monai.import_model(model=export_bundle(model), output=tmp_path / "second/model")
    assert_same_volume(predict_masks(second_model, scans) / "scan.nii.gz", predict_masks(model, scans) / "scan.nii.gz")


def test_colour_image_gives_the_predicted_mask(tmp_path):
    model = import_bundle(zoo.write_endoscopic_bundle(tmp_path / "bundle"))
    (tmp_path / "scans").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8)).save(tmp_path / "scans/frame.png")
    actual = np.asarray(Image.open(run_bundle(export_bundle(model), tmp_path / "scans") / "frame_seg.png"))
    expected = np.asarray(Image.open(predict_masks(model, tmp_path / "scans") / "frame.png")) > 0
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)


def test_adapted_regions_keep_their_values(tmp_path, sequences_manifest):
    bundle = zoo.write_brats_bundle(tmp_path / "bundle")
    model = clms_monai.adapt(model=bundle, data=sequences_manifest, output=tmp_path / "adapted", **SHORT_RUN)
    mask_path = run_bundle(export_bundle(model), tmp_path / "scans") / "scan_0000_seg.nii.gz"
    assert_same_volume(mask_path, predict_masks(model, sequences_manifest, site="new") / "scan.nii.gz")
    assert set(np.unique(nib.load(mask_path).dataobj)) == {0, 1, 2, 4}


def test_sigmoid_channels_of_several_input_keys_are_saved_as_masks(tmp_path, sequences_manifest):
    model = import_bundle(zoo.write_renal_bundle(tmp_path / "bundle"))
    mask_path = run_bundle(export_bundle(model), tmp_path / "scans") / "scan_0000_seg.nii.gz"
    background, gland, wall = np.moveaxis(nib.load(mask_path).get_fdata().squeeze() > 0, -1, 0)
    labels = nib.load(predict_masks(model, sequences_manifest) / "scan.nii.gz").get_fdata()
    np.testing.assert_array_equal(gland | wall, labels > 0)
    assert not labels[background].any()
    np.testing.assert_array_equal((gland + 2 * wall)[gland ^ wall], labels[gland ^ wall])


def test_reader_options_are_restored(tmp_path):
    config = zoo.create_config()
    config["preprocessing"]["transforms"][0] |= {"reader": "ITKReader", "reverse_indexing": True}
    model = import_bundle(zoo.write_bundle(tmp_path / "bundle", config, stock_config=zoo.create_config()))
    exported_config = json.loads((export_bundle(model) / "configs/inference.json").read_text())
    assert exported_config["preprocessing"] == config["preprocessing"]


def test_step_that_an_expression_creates_is_refused_by_name(tmp_path):
    normalizer = "$monai.transforms.NormalizeIntensityd('image')"
    model = import_bundle(
        zoo.write_bundle(tmp_path / "bundle", zoo.create_config(preprocessing=[*zoo.LOAD, normalizer]))
    )
    with pytest.raises(InputError, match="NormalizeIntensityd must be changed"):
        export_bundle(model)


class TestStateWithTranslator:
    @pytest.fixture
    def model(self, tmp_path):
        model = import_bundle(zoo.write_spleen_bundle(tmp_path / "bundle"))
        torch.save({}, model / "models/translator_2.pt")
        record = json.loads((model / "configs/model.json").read_text())
        translator = {"_target_": "clms_monai.ToneTranslator", "brightness": [0.3]}
        state = {"name": "new", "translator": translator, "translator_weights": "models/translator_2.pt"}
        record["sites"].append(record["sites"][0] | state)
        (model / "configs/model.json").write_text(json.dumps(record))
        return model

    def test_export_advises_another_adaptation(self, model):
        with pytest.raises(InputError, match=r"has a translator.*Adapt this model to new again"):
            export_bundle(model)

    def test_rejected_adaptation_still_removes_the_translator(self, tmp_path, model, scans):
        options = {**SHORT_RUN, "judge": True, "judge_def#margin": 2}
        adapted_model = clms_monai.adapt(model=model, data=scans, output=tmp_path / "adapted", **options)
        assert ModelFolder(adapted_model).get_fixed_state("new").translator is None


@pytest.mark.parametrize(("format", "message"), [("bundle", "SliceWindowInferer"), ("nnunet", "no plans")])
def test_trained_model_is_refused_with_advice(tmp_path, source_model, format, message):
    with pytest.raises(InputError, match=f"{message}.*Leave out format"):
        clms_monai.export(model=source_model, output=tmp_path, format=format)


@pytest.mark.slow
def test_adapted_bundle_runs_without_this_package(tmp_path, scans, monkeypatch):
    monkeypatch.setattr("clms_monai.methods.alignment.select_translator", lambda *arguments: 1)
    bundle = zoo.write_spleen_bundle(tmp_path / "bundle")
    model = clms_monai.adapt(model=bundle, data=scans, output=tmp_path / "adapted", **SHORT_RUN)
    arguments = ["run", "--config_file", "configs/inference.json", "--dataset_dir", scans, "--output_dir", "../stock"]
    subprocess.run([sys.executable, "-c", STOCK_SCRIPT, *arguments], cwd=export_bundle(model), check=True)
    assert_same_volume(tmp_path / "stock/scan_seg.nii.gz", predict_masks(model, scans, site="new") / "scan.nii.gz")
