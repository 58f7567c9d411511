"""A weights file that is imported with a task gives its source's masks, and adapts."""

import json

import pytest
import torch

import clms_monai
from benchmarks import plain_clms
from clms_monai import InputError, ModelFolder
from tests.tiny_models import read_model_record, read_nifti_masks


@pytest.fixture
def checkpoint_options(tmp_path, source_model):
    """The options that import the source model's weights from a `DataParallel` checkpoint."""
    stored_model = ModelFolder(source_model)
    (tmp_path / "network.json").write_text(json.dumps(stored_model.inference["network_def"]))
    weights = {f"module.{key}": value for key, value in stored_model.network().state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, tmp_path / "last.pth")
    paths = {"model": tmp_path / "last.pth", "config": tmp_path / "network.json", "output": tmp_path / "model"}
    return {**paths, "task": "prostate", "size": 48}


def test_checkpoint_requires_a_network_config(checkpoint_options):
    del checkpoint_options["config"]
    with pytest.raises(InputError, match="holds only weights"):
        clms_monai.import_model(**checkpoint_options)


def test_imported_checkpoint_gives_the_source_masks(tmp_path, phantoms, source_model, checkpoint_options):
    options = {"data": phantoms, "site": "site_a", "review": False}
    expected = clms_monai.predict(model=source_model, output=tmp_path / "expected", **options)
    model = clms_monai.import_model(**checkpoint_options)
    assert read_nifti_masks(clms_monai.predict(model=model, output=tmp_path / "actual", **options)) == read_nifti_masks(
        expected
    )


def test_imported_checkpoint_adapts(tmp_path, phantoms, checkpoint_options):
    model = clms_monai.import_model(**checkpoint_options)
    options = {"data": phantoms, "site": "site_b", "steps": 2, "batch_size": 2}
    adapted_model = clms_monai.adapt(model=model, output=tmp_path / "adapted", **options)
    assert [site["method"] for site in read_model_record(adapted_model)["sites"]] == ["import", "clms_plus"]


def test_checkpoint_of_the_clms_release_sums_two_of_its_four_branches(tmp_path):
    torch.manual_seed(0)
    reference = plain_clms.DeepLabV2().eval()
    release_keys = [
        key.removeprefix("backbone.").replace("head.", "layer5.conv2d_list.")
        for key in clms_monai.DeepLabV2().state_dict()
    ]
    assert {"conv1.weight", "layer4.0.downsample.1.running_mean", "layer5.conv2d_list.3.bias"} < set(release_keys)
    torch.save(dict(zip(release_keys, reference.state_dict().values(), strict=True)), tmp_path / "source.pth")
    model = clms_monai.import_model(model=tmp_path / "source.pth", task="polyp", size=64, output=tmp_path / "model")
    for weight in list(reference.parameters())[-4:]:
        weight.data.zero_()
    image = torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        assert torch.allclose(ModelFolder(model).network()(image), reference(image), atol=1e-4)
