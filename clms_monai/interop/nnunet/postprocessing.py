"""nnU-Net's conversion of logits to a label map on the scan's grid."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from monai.transforms import Transform
from scipy import ndimage
from torch import Tensor

from clms_monai.interop.nnunet.grid import Block, NetworkGrid
from clms_monai.interop.nnunet.library import import_nnunet
from clms_monai.io.masks import to_class_values
from clms_monai.models.activations import ScanOutput
from clms_monai.models.spec import ModelSpec
from clms_monai.transforms.steps import STEPS_KEY


class NnunetPostprocessing(Transform):
    """Replace the logits `pred` (out_channels, rows, columns, slices) by a label map (1, *spatial).

    Logits are resampled in blocks, so memory does not grow with the product of the classes and the scan's voxels,
    unless the dictionary has `probabilities`, which become (K, *spatial). Without grid steps, the grid is unchanged
    and the result holds class indices.

    Args:
        activation: `softmax`, or `regions` for sigmoid channels of which later ones overwrite earlier ones.
        class_values: the mask value of each class, if they are not 1 to K.
        component_filters: for each step, the class indices of whose union only the largest component is kept.
    """

    takes_logits = True

    def __init__(
        self,
        *,
        activation: Literal["softmax", "regions"],
        class_values: Sequence[int] | None = None,
        component_filters: Sequence[Sequence[int]] = (),
    ) -> None:
        self.activation = activation
        self.class_values = class_values
        self.component_filters = component_filters

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        logits = data["pred"].as_subclass(Tensor).cpu()
        grid: NetworkGrid | None = data[STEPS_KEY][-1] if data[STEPS_KEY] else None
        if grid is None:
            labels = self._to_labels(logits.movedim(0, -1))[None]
        else:
            labels = torch.zeros(1, *grid.scan_shape, dtype=torch.uint8)
            grid.resample_into(labels, logits, self._compute_block_labels)
        for class_indices in self.component_filters:
            _keep_largest_component(labels[0].numpy(), class_indices)
        result["pred"] = to_class_values(labels, self.class_values) if grid and self.class_values else labels
        if "probabilities" in data:
            result["probabilities"] = self._restore_probabilities(logits, grid)
        return result

    def _to_labels(self, logits: Tensor) -> Tensor:
        """Convert `logits` (*spatial, out_channels) to class indices (*spatial)."""
        if self.activation == "softmax":
            return torch.from_numpy(logits.numpy().argmax(-1)).byte()  # several times faster than PyTorch's
        labels = torch.zeros(logits.shape[:-1], dtype=torch.uint8)
        for class_index, channel in enumerate(logits.unbind(-1), start=1):
            labels.masked_fill_(channel > 0, class_index)
        return labels

    def _compute_block_labels(self, block: Block) -> Tensor:
        """Return the class indices (slices, rows, columns) of `block`, or (1,) if they are all equal."""
        if self.activation == "regions":
            return self._to_labels(block.resample())
        # Interpolation is a convex combination, so a class below another in the whole block is never the argmax.
        logits = block.values.flatten(0, 2)
        dominant_logits = logits[:, logits.amin(0).argmax(), None]
        candidates = torch.nonzero(~((logits - dominant_logits).amax(0) < 0)).flatten()
        if len(candidates) == 1:
            return candidates.byte()
        return candidates.byte()[self._to_labels(block.resample(candidates)).int()]

    def _restore_probabilities(self, logits: Tensor, grid: NetworkGrid | None) -> Tensor:
        class_count = len(logits) - 1 if self.activation == "softmax" else len(logits)
        class_names = tuple(map(str, range(class_count)))
        spec = ModelSpec(
            spatial_dims=3, in_channels=1, class_names=class_names, activation=self.activation, patch_size=(None,) * 3
        )
        if grid is None:
            return ScanOutput(spec, logits=logits).probabilities

        def convert_block(block: Block) -> Tensor:
            return ScanOutput(spec, logits=block.resample().movedim(-1, 0)).probabilities

        return grid.resample_into(torch.zeros(class_count, *grid.scan_shape), logits, convert_block)


def _keep_largest_component(labels: np.ndarray, class_indices: Sequence[int]) -> None:
    """Apply nnU-Net's filter in place, within the bounding box of the classes."""
    module = import_nnunet("postprocessing.remove_connected_components")
    is_selected = np.zeros(256, np.uint8)
    is_selected[list(class_indices)] = 1
    for box in ndimage.find_objects(is_selected[labels]):
        labels[box] = module.remove_all_but_largest_component_from_segmentation(labels[box], list(class_indices))
