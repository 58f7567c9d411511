"""The loss of a domain discriminator."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DomainLoss(nn.Module):
    """Binary cross-entropy of a discriminator's logits against one domain."""

    def forward(self, logits: Tensor, domain: int) -> Tensor:
        """Return the scalar loss of `logits` of any shape. `domain` is 0 for the source and 1 for the target."""
        logits = logits.float()
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, domain))
