import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

import clms_monai
from benchmarks.stock_bundles import INTENSITY_TRANSFORMS, create_inference_config, write_bundle
from clms_monai.errors import InputError
from clms_monai.workflows.any_model import open_any_model
from tests.interop.nnunet.factories import read_array, write_case

UNET = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 2, "channels": [4, 8], "strides": [2]}


@pytest.fixture
def bundle(tmp_path):
    config = create_inference_config(UNET, INTENSITY_TRANSFORMS["unet"], [16, 16, 8], [2.0, 2.0, 2.0])
    torch.manual_seed(0)
    network = ConfigParser({"network": dict(UNET)}).get_parsed_content("network")
    return write_bundle(tmp_path / "bundle", config, network, ["background", "gland"])


def test_bundle_predicts_like_its_import(bundle, tmp_path):
    (path,), _ = write_case(tmp_path / "scans")
    output = clms_monai.predict(model=bundle, data=path, output=tmp_path / "masks", review=False, report=False)
    model = clms_monai.load_model(clms_monai.import_model(model=bundle, output=tmp_path / "model"))
    assert np.array_equal(read_array(output / path.name), model.predict(clms_monai.read_image(path))[0])


def test_temporary_import_is_reproducible_and_removed(bundle):
    with open_any_model(bundle) as first, open_any_model(bundle) as second:
        assert first.path != second.path
        assert first.digest == second.digest
    assert not first.path.exists()


def test_model_directory_without_its_record_is_not_imported(bundle, tmp_path):
    model = clms_monai.import_model(model=bundle, output=tmp_path / "model")
    (model / "configs" / "model.json").unlink()
    with pytest.raises(InputError, match="it has no configs/model.json"):
        clms_monai.load_model(model)


def test_onnx_file_is_named_as_such(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"graph")
    with pytest.raises(InputError, match="is an ONNX graph"):
        clms_monai.load_model(tmp_path / "model.onnx")
