"""ImageNet weights for a ResNet backbone, from the Hugging Face hub or a local file."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from clms_monai.errors import InputError
from clms_monai.networks.norms import find_batch_norms
from clms_monai.networks.resnet import Bottleneck, ResNet

_PRETRAINED_HINT = (
    "Set pretrained to a .safetensors or .pt file with torchvision's parameter names, or to false to start from "
    "random weights."
)


def load_imagenet_weights(network: nn.Module, pretrained: bool | str | Path = True) -> bool:
    """Load every weight of the ResNet backbone of `network`, or raise `InputError`.

    Args:
        pretrained: True downloads timm's weights, a path reads a local file, and False does nothing.

    Returns:
        Whether weights were loaded. With `pretrained=True`, a network without a ResNet backbone is left unchanged.
    """
    backbone = next((module for module in network.modules() if isinstance(module, ResNet)), None)
    if pretrained is False or (pretrained is True and backbone is None):
        return False
    if backbone is None:
        raise InputError(f"{pretrained}: {type(network).__name__} has no ResNet backbone to load these weights into.")
    if backbone.block_type is Bottleneck and backbone.variant != "timm":
        raise InputError(
            f"ImageNet weights of {backbone.name} were trained with other strides than backbone_variant="
            f"{backbone.variant!r} has. Build {type(network).__name__} with backbone_variant='timm'."
        )
    path = _download_weights(backbone.name) if pretrained is True else Path(pretrained)
    try:
        weights = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        state = {key: weights[key] for key in backbone.state_dict() if not key.endswith("num_batches_tracked")}
        state["conv1.weight"] = _adapt_input_channels(state["conv1.weight"], backbone.conv1.in_channels)
        backbone.load_state_dict({**backbone.state_dict(), **state})
    except Exception as error:  # the reader of each format has its own exception types
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise InputError(
            f"{path}: cannot be read as weights of {backbone.name}: {cause}. {_PRETRAINED_HINT}"
        ) from error
    _normalise_weight_scales(backbone)
    return True


def _download_weights(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository = f"timm/{name}.a1_in1k"
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's exception types depend on its HTTP client
        raise InputError(
            f"The ImageNet weights {repository} could not be downloaded ({type(error).__name__}). {_PRETRAINED_HINT}"
        ) from error


def _adapt_input_channels(weight: Tensor, channel_count: int) -> Tensor:
    """Return the stem's `weight` for `channel_count` inputs, with the same response to a greyscale image."""
    if weight.shape[1] == channel_count:
        return weight
    return weight.sum(1, keepdim=True).repeat(1, channel_count, 1, 1) / channel_count


@torch.no_grad()
def _normalise_weight_scales(backbone: ResNet) -> None:
    """Scale every convolution to a mean filter norm of 2, and its batch-norm statistics so that outputs are unchanged.

    Weight files differ tenfold in this scale, which would change the effective learning rate.
    """
    convs = [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)]
    for conv, norm in zip(convs, find_batch_norms(backbone), strict=True):
        factor = 2 / conv.weight.flatten(1).norm(dim=1).mean()
        conv.weight.mul_(factor)
        norm.get_buffer("running_mean").mul_(factor)
        norm.get_buffer("running_var").add_(norm.eps).mul_(factor**2).sub_(norm.eps).clamp_(min=0)
