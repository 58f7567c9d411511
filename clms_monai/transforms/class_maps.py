"""Conversions between logits, probabilities, masks and label maps.

Logits have one sigmoid channel (K = 1 foreground class), or K + 1 softmax channels with the background first.
"""

import torch
from torch import Tensor


def foreground_probabilities(logits: Tensor) -> Tensor:
    """Convert `logits` (B, 1 or K + 1, *spatial) to foreground probabilities (B, K, *spatial)."""
    if logits.shape[1] == 1:
        return logits.float().sigmoid()
    return logits.float().softmax(1)[:, 1:]


def to_class_logits(logits: Tensor) -> Tensor:
    """Convert `logits` (B, 1 or K + 1, *spatial) to equivalent softmax logits (B, K + 1, *spatial)."""
    logits = logits.float()
    if logits.shape[1] == 1:
        return torch.cat([-logits / 2, logits / 2], dim=1)
    return logits


def prepend_background(foreground: Tensor, dim: int = 1) -> Tensor:
    """Prepend the background probability, 1 - the sum of the foreground classes, along the class axis `dim`."""
    return torch.cat([1 - foreground.sum(dim, keepdim=True), foreground], dim)


def to_label_map(foreground: Tensor) -> Tensor:
    """Convert foreground probabilities (K, *spatial) to a uint8 label map (*spatial)."""
    if len(foreground) == 1:
        return (foreground[0] > 0.5).to(torch.uint8)
    return prepend_background(foreground, 0).max(0).indices.to(torch.uint8)


def to_foreground_masks(labels: Tensor, classes: int, dim: int = 0) -> Tensor:
    """Convert a label map to boolean masks of the values 1 to `classes`, stacked along the new axis `dim`."""
    return torch.stack([labels == value for value in range(1, classes + 1)], dim)
