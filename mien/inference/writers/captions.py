"""Placing the captions of an annotated image, so that they cover no face and no other caption."""

from itertools import product

import numpy as np

from mien.ops.boxes import compute_areas, compute_intersection_over_min

_MAX_DISTANCE = 6  # from the face, in caption heights
_MAX_INSIDE_FRACTION = 0.2  # of a box that leaves no room outside it, as for a whole image


def place_caption(
    size: tuple[int, int], box: np.ndarray, obstacles: np.ndarray, image_size: tuple[int, int]
) -> np.ndarray | None:
    """Find the free position nearest to a face, preferring the one above it.

    Args:
        size: The caption's width and height.
        box: The corners of its face.
        obstacles: The corners of all faces, including `box`, and of the captions placed so far.
        image_size: The width and height of the image.

    Returns:
        The caption's corners, or None if there is no room.
    """
    (width, height), (left, top, right, bottom) = size, box
    origins: list[tuple[float, ...]] = []
    for gap in np.arange(_MAX_DISTANCE) * height + 1:
        origins += product((left, right - width), (top - height - gap, bottom + gap))
        origins += product((right + gap, left - width - gap), (top, bottom - height))
    limits = np.subtract(image_size, size).clip(min=0)
    corners = np.clip([*origins, (left, top)], 0, limits)
    candidates = np.hstack([corners, corners + size])
    covered_counts = (compute_intersection_over_min(candidates, obstacles) > 0).sum(axis=1)
    if width * height <= _MAX_INSIDE_FRACTION * compute_areas(box):
        covered_counts[-1] -= 1
    return None if covered_counts.all() else candidates[covered_counts.argmin()]
