"""Inputs and options that `import_model` rejects."""

from pathlib import Path

import pytest

import clms_monai
from clms_monai import InputError
from tests.interop import zoo


@pytest.mark.parametrize(
    ("options", "message"),
    [({"size": 64}, "size=64 applies only with task"), ({"task": "prostate"}, "would not be used")],
)
def test_unused_option_is_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        clms_monai.import_model(model=zoo.write_spleen_bundle(tmp_path / "bundle"), output=tmp_path / "out", **options)


def test_weights_option_is_rejected_for_a_weights_file(tmp_path):
    weights = zoo.write_spleen_bundle(tmp_path / "bundle") / "models/model.pt"
    with pytest.raises(InputError, match="is a weights file already"):
        clms_monai.import_model(model=weights, weights=weights, output=tmp_path / "out")


def test_zoo_name_gets_the_download_command(tmp_path):
    with pytest.raises(InputError, match="download --name spleen_ct_segmentation"):
        clms_monai.import_model(model=Path("spleen_ct_segmentation"), output=tmp_path / "out")


@pytest.mark.parametrize(
    ("loader_options", "message"),
    [
        ({"reader": "scripts.readers.Custom"}, "reader scripts.readers.Custom is not supported"),
        ({"reader": {"_target_": "NrrdReader", "index_order": "C"}}, "index_order='C'"),
        ({"reader": "$monai.data.NibabelReader(as_closest_canonical=True)"}, "as_closest_canonical=True"),
    ],
)
def test_reader_that_is_not_reproduced_is_rejected(tmp_path, loader_options, message):
    config = zoo.create_config()
    config["preprocessing"]["transforms"][0] |= loader_options
    with pytest.raises(InputError, match=message):
        clms_monai.import_model(model=zoo.write_bundle(tmp_path / "bundle", config), output=tmp_path / "out")


def test_merged_classes_are_rejected(tmp_path):
    merge = zoo.pred_step("Lambdad", func="$lambda x: x.clamp(max=1)")
    bundle = zoo.write_bundle(tmp_path / "bundle", zoo.create_config(postprocessing=[zoo.ARGMAX, merge]))
    with pytest.raises(InputError, match="both gland and wall the value 1"):
        clms_monai.import_model(model=bundle, output=tmp_path / "out")
