"""Conversion between a network's output channels and mutually exclusive classes.

Methods and losses see *class logits*: one sigmoid channel for a single class, or else softmax channels with the
background first. `foreground_probabilities` converts those to probabilities.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.models.spec import ModelSpec
from clms_monai.transforms.class_maps import foreground_probabilities, prepend_background

_MIN_PROBABILITY = 1e-7


def get_primary_output(output: Any, input_ndim: int) -> Tensor:
    """Return the full-resolution logits of a network's `output`, without deep supervision or auxiliary values."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        output = output[0]
    # In training mode, MONAI's DynUNet stacks its heads along axis 1.
    return output[:, 0] if output.ndim > input_ndim else output


def to_exclusive_logits(network_logits: Tensor, spec: ModelSpec) -> Tensor:
    """Convert the network's logits (B, out_channels, *spatial) to class logits."""
    if spec.activation == "softmax" or spec.class_count == 1:
        return network_logits
    if spec.activation == "sigmoid":
        return torch.cat([torch.zeros_like(network_logits[:, :1]), network_logits], dim=1)
    # A voxel has a region's class if it lies in that region and in none that is later in `region_order`.
    log_probabilities = {}
    log_outside = torch.zeros_like(network_logits[:, 0], dtype=torch.float32)
    for channel in reversed(_get_region_order(spec)):
        logits = network_logits[:, channel].float()
        log_probabilities[channel] = log_outside + F.logsigmoid(logits)
        log_outside = log_outside + F.logsigmoid(-logits)
    return torch.stack([log_outside, *(log_probabilities[channel] for channel in range(spec.class_count))], dim=1)


def to_network_logits(probabilities: Tensor, spec: ModelSpec) -> Tensor:
    """Return network logits (B, out_channels, *spatial) that give the foreground `probabilities` (B, K, *spatial)."""
    probabilities = prepend_background(probabilities.float()).clamp(min=_MIN_PROBABILITY)
    if spec.activation == "softmax":
        return probabilities.log()
    if spec.activation == "sigmoid":
        return (probabilities[:, 1:] / probabilities[:, :1]).log()
    logits = torch.empty_like(probabilities[:, 1:])
    cumulative_probability = probabilities[:, 0]
    for channel in _get_region_order(spec):
        logits[:, channel] = (probabilities[:, channel + 1] / cumulative_probability).log()
        cumulative_probability = cumulative_probability + probabilities[:, channel + 1]
    return logits


def find_covered_regions(masks: Tensor, spec: ModelSpec) -> Tensor:
    """Return, for exclusive class `masks` (B, K, *spatial), where each region lies under one that is painted later."""
    covered = torch.zeros_like(masks)
    for later, earlier in pairwise(reversed(_get_region_order(spec))):
        covered[:, earlier] = covered[:, later] + masks[:, later]
    return covered


def _get_region_order(spec: ModelSpec) -> tuple[int, ...]:
    return spec.region_order or tuple(range(spec.class_count))


class ScanOutput:
    """A model's output for one scan on the network's grid. It is given in one form, and converted on request."""

    def __init__(self, spec: ModelSpec, *, logits: Tensor | None = None, probabilities: Tensor | None = None) -> None:
        self.spec = spec
        self._logits = logits
        self._probabilities = probabilities

    @property
    def logits(self) -> Tensor:
        """The network's logits, (out_channels, rows, columns, slices)."""
        if self._logits is None:
            self._logits = to_network_logits(self.probabilities[None], self.spec)[0]
        return self._logits

    @property
    def probabilities(self) -> Tensor:
        """The probabilities of the mutually exclusive foreground classes, (K, rows, columns, slices)."""
        if self._probabilities is None:
            self._probabilities = foreground_probabilities(to_exclusive_logits(self.logits[None], self.spec))[0]
        return self._probabilities
