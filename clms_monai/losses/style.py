"""The style alignment loss of CLMS."""

import torch
from torch import Tensor, nn

from clms_monai.errors import NotApplicableError
from clms_monai.networks.introspection import get_layer_inputs
from clms_monai.networks.norms import compute_channel_moments, find_batch_norms


class StyleAlignmentLoss(nn.Module):
    """The distance between the feature statistics of images and those stored in a network's first batch norms.

    The statistics of the images are moving averages that start at zero, so the loss has a state; `reset` clears it.

    Args:
        layers: the number of batch-norm layers to compare.
        alpha: the weight of the newest batch in the moving averages.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, *, layers: int = 10, alpha: float = 0.01) -> None:
        super().__init__()
        self.layers = layers
        self.alpha = alpha
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("variance", torch.zeros(()))

    def reset(self, network: nn.Module) -> None:
        """Set the moving averages to zero, with one entry for each compared channel of `network`."""
        norms = find_batch_norms(network)[: self.layers]
        if not norms:
            raise NotApplicableError("Style alignment needs batch-norm statistics, and this network has none.")
        self.mean = torch.cat([torch.zeros_like(norm.get_buffer("running_mean")) for norm in norms])
        self.variance = self.mean.clone()

    def forward(self, network: nn.Module, images: Tensor) -> Tensor:
        """Return the scalar loss of `images` (B, C, *spatial). `network` is the source model, in evaluation mode."""
        if self.mean.ndim == 0:
            self.reset(network)
        norms = find_batch_norms(network)[: self.layers]
        moments = [compute_channel_moments(features) for features in get_layer_inputs(network, norms, images)]
        batch_means, batch_variances = zip(*moments, strict=True)
        mean = self.mean.lerp(torch.cat(batch_means), self.alpha)
        variance = self.variance.lerp(torch.cat(batch_variances), self.alpha)
        self.mean = mean.detach()
        self.variance = variance.detach()

        source_mean = torch.cat([norm.get_buffer("running_mean") for norm in norms])
        source_variance = torch.cat([norm.get_buffer("running_var") for norm in norms])
        mean_error = mean - source_mean
        std_error = (variance + 1e-6).sqrt() - (source_variance + 1e-6).sqrt()
        channel_counts = [norm.num_features for norm in norms]
        layer_errors = [*mean_error.split(channel_counts), *std_error.split(channel_counts)]
        return torch.stack([error.norm() for error in layer_errors]).sum()
