"""Histogram descriptors on three orthogonal planes (TOP) of a grayscale clip.

LBP-TOP is from Zhao and Pietikäinen 2007, and HOG-TOP from Chen et al. 2014.
"""

from itertools import product
from math import cos, floor, pi, sin

import numpy as np

LBP_RADIUS = 3  # of the LBP neighborhood, in pixels and frames
GRID_SIZE = 8  # cells per row and per column
PLANES = ((2, 1), (2, 0), (1, 0))  # XY, XT and YT, as pairs of axes
_NEIGHBOR_COUNT = 8
_ORIENTATION_COUNT = 9


def _build_uniform_bin_table() -> np.ndarray:
    """Give each of the 58 codes with at most two circular transitions a bin; the rest share one."""
    codes = np.arange(2**_NEIGHBOR_COUNT, dtype=np.uint8)
    is_uniform = np.bitwise_count(codes ^ (codes >> 1 | codes << 7)) <= 2
    return np.where(is_uniform, is_uniform.cumsum() - 1, is_uniform.sum())


def _count_by_cell(bins: np.ndarray, length: int, weights: np.ndarray | None = None) -> np.ndarray:
    """Return a histogram of `length` bins per grid cell, over all frames. `weights` is flat."""
    rows, columns = (np.arange(size) * GRID_SIZE // size for size in bins.shape[1:])
    keys = (rows[:, None] * GRID_SIZE + columns) * length + bins
    return np.bincount(keys.ravel(), weights, GRID_SIZE * GRID_SIZE * length).reshape(
        GRID_SIZE, GRID_SIZE, length
    )


def compute_lbp_top(clip: np.ndarray) -> np.ndarray:
    """Compute histograms of uniform local binary patterns, with 8 interpolated neighbors.

    Args:
        clip: Grayscale frames of shape (frames, height, width).

    Returns:
        11,328 values: an L1-normalized histogram of 59 bins for each cell and plane.
    """
    pixels, bin_table = clip.astype(np.float32), _build_uniform_bin_table()

    def shift_interior(offsets: dict[int, int]) -> np.ndarray:
        starts = (LBP_RADIUS + offsets.get(axis, 0) for axis in range(3))
        axes = zip(starts, pixels.shape, strict=True)
        return pixels[tuple(slice(start, start + size - 2 * LBP_RADIUS) for start, size in axes)]

    center, histograms = shift_interior({}), []
    for x_axis, y_axis in PLANES:
        codes = np.zeros(center.shape, np.uint8)
        for bit in range(_NEIGHBOR_COUNT):
            angle = 2 * pi * bit / _NEIGHBOR_COUNT
            x, y = round(LBP_RADIUS * cos(angle), 9), round(LBP_RADIUS * sin(angle), 9)
            difference = np.zeros_like(center)
            for column, row in product((floor(x), floor(x) + 1), (floor(y), floor(y) + 1)):
                if weight := (1 - abs(x - column)) * (1 - abs(y - row)):
                    difference += weight * (shift_interior({x_axis: column, y_axis: row}) - center)
            codes |= (difference > -1e-3).astype(np.uint8) << bit  # ties count despite rounding
        histograms.append(_count_by_cell(bin_table[codes], bin_table.max() + 1))
    counts = np.stack(histograms, axis=2)
    return (counts / counts.sum(axis=3, keepdims=True)).ravel()


def compute_hog_top(clip: np.ndarray) -> np.ndarray:
    """Compute histograms of unsigned gradient orientations, in overlapping blocks of 2x2 cells.

    Args:
        clip: Grayscale frames of shape (frames, height, width).

    Returns:
        1,323 values: an L2-normalized histogram of 9 bins for each block and plane.
    """
    gradients, histograms = np.gradient(clip.astype(np.float64)), []
    for x_axis, y_axis in PLANES:
        dx, dy = np.asarray(gradients[x_axis]), np.asarray(gradients[y_axis])
        angles, magnitudes = np.arctan2(dy, dx) % pi, np.hypot(dy, dx)
        bins = (angles * _ORIENTATION_COUNT / pi).astype(int) % _ORIENTATION_COUNT
        cells = _count_by_cell(bins, _ORIENTATION_COUNT, magnitudes.ravel())
        histograms.append(cells[:-1, :-1] + cells[1:, :-1] + cells[:-1, 1:] + cells[1:, 1:])
    blocks = np.stack(histograms, axis=2)
    return (blocks / np.linalg.norm(blocks, axis=3, keepdims=True).clip(min=1e-9)).ravel()
