"""Winograd 3x3 convolution (Lavin and Gray 2016), for faster training on a CPU.

A feature map tile and a filter are evaluated as polynomials at a few points, where convolution
takes one product per point: about a quarter of the multiplications. Every step is a matrix product,
so autograd provides the gradients.
"""

from functools import cache
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more points would lose too much precision
# With fewer channels or a larger map, the transforms cost more than they save.
_MIN_CHANNELS, _MAX_MAP_SIZE = 32, 32


class WinogradConv2d(nn.Conv2d):
    """A padded 3x3 convolution without bias. Only fp32 training on a CPU uses Winograd."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, 3, stride, padding=1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        is_training = self.training and torch.is_grad_enabled()
        if is_training and not torch.compiler.is_compiling() and self._is_winograd_faster(maps):
            return convolve_winograd(maps, self.weight)
        return super().forward(maps)

    def _is_winograd_faster(self, maps: Tensor) -> bool:
        is_fp32 = maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_wide = min(self.in_channels, self.out_channels) >= _MIN_CHANNELS
        is_small_square = maps.shape[2] == maps.shape[3] <= _MAX_MAP_SIZE
        return maps.is_cpu and is_fp32 and self.stride == (1, 1) and is_wide and is_small_square


def convolve_winograd(maps: Tensor, filters: Tensor) -> Tensor:
    """Compute `conv2d(maps, filters, padding=1)` by Winograd's algorithm.

    Args:
        maps: Square feature maps of shape (batch, in_channels, size, size).
        filters: Weights of shape (out_channels, in_channels, 3, 3).

    Returns:
        Channels-last feature maps of shape (batch, out_channels, size, size).
    """
    batch_size, in_channels, size, _ = maps.shape
    input_transform, filter_transform, output_transform = _create_transforms(size)
    length = len(input_transform)  # points * tiles, along one axis
    # Repeating the filters for each row of tiles avoids reordering the maps.
    row_transform = filter_transform.repeat_interleave(length // len(filter_transform), dim=0)
    banks = torch.kron(row_transform, filter_transform) @ filters.permute(2, 3, 1, 0).reshape(9, -1)
    values = _transform_axes(input_transform, maps.permute(2, 3, 0, 1))
    values = values.view(len(banks), -1, in_channels) @ banks.view(len(banks), in_channels, -1)
    output = _transform_axes(output_transform, values.view(length, length, batch_size, -1))
    return output.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _transform_axes(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply `matrix` to the first two axes of `values`, (rows, columns, batch, channels)."""
    out_size, in_size = matrix.shape
    rows = (matrix @ values.reshape(in_size, -1)).view(out_size, in_size, -1)
    return matrix.expand(out_size, -1, -1).bmm(rows).view(out_size, out_size, *values.shape[2:])


@cache
def _create_transforms(size: int) -> tuple[Tensor, ...]:
    """Return the input, filter and output transform matrices for one axis of length `size`."""
    tile_count = ceil(size / (len(_POINTS) - 1))
    tile_size = ceil(size / tile_count)
    point_count = tile_size + 2
    points = _POINTS[: point_count - 1]

    def create_vandermonde(columns: int) -> np.ndarray:
        return np.vstack([np.vander(points, columns, increasing=True), np.eye(columns)[-1]])

    encode = np.zeros((point_count, tile_count, tile_count * tile_size + 2))
    decode = np.zeros((tile_count * tile_size, point_count, tile_count))
    inverse = np.linalg.inv(create_vandermonde(point_count))
    for tile, start in enumerate(range(0, tile_count * tile_size, tile_size)):
        encode[:, tile, start : start + point_count] = inverse.T
        decode[start : start + tile_size, :, tile] = create_vandermonde(tile_size).T
    unpadded = encode[..., 1 : size + 1].reshape(-1, size)
    matrices = unpadded, create_vandermonde(3), decode[:size].reshape(size, -1)
    return tuple(torch.tensor(matrix, dtype=torch.float32) for matrix in matrices)
