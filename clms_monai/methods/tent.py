"""Tent (Wang et al. 2021)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from clms_monai.losses.entropy import EntropyLoss
from clms_monai.methods.adabn import create_statistics_stage
from clms_monai.methods.base import Batch, Context, Losses, Requirements, Stage
from clms_monai.methods.fine_tuning import FineTuning
from clms_monai.networks.norms import find_batch_norms, get_norm_parameters


@dataclass(kw_only=True, eq=False, repr=False)
class Tent(FineTuning):
    """Minimises entropy through the scales and shifts of the norm layers, which use each batch's statistics.

    A model must be able to segment one scan alone, so running statistics are estimated at the end.
    """

    requirements = Requirements(normalisation="parameters")
    epochs: int = 1
    batch_size: int = 16
    compact: ClassVar = {"lr": 1e-3}

    def stages(self, context: Context) -> list[Stage]:
        return [*super().stages(context), create_statistics_stage(self)]

    def trained(self, network: nn.Module) -> Iterable[nn.Parameter]:
        return get_norm_parameters(network)

    def set_mode(self, network: nn.Module) -> None:
        for norm in find_batch_norms(network):
            norm.train()

    def losses(self, batch: Batch) -> Losses:
        return {"entropy": EntropyLoss()(self.segmenter(batch["image"]))}
