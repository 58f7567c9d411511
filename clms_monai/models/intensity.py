"""Affine intensity transforms. Methods work on [-1, 1], independently of the network's input range."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

_MAX_Z_SCORE = 4.0


class IntensityScale(NamedTuple):
    """The function `image * factor + offset`."""

    factor: float = 1.0
    offset: float = 0.0

    def apply(self, image: Tensor) -> Tensor:
        return image if self == IDENTITY else image * self.factor + self.offset

    def invert(self) -> IntensityScale:
        return IntensityScale(1 / self.factor, -self.offset / self.factor)


IDENTITY = IntensityScale()


def are_z_scores(images: Sequence[Tensor]) -> bool:
    """Return whether every image has a mean near 0 and a standard deviation near 1."""
    return all(abs(image.mean()) < 0.1 and abs(image.std() - 1) < 0.3 for image in images)


def measure_intensity_scale(images: Sequence[Tensor]) -> IntensityScale:
    """Return the scale that maps [-1, 1] to the range from the lowest minimum of `images` to their median maximum."""
    minimum = min(float(image.min()) for image in images)
    maximum = sorted(float(image.max()) for image in images)[len(images) // 2]
    if are_z_scores(images):
        # The bright region next to a coil would otherwise compress all tissue into the lowest few percent.
        maximum = min(maximum, _MAX_Z_SCORE)
    return IntensityScale(max(maximum - minimum, 1e-6) / 2, (maximum + minimum) / 2)


class Remapped(nn.Module):
    """A translator between two affine intensity transforms, `before` and `after`, each given as (factor, offset)."""

    def __init__(
        self, translator: nn.Module, *, before: Sequence[float] = IDENTITY, after: Sequence[float] = IDENTITY
    ) -> None:
        super().__init__()
        self.translator = translator
        self.before = IntensityScale(*before)
        self.after = IntensityScale(*after)

    def arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that a model directory stores."""
        return {"translator": self.translator, "before": list(self.before), "after": list(self.after)}

    def forward(self, image: Tensor) -> Tensor:
        return self.after.apply(self.translator(self.before.apply(image)))
