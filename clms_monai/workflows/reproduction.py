"""Recognising a model's own prediction in a mask file, by predicting it again."""

from contextlib import suppress
from pathlib import Path

from monai.data import MetaTensor

from clms_monai.bundle.site_router import SiteRouter
from clms_monai.errors import InputError
from clms_monai.io import Case, read_label
from clms_monai.io.masks import to_class_values
from clms_monai.transforms.class_maps import prepend_background
from clms_monai.workflows.scan_loading import preprocess_case

# Another device or precision changes the class of a few voxels whose two largest probabilities are nearly equal.
_MAX_CHANGED_FRACTION = 0.01  # of the predicted foreground
_MAX_PROBABILITY_MARGIN = 0.1


def is_model_prediction(
    mask_path: Path, case: Case, image: MetaTensor, router: SiteRouter, state_name: str | None = None
) -> bool:
    """Return whether `mask_path` holds the model's mask of `image` (C, *spatial), up to rounding errors.

    Args:
        state_name: the state that predicted the mask. If the model has no such state, the scan is routed as in
            `predict`.
    """
    metadata = router.stored_model.metadata
    stored_mask = read_label(mask_path, like=image, classes=metadata.classes, class_values=metadata.class_values)
    scan = preprocess_case(router.source_model, case, image)
    state = router.find_state(state_name) or router.route_scan(scan, case.site).state
    model = router.get_model_for_scan(state, scan)
    output = model.infer(scan.image)
    predicted_mask = model.restore(scan, output).labels
    is_changed = to_class_values(stored_mask.as_tensor(), metadata.class_values)[0] != predicted_mask[0]
    if not is_changed.any():
        return True
    if is_changed.sum() > _MAX_CHANGED_FRACTION * predicted_mask.count_nonzero():
        return False
    with suppress(InputError):  # the model's post-processing keeps no probabilities
        probabilities = model.restore(scan, output, with_probabilities=True).probabilities
        assert probabilities is not None
        largest, second_largest = prepend_background(probabilities[None, :, is_changed])[0].topk(2, dim=0).values
        return bool((largest - second_largest).max() < _MAX_PROBABILITY_MARGIN)
    return False
