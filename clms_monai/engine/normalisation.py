"""Rescaling of intensities to [-1, 1] for methods, from the range of a model's preprocessing."""

from collections.abc import Sequence
from dataclasses import replace

from clms_monai.data.cache import TensorCache
from clms_monai.data.scan import Scan
from clms_monai.models.intensity import measure_intensity_scale
from clms_monai.models.model import SegmentationModel


def normalise_intensities(
    model: SegmentationModel, scan_groups: Sequence[Sequence[Scan]], cache: TensorCache
) -> tuple[SegmentationModel, list[Sequence[Scan]]]:
    """Return the same model and scans in units in which the first of `scan_groups` spans about [-1, 1].

    `model.rescale_input(IDENTITY)` converts a model back. The given scans are not changed.
    """
    if model.spec.intensity_range == "unit" or not scan_groups[0]:
        return model, list(scan_groups)
    scale = measure_intensity_scale([scan.image for scan in scan_groups[0]])
    inverse = scale.invert()
    converted_groups: list[Sequence[Scan]] = [
        [replace(scan, image=cache.store_tensor(inverse.apply(scan.image))) for scan in scans] for scans in scan_groups
    ]
    return model.rescale_input(scale), converted_groups
