"""Computing the source site's statistics that a model stores."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from clms_monai.data.scan import Scan
from clms_monai.models.spec import ModelSpec, SourceStatistics
from clms_monai.runtime.allocator import iterate_with_heap_trim


def compute_class_fractions(labels: Tensor, class_count: int) -> Tensor:
    """Return, as (K,), the fraction that each class of `labels` (1, rows, columns, slices) covers of its slices.

    Only slices that contain the class are averaged, so the result depends little on the scan's extent.
    """
    pixel_counts = torch.stack([(labels == index).sum((0, 1, 2)) for index in range(1, class_count + 1)])
    fractions = pixel_counts / math.prod(labels.shape[1:3])
    return fractions.sum(1) / (fractions > 0).sum(1).clamp(min=1)


def measure_source_statistics(scans: Sequence[Scan], spec: ModelSpec) -> SourceStatistics:
    """Return the statistics of the labelled `scans`, with the published priors of `spec`."""
    brightness_rows = []
    fraction_rows = []
    for scan in iterate_with_heap_trim(scans):
        assert scan.label is not None
        brightness_rows.append((scan.image.float().mean((1, 2, 3)) + 1) / 2)
        fraction_rows.append(compute_class_fractions(scan.label, spec.class_count))
    fractions = torch.stack(fraction_rows)
    brightness = None
    if spec.intensity_range == "unit":
        brightness = tuple(torch.stack(brightness_rows).mean(0).tolist())
    areas = None
    if all(scan.pixel_area for scan in scans):
        slice_areas = torch.tensor([[math.prod(scan.slice_shape) * (scan.pixel_area or 0)] for scan in scans])
        areas = tuple(((fractions * slice_areas).sum(0) / (fractions > 0).sum(0)).tolist())
    return SourceStatistics(
        brightness=brightness,
        fractions=tuple(fractions.mean(0).tolist()),
        areas=areas,
        prior_fractions=spec.source_statistics.prior_fractions,
        prior_areas=spec.source_statistics.prior_areas,
    )
