import json
from dataclasses import replace

import nibabel as nib
import numpy as np

import clms_monai
from clms_monai.workflows.class_settings import ClassSettings, derive_class_settings
from tests.tiny_models import TINY_MODEL_OPTIONS
from tests.transforms.test_label_analysis import create_label

FILTER = {"_target_": "clms_monai.KeepMainComponentd", "keys": "pred"}
DEFAULTS = ClassSettings(flips=[0, 1], degrees=180, window=32, postprocessing={"transforms": [FILTER]})
FEMURS = create_label((1, 20, 4), (2, 20, 36))
KIDNEYS = create_label((1, 20, 4), (1, 20, 36))


def test_sided_classes_get_no_flips_small_rotations_and_whole_slices():
    settings = derive_class_settings(DEFAULTS, DEFAULTS, [FEMURS], ["a", "b"], size=48)
    assert (settings.flips, settings.degrees, settings.window) == ([], 30, 48)


def test_class_with_two_components_is_not_filtered():
    settings = derive_class_settings(DEFAULTS, DEFAULTS, [KIDNEYS], ["kidneys"], size=48)
    assert settings == replace(DEFAULTS, postprocessing={"transforms": []})


def test_edited_settings_are_kept():
    configured = replace(DEFAULTS, flips=[1], postprocessing={"transforms": [FILTER, FILTER]})
    assert derive_class_settings(configured, DEFAULTS, [FEMURS], ["a", "b"], size=48) == configured


def test_explicit_flips_equal_to_the_default_are_kept():
    assert derive_class_settings(DEFAULTS, DEFAULTS, [FEMURS], ["a", "b"], size=48, explicit_flips=True).flips == [0, 1]


def test_training_stores_and_logs_the_derived_settings(tmp_path, caplog):
    label = create_label((1, 20, 4), (2, 20, 36), (3, 2, 20), (3, 38, 20))[0].numpy().transpose(1, 0, 2)
    image = (label + np.random.default_rng(0).random(label.shape)).astype(np.float32)
    for name, array in (("image.nii", image), ("label.nii", label)):
        nib.save(nib.Nifti1Image(array, np.diag([1, 1, 4, 1])), tmp_path / name)
    (tmp_path / "data.csv").write_text("image,label\nimage.nii,label.nii\n")
    caplog.set_level("INFO", "clms_monai")
    model = clms_monai.train(
        data=tmp_path / "data.csv", output=tmp_path / "model", classes="a,b,c", steps=1, **TINY_MODEL_OPTIONS
    )
    inference = json.loads((model / "configs/inference.json").read_bytes())
    record = json.loads((model / "configs/model.json").read_bytes())
    assert inference["postprocessing"]["transforms"][-1]["applied_labels"] == [1, 2]
    assert inference["inferer"]["flips"] == record["flips"] == []
    assert record["sites"][0]["settings"]["method_def"]["geometry"]["flips"] == []
    assert "Flips: none" in caplog.text
    assert "All connected components are kept for: c." in caplog.text
