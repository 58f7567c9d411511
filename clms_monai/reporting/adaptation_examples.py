"""Selecting and rendering the slices that an adaptation's report shows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from clms_monai.data.scan import Scan
from clms_monai.engine.adaptation import AdaptationResult
from clms_monai.models.intensity import IDENTITY, IntensityScale, measure_intensity_scale
from clms_monai.models.model import SegmentationModel
from clms_monai.reporting.adaptation import AdaptationExample, AdaptationRecord
from clms_monai.selection.quality import compute_quality

_LOWEST_QUALITY_EXAMPLE_COUNT = 3


def create_adaptation_record(
    scans: Sequence[Scan], initial_model: SegmentationModel, result: AdaptationResult, *, site: str, method: str
) -> AdaptationRecord:
    """Rate `scans` under the resulting model. The examples are those of lowest quality, the median and the best."""
    labels = {}
    qualities = {}
    for scan in scans:
        labels[scan] = predict_labels(result.model, scan)
        qualities[scan] = compute_quality(result.model, scan.image, labels[scan])
    ranked_scans = sorted(scans, key=qualities.__getitem__)
    example_scans = [*ranked_scans[:_LOWEST_QUALITY_EXAMPLE_COUNT], ranked_scans[len(scans) // 2], ranked_scans[-1]]
    examples = []
    for scan in dict.fromkeys(example_scans):
        initial_labels = predict_labels(initial_model, scan) if result.accepted else labels[scan]
        examples.append(create_example(scan, result.model, initial_labels, labels[scan], quality=qualities[scan]))
    return AdaptationRecord(
        site=site,
        method=method,
        selection_reason=result.reason,
        candidates=result.candidates,
        selected_name=result.selected_candidate,
        losses=result.history,
        classes=result.model.spec.class_names,
        review=[{"case": scan.case, "quality": qualities[scan]} for scan in ranked_scans],
        examples=examples,
    )


def predict_labels(model: SegmentationModel, scan: Scan) -> Tensor:
    """Return the post-processed class indices (1, rows, columns, slices) on the network's grid."""
    return model.postprocess(model.infer(scan.image))


def find_example_slice(initial_labels: Tensor, adapted_labels: Tensor) -> int:
    """Return the index of the slice with the largest adapted mask; if that mask is empty, the largest initial one."""
    labels = adapted_labels if adapted_labels.any() else initial_labels
    return int(labels.count_nonzero(dim=(0, 1, 2)).argmax())


@torch.no_grad()
def create_example(
    scan: Scan,
    adapted_model: SegmentationModel,
    initial_labels: Tensor,
    adapted_labels: Tensor,
    *,
    quality: float | None = None,
) -> AdaptationExample:
    """Return the panels of the slice that `find_example_slice` selects. Labels are (1, rows, columns, slices)."""
    slice_index = find_example_slice(initial_labels, adapted_labels)
    scale = IDENTITY if adapted_model.spec.intensity_range == "unit" else measure_intensity_scale([scan.image])
    is_colour = len(scan.image) == 3 and scan.slice_count == 1
    canonical = None
    if adapted_model.translator is not None:
        canonical_slice = _translate_slice(adapted_model, scan, slice_index)
        if len(scan.image) == 1:
            canonical_slice = canonical_slice.mean(0, keepdim=True)  # a generator may return three channels
        canonical = _to_display_image(canonical_slice, scale, is_colour)
    return AdaptationExample(
        case=scan.case,
        quality=quality,
        scan=_to_display_image(scan.image[..., slice_index].float(), scale, is_colour),
        canonical=canonical,
        before=initial_labels[0, ..., slice_index].numpy(),
        after=adapted_labels[0, ..., slice_index].numpy(),
    )


def _translate_slice(model: SegmentationModel, scan: Scan, slice_index: int) -> Tensor:
    """Return one slice (C, rows, columns) as the network sees it."""
    if model.spec.spatial_dims == 2:
        return model.translate(scan.image[None, ..., slice_index].to(model.device).float())[0].cpu()
    return model.translate(scan.image[None].to(model.device).float())[0, ..., slice_index].cpu()


def _to_display_image(image: Tensor, scale: IntensityScale, is_colour: bool) -> np.ndarray:
    """Convert (C, rows, columns) to (rows, columns, 3) or to its first channel (rows, columns), in [0, 1]."""
    pixels = image.permute(1, 2, 0) if is_colour else image[0]
    return ((scale.invert().apply(pixels) + 1) / 2).clamp(0, 1).numpy()
