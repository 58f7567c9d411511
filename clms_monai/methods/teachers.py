"""Teachers: the sources of pseudo-labels. They receive no gradients."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from clms_monai.data.scan import Scan
from clms_monai.models.model import SegmentationModel
from clms_monai.models.views import RescaledView
from clms_monai.transforms.class_maps import to_label_map


def copy_frozen[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Return a copy of `module` in evaluation mode, whose parameters require no gradient."""
    return copy.deepcopy(module).eval().requires_grad_(False)


class Teacher(nn.Module):
    """A frozen copy of `model`. Calling it maps patches (B, C, *patch_size) to class logits."""

    def __init__(self, model: SegmentationModel) -> None:
        super().__init__()
        self.model = copy_frozen(model)

    def forward(self, patches: Tensor) -> Tensor:
        return self.model(patches)

    def load_weights(self, student: SegmentationModel) -> None:
        self.model.load_state_dict(student.state_dict())

    def label_scan(self, scan: Scan, scales: Sequence[float] = (1.0,)) -> Tensor:
        """Return a label map (1, rows, columns, slices), from probabilities averaged over in-plane `scales`."""
        probabilities = [self.model.infer(scan.image, view=RescaledView(scale)).probabilities for scale in scales]
        return to_label_map(torch.stack(probabilities).mean(0))[None]


class AveragedTeacher(Teacher):
    """A teacher whose weights are an exponential moving average of a student's."""

    @torch.no_grad()
    def update_ema(self, student: SegmentationModel, decay: float, *, buffer_decay: float | None = None) -> None:
        """Keep the fraction `decay` of each parameter, and `buffer_decay` (by default the same) of each buffer."""
        _update_average(self.model.parameters(), student.parameters(), decay)
        _update_average(self.model.buffers(), student.buffers(), decay if buffer_decay is None else buffer_decay)


def _update_average(averages: Iterable[Tensor], values: Iterable[Tensor], decay: float) -> None:
    float_averages = [tensor for tensor in averages if tensor.is_floating_point()]
    float_values = [tensor for tensor in values if tensor.is_floating_point()]
    if float_averages:
        get_ema_multi_avg_fn(decay)(float_averages, float_values, None)
