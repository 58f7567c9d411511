"""Knowledge distillation (Hinton et al. 2015)."""

import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.transforms.class_maps import to_class_logits


class DistillationLoss(nn.Module):
    """T² times the cross-entropy between two sets of logits at temperature T."""

    def __init__(self, *, temperature: float = 2.0) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, logits: Tensor, old_logits: Tensor) -> Tensor:
        """Return the scalar loss. Both are (B, C, *spatial); the teacher's `old_logits` receive no gradient."""
        student = to_class_logits(logits) / self.temperature
        teacher = to_class_logits(old_logits.detach()) / self.temperature
        return self.temperature**2 * F.cross_entropy(student, teacher.softmax(1))
