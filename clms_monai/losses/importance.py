"""The importance-aware loss of IAPC."""

import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.transforms.class_maps import to_class_logits


class ImportanceLoss(nn.Module):
    """Cross-entropy, with each voxel weighted by 1 - second largest / largest of the source model's probabilities."""

    def forward(self, logits: Tensor, labels: Tensor, source_logits: Tensor, class_weights: Tensor) -> Tensor:
        """Return the scalar loss.

        Args:
            logits: (B, C, *spatial).
            labels: a label map (B, 1, *spatial) or (B, *spatial). Voxels labelled 255 have weight 0.
            source_logits: the source model's logits, (B, C, *spatial).
            class_weights: (K + 1,), with the background first.
        """
        largest, second_largest = to_class_logits(source_logits).softmax(1).topk(2, dim=1).values.unbind(1)
        if labels.ndim == logits.ndim:
            labels = labels.squeeze(1)
        cross_entropy = F.cross_entropy(
            to_class_logits(logits), labels.long(), class_weights, ignore_index=IGNORE_LABEL, reduction="none"
        )
        return ((1 - second_largest / largest) * cross_entropy).mean()
