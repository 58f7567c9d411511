"""A case on the network's grid."""

from dataclasses import dataclass, field

from torch import Tensor

from clms_monai.transforms.steps import GridStep


@dataclass(eq=False)
class Scan:
    """A preprocessed case. Its tensors always have three spatial axes; a 2D image has one slice.

    Attributes:
        case: the case id.
        image: intensities, (C, rows, columns, slices).
        label: class indices, (1, rows, columns, slices), with `IGNORE_LABEL` where the class is unknown.
        steps: the changes that preprocessing made to the grid, which post-processing inverts.
        tags: whether each slice contains each class, (slices, K).
        pixel_area: the in-plane area of a voxel in mm², if the file states its spacing.
    """

    case: str
    image: Tensor
    label: Tensor | None = None
    steps: tuple[GridStep, ...] = field(default=(), repr=False)
    tags: Tensor | None = None
    pixel_area: float | None = None

    @property
    def slice_count(self) -> int:
        return self.image.shape[-1]

    @property
    def slice_shape(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[2]


def to_slice_major(volume: Tensor) -> Tensor:
    """Return `volume` (C, rows, columns, slices) with each slice contiguous in memory, so that reading one is fast."""
    return volume.movedim(-1, 0).contiguous().movedim(0, -1)
