"""The contrastive loss of PAFA-CL."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PixelContrastLoss(nn.Module):
    """InfoNCE on the cosine similarities of feature vectors."""

    def __init__(self, *, temperature: float = 0.1) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, queries: Tensor, positive: Tensor, negatives: Tensor) -> Tensor:
        """Return the scalar loss of `queries` (Q, C), given one `positive` (C,) and `negatives` (Q, N, C)."""
        keys = torch.cat([positive.expand(len(queries), 1, -1), negatives], dim=1)
        similarities = F.cosine_similarity(queries[:, None].float(), keys.float(), dim=2)
        return -(similarities / self.temperature).log_softmax(1)[:, 0].mean()
