"""Approximate nearest neighbors by dot product, in about linear time."""

from collections.abc import Iterator

import numpy as np

_MAX_EXACT_COUNT, _LEAF_SIZE, _TREE_COUNT = 4096, 512, 8


def find_neighbors(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the most similar other vectors of each vector.

    The search is exact for up to 4,096 vectors. Above that, it compares only the vectors that
    share a leaf of a random-projection tree.

    Args:
        vectors: A matrix with one vector per row.
        count: The number of neighbors, which is capped at `len(vectors) - 1`.

    Returns:
        The neighbors' indices and their dot products, each of shape (vectors, count), best first.
    """
    indices, count = np.arange(len(vectors)), min(count, len(vectors) - 1)
    rng = np.random.RandomState(0)  # the only generator whose stream NumPy never changes
    tree_count = 1 if len(vectors) <= _MAX_EXACT_COUNT else _TREE_COUNT
    neighbors = np.empty((len(vectors), tree_count, count), np.int32)
    similarities = np.empty(neighbors.shape, np.float32)
    for tree in range(tree_count):
        for leaf in _generate_leaves(vectors, indices, rng) if tree_count > 1 else [indices]:
            products = (members := vectors[leaf]) @ members.T
            np.fill_diagonal(products, -np.inf)
            best = np.argpartition(products, -count, axis=1)[:, len(leaf) - count :]
            neighbors[leaf, tree] = leaf[best]
            similarities[leaf, tree] = np.take_along_axis(products, best, axis=1)
    chunks = (slice(start, start + _MAX_EXACT_COUNT) for start in indices[::_MAX_EXACT_COUNT])
    merged = [_merge_trees(neighbors[chunk], similarities[chunk]) for chunk in chunks]
    neighbors, similarities = map(np.concatenate, zip(*merged, strict=True))
    return neighbors, similarities


def _generate_leaves(
    vectors: np.ndarray, indices: np.ndarray, rng: np.random.RandomState
) -> Iterator[np.ndarray]:
    if len(indices) <= _LEAF_SIZE:
        yield indices
        return
    first, second = vectors[indices[rng.randint(len(indices), size=2)]]
    order = np.argsort(vectors[indices] @ (first - second), kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _generate_leaves(vectors, half, rng)


def _merge_trees(neighbors: np.ndarray, similarities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reduce (vectors, trees, count) candidates to the best `count` distinct ones per vector."""
    length, _, count = neighbors.shape
    order = np.argsort(neighbors.reshape(length, -1), axis=1, kind="stable")
    neighbors = np.take_along_axis(neighbors.reshape(length, -1), order, 1)
    similarities = np.take_along_axis(similarities.reshape(length, -1), order, 1)
    similarities[:, 1:][neighbors[:, 1:] == neighbors[:, :-1]] = -np.inf
    best = np.argsort(-similarities, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(neighbors, best, 1), np.take_along_axis(similarities, best, 1)
