"""An ensemble of networks whose logits are averaged."""

from collections.abc import Sequence

from torch import Tensor, nn

from clms_monai.errors import InputError
from clms_monai.models.activations import get_primary_output


class Ensemble(nn.Module):
    """Returns the mean of the logits (B, out_channels, *spatial) of `members`, such as cross-validation folds.

    Each member is a complete network, which can be trained alone.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        if not members:
            raise InputError("members must hold at least one network.")
        self.members = nn.ModuleList(members)

    def forward(self, patches: Tensor) -> Tensor:
        first, *others = self.members
        total = get_primary_output(first(patches), patches.ndim).float()
        for member in others:
            total = total + get_primary_output(member(patches), patches.ndim)
        return total / len(self.members)


def get_first_member(network: nn.Module) -> nn.Module:
    """Return the member of an `Ensemble` that adaptation trains, or `network` itself if it is not an `Ensemble`."""
    return network.members[0] if isinstance(network, Ensemble) else network
