"""Bundles with their own `scripts` packages share a process."""

import sys

import torch

import clms_monai
from clms_monai import ModelFolder
from tests.interop import zoo

NETWORK_SCRIPT = """
from monai.networks.nets import UNet
from scripts import constants


class Constant(UNet):
    def forward(self, image):
        return 0 * super().forward(image) + constants.LOGIT
"""


def import_constant_model(directory, logit):
    config = zoo.create_config({**zoo.UNET, "_target_": "scripts.network.Constant"})
    files = {"scripts/network.py": NETWORK_SCRIPT, "scripts/constants.py": f"LOGIT = {logit}"}
    bundle = zoo.write_bundle(directory / "bundle", config, files=files)
    return ModelFolder(clms_monai.import_model(model=bundle, output=directory / "model"))


def test_each_model_uses_its_own_scripts(tmp_path):
    models = [import_constant_model(tmp_path / str(logit), logit) for logit in (1, 2)]
    networks = [model.network() for model in (*models, *models)]
    assert [network(torch.zeros(1, 1, 4, 4, 4)).unique().item() for network in networks] == [1, 2, 1, 2]


def test_import_state_is_unchanged(tmp_path, monkeypatch):
    model_path = import_constant_model(tmp_path, 1).path
    callers_package = object()
    monkeypatch.setitem(sys.modules, "scripts", callers_package)
    expected_path = list(sys.path)
    ModelFolder(model_path).network()
    assert sys.path == expected_path
    assert [name for name in sys.modules if name.startswith("scripts.")] == []
    assert sys.modules["scripts"] is callers_package


def test_no_bytecode_is_written_into_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    model = import_constant_model(tmp_path, 1)
    model.network()
    assert list(model.path.rglob("*.pyc")) == []
