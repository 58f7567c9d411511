"""Identifying the site that a scan is from, by a vector of its statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clms_monai.data.scan import Scan
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.introspection import get_layer_inputs
from clms_monai.networks.norms import NORM_CLASSES, compute_channel_moments, evaluation_mode
from clms_monai.runtime.allocator import iterate_with_heap_trim

_LAYER_COUNT = 5
_MAX_SLICES = 12
_MAX_VOXELS = 100_000
_QUANTILES = torch.linspace(0.1, 0.9, 9)
_PRIOR_CASE_COUNT = 5
_MAX_SQUARED_DISTANCE = 6.0  # per element of the descriptor, in units of the site's variance

Signature = dict[str, list[float]]  # the `mean` and `variance` of a site's descriptors


def compute_descriptor(source_model: SegmentationModel, image: Tensor) -> Tensor:
    """Return a vector that describes the appearance of a preprocessed `image` (C, rows, columns, slices).

    For a 2D model of the unit intensity range, whose network takes whole slices of any size, these are statistics of
    the first features. For any other model, they are statistics of the intensities.
    """
    if source_model.spec.spatial_dims == 2 and source_model.spec.intensity_range == "unit":
        return _describe_features(source_model, image)
    return _describe_intensities(image.float())


def _describe_intensities(image: Tensor) -> Tensor:
    """Return quantiles of each channel, and its mean absolute gradient along the columns."""
    stride = max(1, image[0].numel() // _MAX_VOXELS) | 1  # an odd stride does not follow the columns of the grid
    values = image.movedim(-1, 1).flatten(1)[:, ::stride]
    return torch.cat([values.quantile(_QUANTILES, dim=1).flatten(), image.diff(dim=2).abs().mean((1, 2, 3))])


@torch.no_grad()
def _describe_features(model: SegmentationModel, image: Tensor) -> Tensor:
    """Return the mean and log standard deviation of each channel that enters the first normalisation layers."""
    slice_count = image.shape[-1]
    slice_indices = torch.linspace(0, slice_count - 1, min(_MAX_SLICES, slice_count)).round().long()
    layers = [layer for layer in model.network.modules() if isinstance(layer, NORM_CLASSES)][:_LAYER_COUNT]
    rows = []
    with evaluation_mode(model):
        for slice_index in slice_indices.tolist():
            batch = image[None, ..., slice_index].to(model.device).float()
            features = get_layer_inputs(model.network, layers, batch) if layers else [batch]
            rows.append(torch.cat([_describe_channels(item) for item in features]))
    return torch.stack(rows).mean(0).cpu()


def _describe_channels(features: Tensor) -> Tensor:
    mean, variance = compute_channel_moments(features)
    voxel_count = features[0, 0].numel()
    deviation = (variance * voxel_count / (voxel_count - 1)).sqrt()
    return torch.cat([mean, (deviation + 1e-4).log()])


def compute_site_signature(source_model: SegmentationModel, scans: Sequence[Scan]) -> Signature:
    """Return the mean and variance of the descriptors of a site's `scans`."""
    descriptors = torch.stack([compute_descriptor(source_model, scan.image) for scan in iterate_with_heap_trim(scans)])
    moments = {"mean": descriptors.mean(0), "variance": descriptors.var(0, correction=0)}
    return {name: [float(f"{value:.5g}") for value in values] for name, values in moments.items()}


def find_nearest_site(descriptor: Tensor, signatures: Sequence[Signature], case_counts: Sequence[int]) -> int:
    """Return the index of the signature under which `descriptor` is most likely, as a diagonal Gaussian."""
    means = torch.tensor([signature["mean"] for signature in signatures])
    variances = torch.tensor([signature["variance"] for signature in signatures])
    counts = torch.tensor(case_counts, dtype=torch.float32)[:, None]
    pooled_variance = (variances * counts).sum(0) / counts.sum() + 1e-8
    # The variance of a few scans is unreliable, so it is shrunk towards that of all sites.
    variances = (variances * counts + pooled_variance * _PRIOR_CASE_COUNT) / (counts + _PRIOR_CASE_COUNT)
    return int(((descriptor - means).square() / variances + variances.log()).sum(1).argmin())


def matches_signature(descriptor: Tensor, signature: Signature) -> bool:
    """Return whether `descriptor` is within the distance limit of `signature`. This is the test for a single site."""
    mean = torch.tensor(signature["mean"])
    min_variance = (0.05 * mean.std()).square() + 1e-8  # a site with one scan has zero variance
    variance = torch.tensor(signature["variance"]) + min_variance
    return bool(((descriptor - mean).square() / variance).mean() < _MAX_SQUARED_DISTANCE)
