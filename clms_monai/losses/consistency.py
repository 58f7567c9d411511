"""Cross-entropy plus Dice loss, for soft or hard targets."""

import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.losses.dice import compute_dice
from clms_monai.losses.targets import convert_target
from clms_monai.transforms.class_maps import foreground_probabilities, prepend_background


class ConsistencyLoss(nn.Module):
    """Cross-entropy plus the mean Dice loss of the foreground classes.

    Args:
        dice: the weight of the Dice term; 0 leaves only the cross-entropy.
        batch: compute Dice over the whole batch, which has less variance when many samples are empty.
        smooth: added to the numerator and the denominator of Dice.
    """

    def __init__(self, *, dice: float = 1.0, batch: bool = False, smooth: float = 1e-6) -> None:
        super().__init__()
        self.dice = dice
        self.batch = batch
        self.smooth = smooth

    def forward(self, logits: Tensor, target: Tensor, counted: Tensor | None = None) -> Tensor:
        """Return the scalar loss.

        Args:
            logits: (B, 1, *spatial) for a sigmoid, or (B, K + 1, *spatial) for a softmax.
            target: foreground masks or probabilities (B, K, *spatial), one-hot with the background first
                (B, K + 1, *spatial), or a label map (B, 1, *spatial). Voxels labelled 255 are treated as absent.
            counted: a mask (B, 1, *spatial). Voxels outside it are excluded from Dice and have a cross-entropy of
                zero, so that term shrinks with the fraction of counted voxels.
        """
        logits = logits.float()
        foreground, is_labelled = convert_target(target, logits)
        if logits.shape[1] == 1:
            cross_entropy = F.binary_cross_entropy_with_logits(logits, foreground, reduction="none")
        else:
            cross_entropy = F.cross_entropy(logits, prepend_background(foreground), reduction="none")[:, None]

        mask = counted
        voxel_count: Tensor | int = cross_entropy.numel()
        if is_labelled is not None:
            mask = is_labelled if counted is None else is_labelled * counted
            voxel_count = is_labelled.sum().clamp(min=1)
        if mask is not None:
            cross_entropy = cross_entropy * mask
        loss = cross_entropy.sum() / voxel_count
        if not self.dice:
            return loss

        predicted = foreground_probabilities(logits)
        if mask is not None:
            predicted = predicted * mask
            foreground = foreground * mask
        spatial_axes = tuple(range(2, logits.ndim))
        dims = (0, *spatial_axes) if self.batch else spatial_axes
        return loss + self.dice * (1 - compute_dice(predicted, foreground, dims=dims, smooth=self.smooth)).mean()
