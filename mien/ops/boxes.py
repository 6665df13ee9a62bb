"""Bounding box operations. A box is an array row that starts with x1, y1, x2, y2."""

from collections.abc import Callable

import numpy as np

type OverlapTest = Callable[[np.ndarray, np.ndarray], np.ndarray]
MAX_FACE_COUNT = 1000  # per image


def _multiply_extents(extents: np.ndarray) -> np.ndarray:
    extents = np.maximum(extents, 0)  # several times faster than `clip` and `prod` on few boxes
    return extents[..., 0] * extents[..., 1]


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the area of each of `boxes`, or 0 if its corners are inverted."""
    return _multiply_extents(boxes[..., 2:4] - boxes[..., :2])


def compute_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the square root of the area of each of `boxes`."""
    return np.sqrt(compute_areas(boxes))


def compute_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the (x, y) center of each of `boxes`."""
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def _compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:4], second[:, 2:4])
    return _multiply_extents(bottom_right - top_left)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the pairwise intersection over union, of shape (len(first), len(second))."""
    intersections = _compute_intersections(first, second)
    unions = compute_areas(first)[:, None] + compute_areas(second) - intersections
    return intersections / unions.clip(min=1e-9)


def compute_intersection_over_min(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Like `compute_iou`, but divide by the smaller area, which gives 1 for nested boxes."""
    min_areas = np.minimum(compute_areas(first)[:, None], compute_areas(second))
    return _compute_intersections(first, second) / min_areas.clip(min=1e-9)


def compare_positions(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairwise center distances in box sizes, and the absolute log size ratios."""
    first_sizes, second_sizes = compute_sizes(first)[:, None], compute_sizes(second)
    distances = np.linalg.norm(compute_centers(first)[:, None] - compute_centers(second), axis=2)
    return distances * 2 / (first_sizes + second_sizes), np.abs(np.log(second_sizes / first_sizes))


def compute_duplicate_matrix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return for each pair of boxes whether they overlap or nest enough to cover the same face."""
    intersections = _compute_intersections(first, second)
    first_areas, second_areas = compute_areas(first)[:, None], compute_areas(second)
    is_nested = intersections >= 0.7 * np.minimum(first_areas, second_areas)
    is_overlapping = intersections >= 0.35 * (first_areas + second_areas - intersections)
    return (is_nested | is_overlapping) & (intersections > 0)


def find_duplicate_boxes(references: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return a mask of the `boxes` that cover the same face as any of `references`."""
    return np.logical_or.reduce(compute_duplicate_matrix(references, boxes))


def apply_nms(boxes: np.ndarray, is_suppressed: OverlapTest, max_count: int) -> np.ndarray:
    """Apply greedy non-maximum suppression.

    Args:
        boxes: Rows whose fifth value is a confidence score.
        is_suppressed: Given the selected box as a one-row array and the remaining boxes, returns
            a mask of those to discard.
        max_count: The maximum number of boxes to select.

    Returns:
        The selected rows as float32, in descending order of confidence.
    """
    remaining, selected = np.argsort(-boxes[:, 4], kind="stable"), list[int]()
    while len(remaining) and len(selected) < max_count:
        selected.append(remaining[0])
        if len(remaining := remaining[1:]):
            remaining = remaining[~is_suppressed(boxes[selected[-1:]], boxes[remaining])]
    return boxes[selected].astype(np.float32)


def remove_duplicate_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return the highest-confidence box of each face in `boxes`, up to `MAX_FACE_COUNT`."""
    return apply_nms(boxes, find_duplicate_boxes, MAX_FACE_COUNT)
