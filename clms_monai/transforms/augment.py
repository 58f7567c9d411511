"""Augmentation of 2D batches (B, C, H, W) and 3D batches (B, C, H, W, D), on their own device.

D is the slice axis. Its spacing may be much coarser than that of H and W, so nothing is interpolated along it.
Random numbers come from the CPU generator passed as the first argument, or else from PyTorch's default generator.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from clms_monai.errors import InputError
from clms_monai.transforms.slices import apply_per_channel

_PER_SAMPLE_BLUR_RADIUS = 4


def _parse_arguments(arguments: tuple[Any, ...]) -> tuple[torch.Generator, list[Tensor]]:
    """Split the arguments of an augmentation into its optional generator and its batches."""
    rng = torch.default_generator
    if isinstance(arguments[0], torch.Generator):
        rng = arguments[0]
        arguments = arguments[1:]
    for batch in arguments:
        if batch.ndim not in (4, 5):
            raise InputError(f"Expected a batch (B, C, H, W) or (B, C, H, W, D), got shape {tuple(batch.shape)}.")
    # The affine of a MetaTensor would no longer describe an augmented batch.
    return rng, [batch.as_subclass(Tensor) for batch in arguments]


def _append_axes(values: Tensor, batch: Tensor) -> Tensor:
    """Append axes of length 1 to `values`, so that it broadcasts against `batch`."""
    return values.reshape(*values.shape, *[1] * (batch.ndim - values.ndim))


def _is_label_map(batch: Tensor) -> bool:
    return not batch.is_floating_point() and batch.dtype != torch.bool


@dataclass(frozen=True, kw_only=True)
class _RandomTransform:
    def _sample_uniform(self, rng: torch.Generator, batch: Tensor, *shape: int, chance: float = 1.0) -> Tensor:
        """Return (B, *shape) values in [-1, 1]. With probability 1 - `chance`, all values of a sample are zero."""
        count = len(batch)
        values = torch.rand(count, *shape, generator=rng) * 2 - 1
        is_selected = torch.rand(count, generator=rng) < chance
        values = values * _append_axes(is_selected, values)
        return values.to(batch.device, non_blocking=True)


def apply_gaussian_blur(images: Tensor, sigma: Tensor | float) -> Tensor:
    """Blur (B, C, H, W) or (B, C, H, W, D) along H and W.

    Args:
        sigma: the standard deviation in pixels. A tensor (B,) gives one for each sample, with a 9×9 kernel.
    """
    if images.ndim == 5:
        return apply_per_channel(partial(apply_gaussian_blur, sigma=sigma), images)
    batch_size, channel_count, height, width = images.shape
    radius = _PER_SAMPLE_BLUR_RADIUS if isinstance(sigma, Tensor) else math.ceil(2.5 * sigma)
    sigmas = torch.as_tensor(sigma, dtype=torch.float32, device=images.device).expand(batch_size)
    sigmas = sigmas.repeat_interleave(channel_count).clamp(min=1e-3)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas[:, None]) ** 2).softmax(1).to(images.dtype)
    planes = F.pad(images.reshape(1, -1, height, width), [radius] * 4, mode="replicate")
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return planes.reshape(images.shape)


@dataclass(frozen=True, kw_only=True)
class RandomGeometry(_RandomTransform):
    """Random flips and an in-plane rotation, zoom and shift, applied identically to images and their maps.

    Args:
        flips: spatial axes that may be flipped: 0 for H, 1 for W and, in 3D, 2 for D.
        degrees: the maximum rotation.
        zoom: the maximum factor of enlargement or reduction.
        shift: the maximum shift, as a fraction of the side length.
        half_crop: the probability of enlarging a half-size crop to full size, as the CLMS authors' release does.

    Example:
        >>> images, labels = torch.zeros(2, 1, 32, 48, 8), torch.zeros(2, 1, 32, 48, 8, dtype=torch.uint8)
        >>> images, labels = RandomGeometry(degrees=15)(images, labels)
    """

    flips: tuple[int, ...] = (0, 1)
    degrees: float = 0.0
    zoom: float = 1.0
    shift: float = 0.0
    half_crop: float = 0.0

    @property
    def requires_resampling(self) -> bool:
        """Whether the transform resamples, in addition to flipping."""
        return bool(self.degrees or self.zoom != 1 or self.shift or self.half_crop)

    def peek_flips(self, rng: torch.Generator, count: int) -> list[tuple[bool, ...]]:
        """Return which of `flips` the next call will apply to each of `count` images, without advancing `rng`."""
        rng_copy = torch.Generator().set_state(rng.get_state())
        flip_flags = self._sample_flips(rng_copy, torch.empty(count))
        return [tuple(bool(flags[index]) for flags in flip_flags) for index in range(count)]

    @overload
    def __call__(self, rng: torch.Generator, images: Tensor, /, *maps: Tensor) -> list[Tensor]: ...
    @overload
    def __call__(self, images: Tensor, /) -> Tensor: ...
    @overload
    def __call__(self, images: Tensor, first_map: Tensor, /, *maps: Tensor) -> list[Tensor]: ...
    def __call__(self, *arguments: Any) -> Tensor | list[Tensor]:
        """Transform `([rng,] images, *maps)`, each (B, C, H, W) or (B, C, H, W, D).

        Images lie in [-1, 1] and are padded with -1. Maps are padded with 0. Integer maps are label maps, which are
        resampled by nearest neighbour; other maps are interpolated linearly and returned as floats.

        Returns:
            `[images, *maps]`, or only the images if they were the only argument.
        """
        rng, (images, *maps) = _parse_arguments(arguments)
        if any(axis not in range(images.ndim - 2) for axis in self.flips):
            raise InputError(f"flips={self.flips} must be spatial axes of a batch of shape {tuple(images.shape)}.")
        batches = [images + 1]
        batches += [batch.float() if batch.dtype == torch.bool else batch for batch in maps]
        for axis, flags in zip(self.flips, self._sample_flips(rng, images), strict=True):
            is_flipped = _append_axes(flags, images)
            batches = [torch.where(is_flipped, batch.flip(axis + 2), batch) for batch in batches]
        if self.requires_resampling:
            grid = F.affine_grid(self._sample_matrices(rng, images), list(images.shape[:4]), align_corners=False)
            batches = [apply_per_channel(partial(_resample, grid=grid), batch) for batch in batches]
        batches[0] = batches[0] - 1
        return batches[0] if len(arguments) == 1 else batches

    def _sample_flips(self, rng: torch.Generator, images: Tensor) -> list[Tensor]:
        """Return (B,) booleans for each axis in `flips`."""
        return [self._sample_uniform(rng, images) > 0 for _ in self.flips]

    def _sample_matrices(self, rng: torch.Generator, images: Tensor) -> Tensor:
        """Return (B, 2, 3) matrices for `affine_grid`."""
        angle = self._sample_uniform(rng, images) * math.radians(self.degrees)
        crop_offset = self._sample_uniform(rng, images, 2, chance=self.half_crop)
        scale = self.zoom ** self._sample_uniform(rng, images) * torch.where(crop_offset.any(1), 0.5, 1.0)
        x, y = (self._sample_uniform(rng, images, 2) * 2 * self.shift + crop_offset / 2).T
        cos = scale * angle.cos()
        sin = scale * angle.sin()
        # Grid coordinates span [-1, 1] on both axes, so an uncorrected rotation would shear a non-square image.
        aspect_ratio = images.shape[2] / images.shape[3]
        return torch.stack([cos, -sin * aspect_ratio, x, sin / aspect_ratio, cos, y], dim=1).view(-1, 2, 3)


def _resample(batch: Tensor, grid: Tensor) -> Tensor:
    mode = "nearest" if _is_label_map(batch) else "bilinear"
    return F.grid_sample(batch.to(grid.dtype), grid, mode=mode, align_corners=False).to(batch.dtype)


@dataclass(frozen=True, kw_only=True)
class RandomAppearance(_RandomTransform):
    """Random changes of sharpness, bias field, colour, gamma, contrast, brightness and noise.

    All slices of a 3D sample get the same changes, with independent noise.

    Args:
        strength: scales every change; 0 returns the images unchanged.
        chance: the probability of each change.

    Example:
        >>> RandomAppearance()(torch.zeros(2, 1, 32, 32, 8)).shape
        torch.Size([2, 1, 32, 32, 8])
    """

    strength: float = 1.0
    chance: float = 0.6

    @overload
    def __call__(self, rng: torch.Generator, images: Tensor, /) -> Tensor: ...
    @overload
    def __call__(self, images: Tensor, /) -> Tensor: ...
    def __call__(self, *arguments: Any) -> Tensor:
        """Transform `([rng,] images)`. Images are (B, C, H, W) or (B, C, H, W, D), and lie in [-1, 1]."""
        rng, (images,) = _parse_arguments(arguments)
        if not self.strength:
            return images

        def sample_values(*shape: int) -> Tensor:
            return self.strength * self._sample_uniform(rng, images, *shape, chance=self.chance)

        def sample_per_image() -> Tensor:
            return _append_axes(sample_values(), images)

        x = (images + 1) / 2
        blur = sample_per_image()
        blurred = apply_gaussian_blur(x, 1.2 * blur.abs().flatten())
        x = torch.where(blur > 0, blurred, 2 * x - blurred)  # a negative value sharpens

        bias_field = F.interpolate(0.6 * sample_values(1, 4, 4), x.shape[2:4], mode="bicubic").exp()
        x = x * _append_axes(bias_field, x)

        channel_count = images.shape[1]
        if channel_count > 1:
            x = x.lerp(x.mean(1, keepdim=True), 0.5 * sample_per_image())
            x = x * _append_axes((0.2 * sample_values(channel_count)).exp(), x)

        gamma = (0.6 * sample_per_image()).exp()
        x = x.clamp(0, 1) ** gamma

        contrast = (0.4 * sample_per_image()).exp()
        brightness = (0.3 * sample_per_image()).exp()
        mean = x.mean(tuple(range(2, x.ndim)), keepdim=True)
        x = (x - mean) * contrast + mean * brightness

        noise = torch.randn(x.shape[1:], generator=rng).to(x.device, non_blocking=True)
        x = x + 0.04 * sample_per_image() * noise
        return x.clamp(0, 1) * 2 - 1


def mix_boxes(rng: torch.Generator, chance: float, *batches: Tensor) -> list[Tensor]:
    """CutMix: with probability `chance`, replace a box of each sample by the same box of the previous sample.

    Args:
        batches: tensors (B, C, H, W) or (B, C, H, W, D), which all use the same boxes. A 3D box spans all slices.
    """
    batch_size, _, height, width = batches[0].shape[:4]
    size = torch.tensor([height, width])
    box_size = size * (0.25 + 0.45 * torch.rand(batch_size, 2, generator=rng))
    box_size = box_size * (torch.rand(batch_size, 1, generator=rng) < chance)
    box_start = (size - box_size) * torch.rand(batch_size, 2, generator=rng)
    row_offsets = torch.arange(height) - box_start[:, :1]
    column_offsets = torch.arange(width) - box_start[:, 1:]
    in_rows = (row_offsets >= 0) & (row_offsets < box_size[:, :1])
    in_columns = (column_offsets >= 0) & (column_offsets < box_size[:, 1:])
    in_box = (in_rows[:, None, :, None] & in_columns[:, None, None, :]).to(batches[0].device, non_blocking=True)
    return [torch.where(_append_axes(in_box, batch), batch.roll(1, 0), batch) for batch in batches]
