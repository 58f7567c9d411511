"""3×3 convolution by Winograd's minimal filtering, F(5×5, 3×3): 49 multiplications for each tile instead of 225.

A dilated convolution is a dense one on each sub-grid. Feature maps here are (B, H, W, C).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_OUTPUT_TILE_SIZE = 5
_INPUT_TILE_SIZE = 7
_INTERPOLATION_POINTS = torch.tensor([0, 1, -1, 0.5, -0.5, 2], dtype=torch.float64)  # the seventh is infinity


def _create_vandermonde_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix that maps a polynomial's coefficients to its values at the interpolation points."""
    finite_rows = _INTERPOLATION_POINTS[:, None] ** torch.arange(coefficient_count)
    return torch.cat([finite_rows, torch.eye(coefficient_count)[-1:]])


def _extend_to_2d(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_INPUT_TRANSFORM = _extend_to_2d(_create_vandermonde_matrix(_INPUT_TILE_SIZE).inverse().T)
_KERNEL_TRANSFORM = _extend_to_2d(_create_vandermonde_matrix(3))
_OUTPUT_TRANSFORM = _extend_to_2d(_create_vandermonde_matrix(_OUTPUT_TILE_SIZE))


def _count_tiles(x: Tensor, dilation: int) -> list[int]:
    return [math.ceil(length / (_OUTPUT_TILE_SIZE * dilation)) for length in x.shape[1:3]]


def _transform_tiles(x: Tensor, dilation: int, transform: Tensor, tile_size: int) -> Tensor:
    """Apply `transform` to each input or output tile of `x`, and return (49, tile count, C)."""
    batch_size, height, width, channel_count = x.shape
    margin = dilation * (tile_size - _OUTPUT_TILE_SIZE) // 2
    step = _OUTPUT_TILE_SIZE * dilation
    tile_rows, tile_columns = _count_tiles(x, dilation)
    padding = (0, 0, margin, margin + tile_columns * step - width, margin, margin + tile_rows * step - height)
    padded = F.pad(x, padding).contiguous()
    batch_stride, y_stride, x_stride, _ = padded.stride()
    tiles = padded.as_strided(
        (tile_size, tile_size, batch_size, tile_rows, dilation, tile_columns, dilation * channel_count),
        (dilation * y_stride, dilation * x_stride, batch_stride, step * y_stride, y_stride, step * x_stride, 1),
    )
    return (transform @ tiles.reshape(tile_size**2, -1)).view(_INPUT_TILE_SIZE**2, -1, channel_count)


def convolve(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Convolve `x` (B, H, W, C_in) with `weight` (C_out, C_in, 3, 3). Returns (B, H, W, C_out), as a view."""
    batch_size, height, width, _ = x.shape
    out_channels, in_channels = weight.shape[:2]
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    inputs = _transform_tiles(x, dilation, _INPUT_TRANSFORM, _INPUT_TILE_SIZE)
    products = x.new_empty(*inputs.shape[:2], out_channels)
    # Transform the kernels in chunks that fit the CPU cache.
    for start in range(0, len(inputs), _INPUT_TILE_SIZE):
        chunk = slice(start, start + _INPUT_TILE_SIZE)
        kernels = (_KERNEL_TRANSFORM[chunk] @ taps).view(-1, out_channels, in_channels)
        torch.bmm(inputs[chunk], kernels.mT, out=products[chunk])
    del inputs
    tile_rows, tile_columns = _count_tiles(x, dilation)
    tiles = _OUTPUT_TRANSFORM.T @ products.flatten(1)
    tiles = tiles.view(_OUTPUT_TILE_SIZE, _OUTPUT_TILE_SIZE, batch_size, tile_rows, dilation, tile_columns, -1)
    y = tiles.permute(2, 3, 0, 4, 5, 1, 6)
    y = y.reshape(batch_size, tile_rows * _OUTPUT_TILE_SIZE * dilation, -1, out_channels)
    return y[:, :height, :width]


def compute_weight_gradient(x: Tensor, grad_output: Tensor, dilation: int) -> Tensor:
    """Return the gradient (C_out, C_in, 3, 3) of `convolve` for its weight, given `grad_output` (B, H, W, C_out)."""
    outputs = _transform_tiles(grad_output, dilation, _OUTPUT_TRANSFORM, _OUTPUT_TILE_SIZE)
    kernels = outputs.mT @ _transform_tiles(x, dilation, _INPUT_TRANSFORM, _INPUT_TILE_SIZE)
    return (_KERNEL_TRANSFORM.T @ kernels.flatten(1)).view(3, 3, *kernels.shape[1:]).permute(2, 3, 0, 1)
