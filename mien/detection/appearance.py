"""What a tracked face looks like: a cheap signature for every frame, and a descriptor for identity.

Neither is specific to human faces, and neither leaves the tracker of one video.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from mien.detection.cropping import crop_square
from mien.features import descriptors
from mien.ops.boxes import compute_centers, compute_sizes

_GRID_SIZE, _SAMPLES_PER_CELL = 8, 4
_DESCRIPTOR_MARGIN = 0.2  # more would include background, which changes as a subject moves
_COLOR_WEIGHT, _GRAY_WEIGHT = 0.5, 0.2  # of the histograms; in gray they tell few subjects apart


def compute_signatures(luma: np.ndarray, boxes: np.ndarray, size: int = _GRID_SIZE) -> np.ndarray:
    """Sample a tiny thumbnail of each box, at a cost that does not depend on the box size.

    Args:
        luma: A grayscale frame, shaped (height, width).
        boxes: Rows that start with x1, y1, x2, y2.
        size: The width and height of a thumbnail.

    Returns:
        The flattened thumbnails, each minus its mean.
    """
    steps = (np.arange(size * _SAMPLES_PER_CELL) + 0.5) / (size * _SAMPLES_PER_CELL)
    positions = (boxes[:, :2, None] + (boxes[:, 2:4] - boxes[:, :2])[..., None] * steps).astype(int)
    indices = positions[:, 1, :, None] * luma.shape[1] + positions[:, 0, None, :]
    samples = luma.take(indices, mode="clip").astype(np.float32)
    rows = samples.reshape(len(boxes), size, _SAMPLES_PER_CELL, len(steps)).sum(axis=2)
    cells = rows.reshape(len(boxes), size * size, _SAMPLES_PER_CELL).sum(axis=2)
    return (cells - cells.sum(axis=1, keepdims=True) / size**2) / _SAMPLES_PER_CELL**2


def compare_signatures(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return 1 minus the correlation of corresponding rows of `first` and `second`."""
    norms = np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
    return 1 - np.vecdot(first, second) / (norms + 1e-6)


def compute_descriptors(pixels: np.ndarray, boxes: Sequence[np.ndarray]) -> np.ndarray:
    """Describe each face by its color histograms and its grayscale embedding.

    Args:
        pixels: The frame in RGB.
        boxes: At least one detection.

    Returns:
        A unit vector per face. 1 minus the dot product of two is their distance.
    """
    previews = np.stack([_create_preview(pixels, box) for box in boxes])
    colors = descriptors.normalize_rows(descriptors.compute_color_histograms(previews))
    embeddings = descriptors.normalize_rows(descriptors.compute_embeddings(previews))
    is_gray = np.ptp(previews, axis=3).mean(axis=(1, 2)) < 2
    weights = np.where(is_gray, _GRAY_WEIGHT, _COLOR_WEIGHT)[:, None]
    return np.hstack([colors * np.sqrt(weights), embeddings * np.sqrt(1 - weights)])


def _create_preview(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Convert only the face's surroundings to an image, and subsample those of a large face."""
    size = float(compute_sizes(box))
    center, step = compute_centers(box), max(1, int(size / descriptors.PREVIEW_SIZE / 2))
    left, top, right, bottom = np.r_[center - size, center + size + 1].clip(min=0).astype(int)
    image = Image.fromarray(pixels[top:bottom:step, left:right:step])
    local_box = (box[:4] - [left, top, left, top]) / step
    return descriptors.create_preview(
        crop_square(image, local_box, _DESCRIPTOR_MARGIN, roll=box[5])
    )
