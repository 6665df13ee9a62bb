"""Detection of duplicate images: identical, resized, recompressed, flipped or slightly cropped.

Splits depend on these clusters, and a stored run opens only on the split that it was trained on.
The algorithm therefore must not change. It uses integer values, whose sums are exact on every
machine.
"""

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_FREQUENCY_COUNT = 12  # DCT coefficients per axis
_SIGNATURE_NORM = 1024  # small enough that dot products are exact in float32
_MIN_PRODUCT = 0.9 * _SIGNATURE_NORM**2  # of two similar signatures: a cosine of 0.9
_MIN_STRICT_COSINE = 0.98  # of a pair that is compared pixel by pixel
_MAX_PIXEL_DIFFERENCE = 0.6  # in standard deviations
_MAX_CLUSTER_FRACTION = 0.02  # a larger cluster is one static scene, not duplicates
_HASH_LENGTH = 48  # coefficients per half of a signature; model files store digests of these
_ROUND_COUNT, _BLOCK_SIZE, _PLANE_COUNT = 24, 128, 24
_CHUNK_SIZE = 128 * _BLOCK_SIZE  # bounds memory


def cluster_duplicates(
    digests: np.ndarray, thumbnails: np.ndarray, *, is_strict: np.ndarray
) -> np.ndarray:
    """Cluster identical and near-duplicate images.

    Images with similar signatures are duplicates. Their thumbnails must also match pixel by pixel
    if both are marked `is_strict`, or if their cluster is very large, as with a fixed camera.

    Args:
        digests: The content hash of each image.
        thumbnails: Grayscale images of shape (images, 24, 24).
        is_strict: A mask of the images to compare pixel by pixel.

    Returns:
        The cluster id of each image.
    """
    _, distinct, inverse = np.unique(digests, return_index=True, return_inverse=True)
    signatures = [_compute_signatures(thumbnails[chunk]) for chunk in _split_chunks(distinct)]
    pairs, cosines = _find_similar_pairs(np.concatenate(signatures))
    clusters = find_connected_components(pairs, len(distinct))
    sizes = np.bincount(clusters)[clusters[pairs[:, 0]]]
    is_oversized = sizes > max(4, _MAX_CLUSTER_FRACTION * len(distinct))
    is_duplicate = ~(is_strict[distinct][pairs].all(axis=1) | is_oversized)
    for chunk in _split_chunks(np.flatnonzero(~is_duplicate & (cosines >= _MIN_STRICT_COSINE))):
        is_duplicate[chunk] = _compare_pixels(*thumbnails[distinct[pairs[chunk].T]])
    return find_connected_components(pairs[is_duplicate], len(distinct))[inverse]


def compute_perceptual_hashes(thumbnails: np.ndarray) -> list[bytes]:
    """Hash images by the signs of their low DCT frequencies, which often survive re-encoding.

    Args:
        thumbnails: Grayscale images of shape (images, 24, 24).

    Returns:
        One hash per image. It is empty if the image has few edges, or if other images share
        them, as with a fixed camera.
    """
    sample = _compute_signatures(thumbnails[:: len(thumbnails) // _BLOCK_SIZE + 1])
    references = sample.reshape(len(sample), -1).astype(np.float32)
    hashes = []
    for signatures in map(_compute_signatures, _split_chunks(thumbnails)):
        products = signatures.reshape(len(signatures), -1) @ references.T
        is_rare = np.count_nonzero(products >= _MIN_PRODUCT, axis=1) <= 2
        coarse = signatures[:, :, :_HASH_LENGTH].reshape(len(signatures), -1)
        mask = is_rare & (np.count_nonzero(coarse, axis=1) > 1.5 * _HASH_LENGTH)
        pairs = zip(np.packbits(coarse > 0, axis=1), mask, strict=True)
        hashes += [bits.tobytes() if is_distinctive else b"" for bits, is_distinctive in pairs]
    return hashes


def find_connected_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Label the connected components of an undirected graph.

    Args:
        pairs: The edges, as node indices of shape (edges, 2).
        node_count: The number of nodes.

    Returns:
        The component label of each node.
    """
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _split_chunks(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, len(array) // _CHUNK_SIZE + 1)


def _compute_signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Return weighted DCT coefficients as (images, 2, values). A flip negates the second half."""
    spectrum = dctn(thumbnails.astype(float), axes=(1, 2), norm="ortho")
    weights = np.hypot(*np.indices([_FREQUENCY_COUNT] * 2))
    edges = spectrum[:, :_FREQUENCY_COUNT, :_FREQUENCY_COUNT] * weights
    norms = np.linalg.norm(edges, axis=(1, 2), keepdims=True)
    # A flat image gets a zero signature, which matches no other.
    edges *= np.where(norms > 50, _SIGNATURE_NORM / norms.clip(min=1), 0)
    halves = np.stack([edges[:, :, 0::2], edges[:, :, 1::2]], axis=1)
    return halves.reshape(len(edges), 2, -1).round().astype(np.int16)


def _find_similar_pairs(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return enough similar pairs to connect each cluster, and their cosines."""
    count, _, width = signatures.shape
    rng = np.random.RandomState(0)  # the only generator whose stream NumPy never changes
    symmetric = signatures[:, 0].astype(np.float32)
    symmetric -= np.median(symmetric, axis=0).round()
    matches = []
    # Sorting by a random-hyperplane hash and comparing only within blocks takes about linear time.
    for _ in range(_ROUND_COUNT if count > _BLOCK_SIZE else 1):
        planes = rng.randint(-4, 5, (width, _PLANE_COUNT)).astype(np.float32)
        order = np.argsort((symmetric @ planes > 0) @ 2 ** np.arange(_PLANE_COUNT), kind="stable")
        order = np.resize(np.roll(order, rng.randint(_BLOCK_SIZE)), count + -count % _BLOCK_SIZE)
        for chunk in np.split(order, range(_CHUNK_SIZE, len(order), _CHUNK_SIZE)):
            matches.append(_match_within_blocks(signatures, chunk.reshape(-1, _BLOCK_SIZE)))
    unique_matches = np.unique(np.concatenate(matches), axis=0)
    return unique_matches[:, :2], unique_matches[:, 2] / _SIGNATURE_NORM**2


def _match_within_blocks(signatures: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Pair each image with its most similar predecessor in its block: (index, index, product)."""
    even, odd = (half.astype(np.float32) for half in np.moveaxis(signatures[blocks], 2, 0))
    products = np.abs(odd @ odd.mT)
    products += even @ even.mT
    products *= np.tri(_BLOCK_SIZE, k=-1, dtype=np.float32)
    positions = products.argmax(axis=2)
    best = np.take_along_axis(products, positions[..., None], axis=2)[..., 0].astype(np.int32)
    nearest = np.take_along_axis(blocks, positions, axis=1)
    matches = np.stack([np.minimum(blocks, nearest), np.maximum(blocks, nearest), best], axis=2)
    return matches[best >= _MIN_PRODUCT].astype(np.int32)


def _compare_pixels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether each pair of standardized thumbnails matches everywhere, flipped or not."""
    first, second = (
        (images - images.mean(axis=(1, 2), keepdims=True)) / images.std(axis=(1, 2), keepdims=True)
        for images in (first, second)
    )
    differences = [np.abs(first - view).max(axis=(1, 2)) for view in (second, second[:, :, ::-1])]
    return np.minimum(*differences) <= _MAX_PIXEL_DIFFERENCE
