"""Conversion of the target formats that losses accept to foreground masks."""

import torch
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.io.label_maps import IGNORE_LABEL

_TOLERANCE = 0.01  # interpolated probabilities exceed [0, 1] by rounding errors


def convert_target(target: Tensor, logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """Convert `target` to the foreground classes of `logits`.

    Args:
        target: foreground masks or probabilities (B, K, *spatial), a one-hot or soft target with the background first
            (B, K + 1, *spatial), or a label map (B, 1, *spatial) with values 0 to K and `IGNORE_LABEL`.
        logits: (B, 1, *spatial) or (B, K + 1, *spatial).

    Returns:
        Float foreground masks (B, K, *spatial), and a boolean mask (B, 1, *spatial) of the labelled voxels. The
        latter is None if the format cannot mark voxels as ignored.
    """
    class_count = max(1, logits.shape[1] - 1)
    has_same_grid = target.shape[:1] + target.shape[2:] == logits.shape[:1] + logits.shape[2:]
    if not has_same_grid or target.shape[1] not in (1, class_count, class_count + 1):
        raise InputError(
            f"target of shape {tuple(target.shape)} does not match logits of shape {tuple(logits.shape)}. Expected "
            f"a label map with 1 channel, foreground masks with {class_count} or one-hot with {class_count + 1}."
        )
    target = target.as_subclass(Tensor)
    if target.shape[1] > 1:
        return target[:, -class_count:].float(), None

    is_labelled = target.float() != IGNORE_LABEL
    target = target.masked_fill(~is_labelled, 0)
    # Checking on a GPU would synchronise with the host; there, `scatter_` asserts the range.
    if target.is_cpu and (target.min() < -_TOLERANCE or target.max() > class_count + _TOLERANCE):
        raise InputError(
            f"target has values from {target.min().item():g} to {target.max().item():g}. "
            f"Expected 0 to {class_count}, or {IGNORE_LABEL} for ignored voxels."
        )
    if class_count == 1 and target.is_floating_point():
        return target.float(), is_labelled
    one_hot = torch.zeros(len(target), class_count + 1, *target.shape[2:], device=target.device)
    return one_hot.scatter_(1, target.long(), 1.0)[:, 1:], is_labelled
