"""Grouping the frames of a fixed camera by their shared background."""

import numpy as np

from mien.data.duplicates import find_connected_components
from mien.features.descriptors import normalize_rows

_MAX_BACKGROUND_COUNT, _MIN_GROUP_SIZE, _SAMPLE_SIZE = 32, 5, 256
_EDGE_COUNT = 256  # the strongest of a background's 1,104 gradients
_MIN_EDGE_STRENGTH = 3  # in 8-bit units; a flat background identifies nothing
_MIN_CORRELATION = 0.4  # a cheap filter before the exact comparison
_TOLERANCE, _MIN_AGREEMENT = 0.25, 0.5  # portraits of two people in one studio agree less
_CHUNK_SIZE = 4096


def link_backgrounds(thumbnails: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Merge the groups whose images match the median background of the set or of a large group.

    Args:
        thumbnails: Grayscale images of shape (images, 24, 24).
        group_ids: The group id of each image.

    Returns:
        The merged group id of each image.
    """
    _, first_indices, inverse, sizes = np.unique_all(group_ids)
    count = len(group_ids)
    largest = np.argsort(-sizes, kind="stable")[:_MAX_BACKGROUND_COUNT]
    groups = [np.arange(count), *(np.flatnonzero(inverse == group) for group in largest)]
    backgrounds = [
        np.median(_compute_gradients(thumbnails[group[:: len(group) // _SAMPLE_SIZE + 1]]), axis=0)
        for group in groups
        if len(group) >= _MIN_GROUP_SIZE
    ]
    pairs = [np.column_stack([np.arange(count), first_indices[inverse]])]
    for start in range(0, count, _CHUNK_SIZE):
        gradients = _compute_gradients(thumbnails[start : start + _CHUNK_SIZE])
        directions = normalize_rows(gradients)
        for node, background in enumerate(backgrounds, count):
            is_candidate = directions @ background > _MIN_CORRELATION * np.linalg.norm(background)
            indices = np.flatnonzero(is_candidate)
            indices = indices[_measure_agreement(gradients[indices], background) >= _MIN_AGREEMENT]
            pairs.append(np.column_stack([start + indices, np.full_like(indices, node)]))
    return find_connected_components(np.concatenate(pairs), count + len(backgrounds))[:count]


def _compute_gradients(thumbnails: np.ndarray) -> np.ndarray:
    differences = (np.diff(thumbnails.astype(np.float32), axis=axis) for axis in (1, 2))
    return np.hstack([difference.reshape(len(thumbnails), -1) for difference in differences])


def _measure_agreement(gradients: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the fraction of the background's strong edges that each image has, at any exposure."""
    edges = np.argsort(np.abs(background), kind="stable")[-_EDGE_COUNT:]
    edges = edges[np.abs(background[edges]) >= _MIN_EDGE_STRENGTH]
    if not len(edges):
        return np.zeros(len(gradients))
    ratios = gradients[:, edges] / background[edges]
    gains = np.median(ratios, axis=1, keepdims=True)
    return (np.abs(ratios - gains) < _TOLERANCE * gains).sum(axis=1) / _EDGE_COUNT
