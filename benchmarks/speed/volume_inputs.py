"""The seeded 3D networks and volumes that both sides of the in-memory rows build."""

import torch
from monai.networks.nets import SegResNet, UNet
from torch import Tensor, nn

from benchmarks.speed.timing import DEVICE

VOLUME_SHAPE = (160, 160, 48)
PATCH_SIZE = (64, 64, 32)
BATCH_SIZE = 2
STEP_COUNT = 8


def create_network(name: str) -> nn.Module:
    """Return `SegResNet`, which has group norm, or `UNet` with batch norm. Each has two output channels."""
    torch.manual_seed(0)
    if name == "SegResNet":
        return SegResNet(in_channels=1, out_channels=2, init_filters=8).to(DEVICE)
    return UNet(3, 1, 2, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2, norm="batch").to(DEVICE)


def create_volume() -> Tensor:
    """Return uniform noise in [-1, 1], of shape (1, *VOLUME_SHAPE)."""
    return torch.rand(1, *VOLUME_SHAPE, generator=torch.Generator().manual_seed(0)) * 2 - 1
