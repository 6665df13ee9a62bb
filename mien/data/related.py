"""Inference of groups of related images: variants of one image, one recording, one photo session.

No single similarity threshold separates related from unrelated images, so there are three rules:

1. A pair is linked if its similarity is high, or far above that of either image's other neighbors.
2. If most images have a group, a much smaller group is a fragment and joins its nearest group.
3. If few groups remain, two of them merge when an image is about equally similar to both.
"""

from math import log2
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array

from mien.data.duplicates import find_connected_components
from mien.data.neighbors import find_neighbors
from mien.features.descriptors import normalize_rows

_VARIANT_SIMILARITY, _DUPLICATE_SIMILARITY = 0.88, 0.94
# Chance similarities rise with the number of groups compared, so this threshold does too.
_SESSION_SIMILARITY, _SESSION_INCREASE_PER_DOUBLING, _SESSION_BASE_COUNT = 0.75, 0.025, 256
_MIN_MARGIN, _MIN_SIMILARITY = 0.5, 0.6  # a pair that is linked by its margin needs both
_MAX_GROUP_FRACTION, _MAX_MARGIN_GROUP_FRACTION, _FRAGMENT_FRACTION = 0.5, 0.15, 0.04
_SAME_VIEW_SIMILARITY = 0.985  # such a pair is linked regardless of the size of its group
# With few groups, one misassigned image would leak a large part of the test split into training.
_MAX_VERIFIED_COUNT, _MAX_AMBIGUOUS_FRACTION = 32, 0.3
_MIN_GAP, _VARIANT_GAP = 0.1, 0.2  # a clear variant is not ambiguous, regardless of its colors
_MATCH_SIMILARITY, _MATCH_MARGIN = 0.9, 0.75  # to a model's training image
_NEIGHBOR_COUNT, _MAX_ROUND_COUNT = 10, 4
_COLOR_COMPONENT_COUNT, _MATCH_CHUNK_SIZE = 64, 256
_SAMPLE_SIZE = 1024  # images used to estimate statistics of the set


class _Neighbors(NamedTuple):
    indices: np.ndarray
    similarities: np.ndarray

    def select_pairs(self, mask: np.ndarray) -> np.ndarray:
        """Return the (index, neighbor index) pairs where `mask` is true."""
        return np.column_stack([np.nonzero(mask)[0], self.indices[mask]])

    def compute_margins(self) -> np.ndarray:
        """Rescale the similarities to 0 at the last neighbor's similarity and 1 at identity."""
        last = self.similarities[:, -1]
        baseline = (last[:, None] + last[self.indices]) / 2
        return (self.similarities - baseline) / (1 - baseline).clip(min=1e-6)


def find_duplicate_groups(embeddings: np.ndarray) -> np.ndarray:
    """Group only the images that are almost certainly variants of one image.

    Args:
        embeddings: The result of `compute_embeddings`.

    Returns:
        The group id of each image.
    """
    vectors = normalize_rows(embeddings)
    neighbors = _Neighbors(*find_neighbors(vectors, _NEIGHBOR_COUNT))
    is_duplicate = neighbors.similarities >= _adjust_threshold(_DUPLICATE_SIMILARITY, vectors)
    return find_connected_components(neighbors.select_pairs(is_duplicate), len(vectors))


def infer_groups(embeddings: np.ndarray, histograms: np.ndarray) -> np.ndarray:
    """Group related images, favoring recall over precision.

    Args:
        embeddings: The result of `compute_embeddings`.
        histograms: The result of `compute_color_histograms`.

    Returns:
        The group id of each image.
    """
    vectors = normalize_rows(embeddings)
    session_vectors = _compute_session_vectors(vectors, histograms)
    thresholds = [_adjust_threshold(t, vectors) for t in (_VARIANT_SIMILARITY, _MIN_SIMILARITY)]
    groups, group_ids = DisjointSet(range(len(vectors))), np.arange(len(vectors))
    for round_index in range(_MAX_ROUND_COUNT):
        _, first_indices, inverse, sizes = np.unique_all(group_ids)
        if len(sizes) < 2 or (round_index and not is_clustered(group_ids)):
            break
        spaces = [session_vectors, vectors]
        if round_index:  # later rounds compare group centroids
            spaces = [normalize_rows(_sum_groups(space, inverse)) for space in spaces]
        sessions, variants = (_Neighbors(*find_neighbors(s, _NEIGHBOR_COUNT)) for s in spaces)
        if not round_index:
            is_same_view = variants.similarities >= _SAME_VIEW_SIMILARITY
            for pair in variants.select_pairs(is_same_view).tolist():
                groups.merge(*pair)
        doublings = max(0, log2(len(sizes) / _SESSION_BASE_COUNT))
        session_threshold = _SESSION_SIMILARITY + _SESSION_INCREASE_PER_DOUBLING * doublings
        _link_neighbors(groups, first_indices, sessions, session_threshold, _MIN_SIMILARITY)
        _link_neighbors(groups, first_indices, variants, *thresholds)
        if round_index:
            new_sizes = np.array([groups.subset_size(index) for index in first_indices.tolist()])
            pairs, margins = _find_best_pairs(sessions, variants)
            fragments = np.flatnonzero(2 * new_sizes <= np.median(sizes[inverse]))
            pairs, margins = first_indices[pairs[fragments]], margins[fragments]
            _merge_pairs(groups, pairs, margins, _MAX_GROUP_FRACTION)
        group_ids = np.array([groups[index] for index in range(len(vectors))])
    if is_clustered(group_ids) and len(set(group_ids)) <= _MAX_VERIFIED_COUNT:
        pairs, gaps = _find_ambiguous_pairs(session_vectors, vectors, group_ids)
        _merge_pairs(groups, pairs, -gaps, _MAX_AMBIGUOUS_FRACTION)
    return np.array([groups[index] for index in range(len(vectors))])


def find_matches(embeddings: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Find the images that are almost certainly variants of a reference image.

    Args:
        embeddings: The embeddings of the query images.
        references: The embeddings of the reference images.

    Returns:
        A mask with one element per query image.
    """
    vectors, references = normalize_rows(embeddings), normalize_rows(references)
    threshold = max(_adjust_threshold(_MATCH_SIMILARITY, v) for v in (vectors, references))
    matches, rank = [], min(_NEIGHBOR_COUNT, len(references))
    for chunk in np.array_split(vectors, len(vectors) // _MATCH_CHUNK_SIZE + 1):
        products = chunk @ references.T
        is_match = (best := products.max(axis=1)) >= threshold
        baseline = np.partition(products[is_match], -rank, axis=1)[:, -rank]
        is_match[is_match] = best[is_match] - baseline >= _MATCH_MARGIN * (1 - baseline)
        matches.append(is_match)
    return np.concatenate(matches)


def is_clustered(group_ids: np.ndarray) -> bool:
    """Test whether most images share their group with another image.

    Args:
        group_ids: The group id of each image.

    Returns:
        Whether the median image is in a group of at least two.
    """
    _, _, inverse, sizes = np.unique_all(group_ids)
    return bool(np.median(sizes[inverse]) >= 2)


def _adjust_threshold(threshold: float, vectors: np.ndarray) -> float:
    """Raise a threshold by the set's median similarity, which a shared background makes high."""
    sample = vectors[:: len(vectors) // _SAMPLE_SIZE + 1]
    baseline = max(0.0, float(np.median(sample @ sample.T)))
    return baseline + threshold * (1 - baseline)


def _link_neighbors(
    groups: DisjointSet, nodes: np.ndarray, neighbors: _Neighbors, threshold: float, minimum: float
) -> None:
    """Link the pairs above `threshold`, then those above `minimum` with a sufficient margin."""
    similarities = neighbors.similarities
    is_similar = similarities >= threshold
    has_margin = (similarities >= minimum) & (neighbors.compute_margins() >= _MIN_MARGIN)
    for mask, limit in (is_similar, _MAX_GROUP_FRACTION), (has_margin, _MAX_MARGIN_GROUP_FRACTION):
        _merge_pairs(groups, nodes[neighbors.select_pairs(mask)], similarities[mask], limit)


def _compute_session_vectors(embeddings: np.ndarray, histograms: np.ndarray) -> np.ndarray:
    """Concatenate the embeddings with the principal components of the color histograms."""
    sample = normalize_rows(histograms[:: len(histograms) // _SAMPLE_SIZE + 1])
    # Centering removes a shared background, and leaves what distinguishes the subjects.
    color_mean, embedding_mean = sample.mean(axis=0), embeddings.mean(axis=0)
    centered = normalize_rows(sample - color_mean)
    basis = np.linalg.eigh(centered.T @ centered)[1][:, -_COLOR_COMPONENT_COUNT:]
    vectors = np.empty((len(embeddings), embeddings.shape[1] + basis.shape[1]), np.float32)
    for indices in np.array_split(np.arange(len(vectors)), len(vectors) // _SAMPLE_SIZE + 1):
        colors = normalize_rows(normalize_rows(histograms[indices]) - color_mean) @ basis
        shapes = normalize_rows(embeddings[indices] - embedding_mean)
        vectors[indices] = normalize_rows(np.hstack([shapes, colors]))
    return vectors


def _find_best_pairs(*searches: _Neighbors) -> tuple[np.ndarray, np.ndarray]:
    """Pair each vector with its nearest neighbor from the search with the largest margin."""
    margins = np.array([search.compute_margins()[:, 0] for search in searches])
    nearest = np.choose(margins.argmax(axis=0), [search.indices[:, 0] for search in searches])
    return np.column_stack([np.arange(len(nearest)), nearest]), margins.max(axis=0)


def _find_ambiguous_pairs(
    session_vectors: np.ndarray, vectors: np.ndarray, group_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each image with another group that is about as similar as its own, with the gap."""
    _, first_indices, inverse, sizes = np.unique_all(group_ids)
    gaps, nearest_groups = _compute_gaps(session_vectors, inverse)
    is_variant = _compute_gaps(vectors, inverse)[0] >= _VARIANT_GAP
    indices = np.flatnonzero((gaps < _MIN_GAP) & (sizes[inverse] > 1) & ~is_variant)
    return np.column_stack([indices, first_indices[nearest_groups[indices]]]), gaps[indices]


def _compute_gaps(vectors: np.ndarray, group_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the within-group minus the best other-group similarity, and that other group."""
    sums = _sum_groups(vectors, group_indices)
    similarities = vectors @ normalize_rows(sums).T
    similarities[np.arange(len(vectors)), group_indices] = -np.inf
    within_group = np.vecdot(vectors, normalize_rows(sums[group_indices] - vectors))
    return within_group - similarities.max(axis=1), similarities.argmax(axis=1)


def _sum_groups(vectors: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    count = len(vectors)
    return csr_array((np.ones(count, np.float32), (group_indices, np.arange(count)))) @ vectors


def _merge_pairs(
    groups: DisjointSet, pairs: np.ndarray, priorities: np.ndarray, max_fraction: float
) -> None:
    """Merge in order of priority, except two large groups that would exceed `max_fraction`."""
    for first, second in pairs[np.argsort(-priorities, kind="stable")].tolist():
        sizes = groups.subset_size(first), groups.subset_size(second)
        is_fragment = min(sizes) <= max(1, _FRAGMENT_FRACTION * len(groups))
        if is_fragment or sum(sizes) <= max_fraction * len(groups):
            groups.merge(first, second)
