"""DeepLab's atrous head as one 1×1 convolution and a sum of shifted maps, which is faster with few output channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.acceleration.eligibility import must_be_called
from clms_monai.networks.deeplab import AtrousHead


def forward_atrous_head(head: AtrousHead, features: Tensor) -> Tensor:
    """Return `head(features)` for `features` (B, C, H, W)."""
    if any(must_be_called(branch) for branch in head):
        return AtrousHead.forward(head, features)
    _, channel_count, height, width = features.shape
    weights = torch.stack([branch.get_parameter("weight") for branch in head])
    tap_weights = weights.permute(0, 3, 4, 1, 2).reshape(-1, channel_count, 1, 1)
    tap_outputs = F.conv2d(features, tap_weights).float()
    logits = torch.stack([branch.get_parameter("bias") for branch in head]).sum(0).view(1, -1, 1, 1)
    for rate, branch_outputs in zip(head.rates, tap_outputs.chunk(len(head), dim=1), strict=True):
        for tap_index, tap_output in enumerate(F.pad(branch_outputs, [rate] * 4).chunk(9, dim=1)):
            top = tap_index // 3 * rate
            left = tap_index % 3 * rate
            logits = logits + tap_output[:, :, top : top + height, left : left + width]
    return logits
