import pytest
import timm
import torch
from safetensors.torch import save_file

from clms_monai import DeepLabV2, InputError, PyramidNet, load_imagenet_weights
from clms_monai.networks.norms import reestimate_batch_norm
from clms_monai.networks.resnet import ResNet


@pytest.mark.parametrize(
    ("network_class", "name", "output_stride"),
    [
        (PyramidNet, "resnet50", 32),
        (DeepLabV2, "resnet18", 8),
        (DeepLabV2, "resnet50", 8),
        pytest.param(DeepLabV2, "resnet101", 8, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_timm_variant_reproduces_timm_features(tmp_path, network_class, name, output_stride):
    reference = timm.create_model(
        name, features_only=True, out_indices=(1, 2, 3, 4), output_stride=output_stride, zero_init_last=False
    ).eval()
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    network = network_class(backbone=name, backbone_variant="timm").eval()
    load_imagenet_weights(network, tmp_path / "weights.safetensors")
    image = torch.randn(1, 3, 40, 48)
    for actual, expected in zip(network.backbone(image), reference(image), strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_bottleneck_with_other_strides_is_rejected():
    with pytest.raises(InputError, match="backbone_variant='timm'"):
        load_imagenet_weights(PyramidNet(backbone="resnet50", stages=2))


@pytest.mark.parametrize("channel_count", [2, 3])
@torch.no_grad()
def test_rescaled_weights_give_the_same_features(tmp_path, channel_count):
    original = ResNet("resnet18", stages=2)
    original.layer1[0].conv1.weight.mul_(10)
    images = torch.rand(4, 1, 32, 32)
    reestimate_batch_norm(original, [images])
    torch.save({**original.state_dict(), "fc.bias": torch.zeros(9)}, tmp_path / "weights.pt")
    network = PyramidNet(in_channels=channel_count, stages=2).eval()
    assert load_imagenet_weights(network, tmp_path / "weights.pt")
    actual = network.backbone(images.repeat(1, channel_count, 1, 1))
    torch.testing.assert_close(actual, original(images), atol=2e-3, rtol=1e-3)


def test_weights_of_another_backbone_are_rejected(tmp_path):
    torch.save(ResNet("resnet18", stages=1).state_dict(), tmp_path / "small.pt")
    with pytest.raises(InputError, match=r"small\.pt.*resnet34.*lacks"):
        load_imagenet_weights(PyramidNet(backbone="resnet34", stages=1), tmp_path / "small.pt")


def test_failed_download_names_the_alternatives(monkeypatch):
    def raise_connection_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match=r"Set pretrained to a \.safetensors.*or to false"):
        load_imagenet_weights(PyramidNet(stages=1))
