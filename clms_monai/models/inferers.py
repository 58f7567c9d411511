"""Inferers: how a network that takes patches is applied to whole scans."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from monai.inferers import Inferer, SliceInferer, sliding_window_inference
from torch import Tensor

from clms_monai.data.sampler import PAD_VALUE
from clms_monai.errors import InputError
from clms_monai.models.views import Predictor
from clms_monai.networks.norms import evaluation_mode
from clms_monai.runtime.devices import autocast
from clms_monai.transforms.class_maps import foreground_probabilities

_MAX_WINDOW_GROWTH = 1.25
WINDOW_GROWTH_STEP = 16
_CPU_VOXELS_PER_BATCH = 2**19
_GPU_VOXELS_PER_BATCH = 2**22
_SLICES_PER_CALL = 8


def _get_voxels_per_batch(device: torch.device) -> int:
    return _CPU_VOXELS_PER_BATCH if device.type == "cpu" else _GPU_VOXELS_PER_BATCH


class ScanInferer(Inferer):
    """An inferer as `SegmentationModel` calls it.

    Attributes:
        returns_logits: if True, it is given the network's own logits and returns them aggregated. Otherwise it is
            given class logits, and returns foreground probabilities.
    """

    returns_logits: ClassVar[bool] = False

    def infer_scans(
        self, images: Sequence[Tensor], predictor: Predictor, *, device: torch.device, average_flips: bool = True
    ) -> list[Tensor]:
        """Return a CPU tensor (channels, rows, columns, slices) for each of `images` (C, rows, columns, slices).

        Args:
            device: where `predictor` expects its input.
            average_flips: False skips the inferer's test-time mirroring, if it has any.
        """
        raise NotImplementedError

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Apply the module `network` to the batch `inputs` (B, C, rows, columns, slices), as MONAI's inferers do.

        `args` and `kwargs` are passed to `network`, which runs in evaluation mode.
        """

        def predict_logits(patches: Tensor) -> Tensor:
            return network(patches, *args, **kwargs)

        device = next(network.parameters()).device
        with torch.no_grad(), evaluation_mode(network):
            return torch.stack(self.infer_scans(list(inputs.as_subclass(Tensor)), predict_logits, device=device))


class MonaiInferer(ScanInferer):
    """Adapts any MONAI inferer. For a 2D network it is given a volume's slices, unless it cuts them itself."""

    returns_logits = True

    def __init__(self, inferer: Callable[..., Any], *, spatial_dims: int) -> None:
        self.inferer = inferer
        self.takes_volumes = spatial_dims == 3 or isinstance(inferer, SliceInferer)

    def infer_scans(
        self, images: Sequence[Tensor], predictor: Predictor, *, device: torch.device, average_flips: bool = True
    ) -> list[Tensor]:
        return [self._infer_scan(image.to(device).float(), predictor) for image in images]

    def _infer_scan(self, image: Tensor, predictor: Predictor) -> Tensor:
        if self.takes_volumes:
            return self.inferer(image[None], predictor)[0].cpu()
        batches = image.movedim(-1, 0).split(_SLICES_PER_CALL)
        return torch.cat([self.inferer(batch, predictor).cpu() for batch in batches]).movedim(0, -1)


class _WindowInferer(ScanInferer):
    """Averages foreground probabilities over overlapping windows and mirror images."""

    def __init__(
        self, window_size: Sequence[int], sw_batch_size: int | None, overlap: float, flips: Sequence[Sequence[int]]
    ) -> None:
        if not all(isinstance(length, int) and length > 0 for length in window_size):
            raise InputError(f"size: must be a positive number of voxels along each axis, got {list(window_size)}.")
        valid_axes = set(range(len(window_size)))
        if not all(isinstance(axes, list | tuple) and set(axes) <= valid_axes for axes in flips):
            raise InputError(f"flips: must be lists of the axes {sorted(valid_axes)}, such as [[1]], got {flips!r}.")
        self.window_size = tuple(window_size)
        self.sw_batch_size = sw_batch_size
        self.overlap = overlap
        self.flips = flips

    def _create_window_predictor(self, predictor: Predictor, average_flips: bool) -> Predictor:
        flip_dims: list[list[int]] = [[]]
        if average_flips:
            flip_dims += [[axis + 2 for axis in axes] for axes in self.flips]

        def predict_probabilities(windows: Tensor) -> Tensor:
            with autocast(windows.device):
                passes = [foreground_probabilities(predictor(windows.flip(dims))).flip(dims) for dims in flip_dims]
            return torch.stack(passes).mean(0)

        return predict_probabilities

    def _tile_batch(self, batch: Tensor, predictor: Predictor, window_size: Sequence[int], batch_size: int) -> Tensor:
        """Apply `predictor` to windows that cover `batch` (B, C, *spatial), which is padded if it is smaller."""
        padding: list[int] = []
        for length, size in zip(batch.shape[2:], window_size, strict=True):
            missing = max(0, size - length)
            padding = [missing // 2, missing - missing // 2, *padding]
        padded = F.pad(batch, padding, value=PAD_VALUE)
        if tuple(padded.shape[2:]) == tuple(window_size):
            probabilities = predictor(padded)
        else:
            tiled = sliding_window_inference(padded, window_size, batch_size, predictor, self.overlap, mode="gaussian")
            probabilities = cast(Tensor, tiled)
        return F.pad(probabilities, [-margin for margin in padding])


class SliceWindowInferer(_WindowInferer):
    """Applies a 2D network to each slice, and returns foreground probabilities (B, K, rows, columns, slices).

    Args:
        roi_size: the side of the window. A smaller slice is padded with -1, one that is up to a quarter larger is
            passed whole, and a larger one is tiled.
        sw_batch_size: the maximum number of windows in one pass. By default it depends on the device.
        overlap: the fraction by which neighbouring windows overlap.
        flips: the mirror images to average with the slice itself. Axis 0 is up-down, and axis 1 left-right.
    """

    def __init__(
        self,
        *,
        roi_size: int,
        sw_batch_size: int | None = None,
        overlap: float = 0.25,
        flips: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__([roi_size, roi_size], sw_batch_size, overlap, flips)
        self.roi_size = roi_size

    def infer_scans(
        self, images: Sequence[Tensor], predictor: Predictor, *, device: torch.device, average_flips: bool = True
    ) -> list[Tensor]:
        window_predictor = self._create_window_predictor(predictor, average_flips)
        batch_size = self.sw_batch_size or max(4, min(32, _get_voxels_per_batch(device) // self.roi_size**2))
        results: list[Tensor] = []
        # Scans with one slice shape share batches; otherwise each 2D image would be a batch of its own.
        for slice_shape, group in groupby(images, key=lambda image: image.shape[1:3]):
            scans = [image.movedim(-1, 0) for image in group]
            window_size = [self._fit_window(length) for length in slice_shape]
            batches = [
                self._tile_batch(batch.to(device).float(), window_predictor, window_size, batch_size).cpu()
                for batch in torch.cat(scans).split(batch_size)
            ]
            results += [slices.movedim(0, -1) for slices in torch.cat(batches).split(list(map(len, scans)))]
        return results

    def _fit_window(self, length: int) -> int:
        if self.roi_size < length <= _MAX_WINDOW_GROWTH * self.roi_size:
            return length + (self.roi_size - length) % WINDOW_GROWTH_STEP
        return self.roi_size


class VolumeWindowInferer(_WindowInferer):
    """Applies a 3D network to overlapping windows, and returns foreground probabilities (B, K, rows, columns, slices).

    Args:
        roi_size: the window, (rows, columns, slices). A smaller volume is padded with -1.
        sw_batch_size: the maximum number of windows in one pass. By default it depends on the device.
        overlap: the fraction by which neighbouring windows overlap.
        flips: the mirror images to average with the window itself, each as a list of spatial axes.
    """

    def __init__(
        self,
        *,
        roi_size: Sequence[int],
        sw_batch_size: int | None = None,
        overlap: float = 0.5,
        flips: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__(roi_size, sw_batch_size, overlap, flips)

    def infer_scans(
        self, images: Sequence[Tensor], predictor: Predictor, *, device: torch.device, average_flips: bool = True
    ) -> list[Tensor]:
        window_predictor = self._create_window_predictor(predictor, average_flips)
        batch_size = self.sw_batch_size or max(1, _get_voxels_per_batch(device) // math.prod(self.window_size))
        return [
            self._tile_batch(image[None].to(device).float(), window_predictor, self.window_size, batch_size)[0].cpu()
            for image in images
        ]
