"""The quality score of a mask, which needs no label."""

from torch import Tensor

from clms_monai.losses.dice import compute_dice
from clms_monai.models.model import SegmentationModel
from clms_monai.models.views import RotatedView
from clms_monai.transforms.class_maps import to_foreground_masks

PERTURBED_VIEW = RotatedView(degrees=12, shrink=1.15)


def compute_quality(model: SegmentationModel, image: Tensor, labels: Tensor) -> float:
    """Return a score from 0 to 1 for the model's post-processed `labels` (1, rows, columns, slices) of `image`.

    It is the mean over classes of the soft Dice between `labels` and the probabilities of a perturbed view, so
    uncertainty, instability and spurious components all lower it. An empty mask scores 0.
    """
    probabilities = model.infer(image, average_flips=False, view=PERTURBED_VIEW).probabilities
    masks = to_foreground_masks(labels[0], model.spec.class_count)
    return float(compute_dice(masks.float(), probabilities, dims=(1, 2, 3), empty_value=0.0).mean())
