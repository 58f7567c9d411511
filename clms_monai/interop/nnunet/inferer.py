"""nnU-Net's sliding windows, with windows and mirror images in batches."""

import math
from collections.abc import Sequence
from itertools import batched, combinations, product

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.acceleration.channels_last import ChannelsLastInference
from clms_monai.errors import InputError
from clms_monai.interop.nnunet.library import import_nnunet
from clms_monai.models.inferers import ScanInferer
from clms_monai.models.views import Predictor

type Window = tuple[slice, ...]

_CPU_VOXELS_PER_BATCH = 2**17
_GPU_VOXELS_PER_BATCH = 2**21
_MAX_FLOAT32_VALUES = 2**28  # larger sums are kept in half precision, as nnU-Net keeps all
_GAUSSIAN_PEAK = 10
_DEVICE_MEMORY_FRACTION = 0.25


class NnunetInferer(ScanInferer):
    """Averages logits over mirror images and Gaussian-weighted windows, which are placed as nnU-Net places them.

    Args:
        patch_size: the window, (rows, columns) or (rows, columns, slices). A smaller scan is padded with zeros.
        mirror_axes: the axes of a window along which it is mirrored, in every combination.
        step_size: the largest distance between windows, as a fraction of `patch_size`.
        sw_batch_size: the maximum number of windows in one pass. By default it depends on the device.
    """

    returns_logits = True

    def __init__(
        self,
        *,
        patch_size: Sequence[int],
        mirror_axes: Sequence[int] = (),
        step_size: float = 0.5,
        sw_batch_size: int | None = None,
    ) -> None:
        if not 0 < step_size <= 1:
            raise InputError(f"step_size must be greater than 0 and at most 1, got {step_size!r}.")
        if not set(mirror_axes) <= set(range(len(patch_size))):
            raise InputError(f"mirror_axes must be axes from 0 to {len(patch_size) - 1}, got {list(mirror_axes)}.")
        self.patch_size = tuple(patch_size)
        self.window_size = (*patch_size, 1)[:3]
        self.mirror_axes = tuple(mirror_axes)
        self.step_size = step_size
        self.sw_batch_size = sw_batch_size

    def infer_scans(
        self, images: Sequence[Tensor], predictor: Predictor, *, device: torch.device, average_flips: bool = True
    ) -> list[Tensor]:
        dims = [axis + 1 for axis in self.mirror_axes] if average_flips else []
        flips = [subset for count in range(len(dims) + 1) for subset in combinations(dims, count)]
        # Like nnU-Net, compute in half precision on a GPU only.
        precision = torch.autocast(device.type, torch.half, enabled=device.type == "cuda", cache_enabled=False)
        with precision, ChannelsLastInference():
            return [self._infer_scan(image.to(device).float(), predictor, flips) for image in images]

    def _infer_scan(self, image: Tensor, predictor: Predictor, flips: Sequence[tuple[int, ...]]) -> Tensor:
        padding: list[int] = []
        region = []
        for length, size in zip(image.shape[1:], self.window_size, strict=True):
            missing = max(0, size - length)
            padding = [missing // 2, missing - missing // 2, *padding]
            region.append(slice(missing // 2, missing // 2 + length))
        padded = F.pad(image, padding)
        windows = self._list_windows(padded.shape[1:])
        gaussian = self._compute_gaussian().to(image.device)
        weight_sum = torch.zeros_like(padded[0])
        for window in windows:
            weight_sum[window] += gaussian * len(flips)

        voxels_per_batch = _CPU_VOXELS_PER_BATCH if image.is_cpu else _GPU_VOXELS_PER_BATCH
        batch_size = self.sw_batch_size or max(1, voxels_per_batch // gaussian.numel())
        logit_sum = None
        for batch in batched(product(windows, flips), batch_size, strict=False):
            patches = torch.stack([padded[:, *window].flip(dims) for window, dims in batch])
            outputs = predictor(patches) if len(self.patch_size) == 3 else predictor(patches[..., 0])[..., None]
            if logit_sum is None:
                logit_sum = _allocate_sum(outputs.shape[1], padded.shape[1:], image.device)
            for logits, (window, dims) in zip(outputs, batch, strict=True):
                # Normalised weights keep a half-precision sum from overflowing and underflowing.
                weighted = (logits.flip(dims) if dims else logits) * (gaussian / weight_sum[window])
                logit_sum[:, *window].add_(weighted.to(logit_sum.device))
        assert logit_sum is not None
        return logit_sum[:, *region].cpu()

    def _list_windows(self, shape: Sequence[int]) -> list[Window]:
        spatial_dims = len(self.patch_size)
        module = import_nnunet("inference.sliding_window_prediction")
        starts = module.compute_steps_for_sliding_window(shape[:spatial_dims], self.patch_size, self.step_size)
        if spatial_dims == 2:
            starts.append(range(shape[2]))
        return [
            tuple(slice(start, start + size) for start, size in zip(corner, self.window_size, strict=True))
            for corner in product(*starts)
        ]

    def _compute_gaussian(self) -> Tensor:
        module = import_nnunet("inference.sliding_window_prediction")
        weights = module.compute_gaussian(self.patch_size, value_scaling_factor=_GAUSSIAN_PEAK, device="cpu")
        return weights.float().view(self.window_size)


def _allocate_sum(channel_count: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return zeros (channel_count, *shape) with contiguous slices, on `device` if it has enough free memory."""
    value_count = channel_count * math.prod(shape)
    dtype = torch.float32 if value_count <= _MAX_FLOAT32_VALUES else torch.half
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if value_count * dtype.itemsize > _DEVICE_MEMORY_FRACTION * free_bytes:
            device = torch.device("cpu")
    return torch.zeros(channel_count, shape[2], *shape[:2], dtype=dtype, device=device).movedim(1, -1)
