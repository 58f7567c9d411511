"""Loading a scan with the channel count that a model expects."""

from collections.abc import Hashable, Mapping
from typing import Any

from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from clms_monai.errors import InputError
from clms_monai.io import read_image

# The largest difference between the channels of a greyscale image stored as RGB, as a fraction of its intensity range.
# Lossy compression causes differences of a few grey levels.
_MAX_GREYSCALE_DIFFERENCE = 0.03


class LoadScand(MapTransform):
    """Read a file or a DICOM directory as (channels, *spatial). A `MetaTensor` is only validated.

    Args:
        channels: the model's input channel count. A 2D greyscale image is repeated for a three-channel model, and
            one that is stored as RGB is reduced for a one-channel model. Any other mismatch is refused.
    """

    def __init__(self, keys: KeysCollection, *, channels: int = 1) -> None:
        super().__init__(keys)
        self.channels = channels

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            image = result[key]
            if not isinstance(image, MetaTensor):
                image = read_image(image)
            result[key] = self._match_channel_count(image)
        return result

    def _match_channel_count(self, image: MetaTensor) -> Any:
        channel_count = len(image)
        is_2d = image.ndim == 3
        if channel_count == self.channels:
            return image
        if is_2d and channel_count == 1 and self.channels == 3:
            return image.expand(3, -1, -1)
        advice = "Further sequences go in the manifest's columns image_2, image_3…"
        if is_2d and channel_count == 3 and self.channels == 1:
            if _is_greyscale(image):
                return image.mean(0, keepdim=True)
            advice = "If it was trained on such images, convert this colour image to greyscale first."
        raise InputError(
            f"the model takes {self.channels} channel(s), and this scan has {channel_count}. "
            f"Is it the right model? {advice}"
        )


def _is_greyscale(image: MetaTensor) -> bool:
    values = image.as_tensor()
    largest_difference = (values.amax(0) - values.amin(0)).max()
    return bool(largest_difference <= _MAX_GREYSCALE_DIFFERENCE * (values.max() - values.min()))
