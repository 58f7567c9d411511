"""Reading checkpoints as training frameworks save them."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from clms_monai import InputError
from clms_monai.interop.state_dict import load_weights, read_state_dict


def create_network():
    return nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))


def load_saved(tmp_path, content):
    path = tmp_path / "weights.pt"
    torch.save(content, path)
    network = create_network()
    load_weights(network, read_state_dict(path), path)
    return network.state_dict()


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "net.model."]
)
def test_wrapper_prefix_is_removed(tmp_path, prefix):
    expected = create_network().state_dict()
    torch.testing.assert_close(load_saved(tmp_path, {prefix + key: value for key, value in expected.items()}), expected)


def test_compiled_submodule_is_unwrapped(tmp_path):
    expected = create_network().state_dict()
    stored = {key.replace("0.", "0._orig_mod."): value for key, value in expected.items()}
    torch.testing.assert_close(load_saved(tmp_path, stored), expected)


def test_lightning_checkpoint_with_loss_buffers_and_numpy_values(tmp_path):
    expected = create_network().state_dict()
    stored = {f"model.{key}": value for key, value in expected.items()} | {"loss.weight": torch.ones(2)}
    torch.testing.assert_close(load_saved(tmp_path, {"state_dict": stored, "best": np.float64(0.9)}), expected)


def test_two_sets_of_weights_are_rejected(tmp_path):
    weights = create_network().state_dict()
    stored = {prefix + key: value for prefix in ("model.", "ema.") for key, value in weights.items()}
    with pytest.raises(InputError, match=r"prefixes \['model.', 'ema.'\]"):
        load_saved(tmp_path, stored)


def test_unexpected_weights_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"does not fit.*2\.weight"):
        load_saved(tmp_path, {**create_network().state_dict(), "2.weight": torch.ones(1)})


def test_pickled_module_is_rejected(tmp_path):
    with pytest.raises(InputError, match="state_dict"):
        load_saved(tmp_path, create_network())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_is_named_whatever_its_suffix(tmp_path):
    torch.jit.save(torch.jit.script(create_network()), tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"is a TorchScript program.*Give the MONAI bundle directory"):
        read_state_dict(tmp_path / "model.pt")


def test_onnx_is_named(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x08")
    with pytest.raises(InputError, match="is an ONNX graph"):
        read_state_dict(tmp_path / "model.onnx")


def test_zipped_bundle_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("configs/inference.json", "{}")
    with pytest.raises(InputError, match="Unpack it"):
        read_state_dict(tmp_path / "bundle.zip")
