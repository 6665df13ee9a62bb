"""A bag of visual words: SIFT descriptors, a k-means codebook, and histograms of its centers."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from mien.io.cache import hash_content, load_cached_array, load_cached_arrays

DESCRIPTOR_LENGTH = 128
_PREVIEW_SIZE = 144  # pixels
_CHUNK_SIZE = 4096  # descriptors matched at a time, to bound memory

log = logging.getLogger(__name__)


def _run_sift(image: np.ndarray) -> tuple[Any, np.ndarray | None]:
    """Return the keypoints and descriptors from OpenCV's SIFT, with its default parameters."""
    import cv2

    grayscale = image if image.shape[2] == 1 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.SIFT.create().detectAndCompute(grayscale, None)


def draw_keypoints(images: np.ndarray) -> np.ndarray:
    """Return `images` tiled horizontally in RGB, with a circle around each keypoint."""
    previews = []
    for image in images:
        preview = Image.fromarray(image.squeeze()).convert("RGB").resize((_PREVIEW_SIZE,) * 2)
        draw, scale = ImageDraw.Draw(preview), _PREVIEW_SIZE / len(image)
        for keypoint in _run_sift(image)[0]:
            center = [scale * (coordinate + 0.5) for coordinate in keypoint.pt]
            draw.circle(center, scale * keypoint.size / 2, outline="orange", width=2)
        previews.append(np.asarray(preview))
    return np.hstack(previews)


def compute_descriptors(image: np.ndarray) -> np.ndarray:
    """Compute the SIFT descriptors of one image.

    Args:
        image: A uint8 array of shape (height, width, channels).

    Returns:
        A uint8 array of shape (keypoints, 128). OpenCV's floats are integers from 0 to 255.
    """
    if (descriptors := _run_sift(image)[1]) is None:
        return np.empty((0, DESCRIPTOR_LENGTH), np.uint8)
    return descriptors.astype(np.uint8)


def _load_descriptors(images: np.ndarray, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the cached descriptors of all `images`, and the image index of each descriptor."""

    def build(directory: Path) -> None:
        with ThreadPoolExecutor() as pool:
            results = pool.map(compute_descriptors, np.asarray(images))
            descriptors = list(tqdm(results, "SIFT", len(images), leave=False, disable=None))
        image_indices = np.repeat(np.arange(len(images)), list(map(len, descriptors)))
        np.save(directory / "descriptors.npy", np.concatenate(descriptors))
        np.save(directory / "owners.npy", image_indices)  # the name in existing cache entries

    arrays = load_cached_arrays("sift", key, build)
    return arrays["descriptors"], arrays["owners"]


def _normalize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    vectors = descriptors.astype(np.float32)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(min=1e-12)[:, None]
    return vectors


def find_nearest_centers(vectors: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `centers` to each of `vectors`, by Euclidean distance."""
    centers = centers.astype(np.float64)  # so that near ties do not depend on the batch
    return (vectors @ centers.T - (centers**2).sum(axis=1) / 2).argmax(axis=1)


def count_visual_words(
    descriptors: np.ndarray, image_indices: np.ndarray, centers: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Count each image's descriptors by their nearest codebook center.

    Args:
        descriptors: SIFT descriptors of shape (keypoints, 128).
        image_indices: The image index of each descriptor.
        centers: The codebook, which may be empty.
        shape: The number of images and the number of bins. Bins without a center stay zero.

    Returns:
        The int16 counts, of shape `shape`.
    """
    counts = np.zeros(shape, np.int16)
    if len(centers):
        for start in range(0, len(descriptors), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            bins = find_nearest_centers(_normalize_descriptors(descriptors[chunk]), centers)
            np.add.at(counts, (image_indices[chunk], bins), 1)
    return counts


def fit_codebook(images: np.ndarray, train_indices: np.ndarray, size: int) -> np.ndarray:
    """Cluster the training descriptors by k-means, with seeded k-means++ initialization.

    Args:
        images: A uint8 array of shape (samples, height, width, channels).
        train_indices: The training images. No other image affects the result.
        size: The maximum number of centers.

    Returns:
        The cached centers, or the normalized descriptors if there are no more than `size`.
    """
    key = hash_content(images)
    descriptors, image_indices = _load_descriptors(images, key)
    empty_fraction = 1 - np.isin(train_indices, image_indices).mean()
    log.info("SIFT: %.1f%% of the training images have no keypoint", 100 * empty_fraction)

    def fit_kmeans() -> np.ndarray:
        vectors = _normalize_descriptors(descriptors[np.isin(image_indices, train_indices)])
        if len(vectors) <= size:
            return vectors
        from sklearn.cluster import MiniBatchKMeans

        kmeans = MiniBatchKMeans(
            size, batch_size=4096, n_init=1, compute_labels=False, random_state=0
        )
        return kmeans.fit(vectors).cluster_centers_

    return load_cached_array("codebook", hash_content(key, train_indices, size), fit_kmeans)


def compute_histograms(images: np.ndarray, centers: np.ndarray, bin_count: int) -> np.ndarray:
    """Compute the visual word histogram of each image, or load the histograms from the cache.

    Args:
        images: A uint8 array of shape (samples, height, width, channels).
        centers: The codebook from `fit_codebook`.
        bin_count: The length of each histogram, at least `len(centers)`.

    Returns:
        The int16 counts, of shape (samples, bin_count).
    """
    key, shape = hash_content(images), (len(images), bin_count)

    def compute_counts() -> np.ndarray:
        return count_visual_words(*_load_descriptors(images, key), centers, shape)

    return load_cached_array("histograms", hash_content(key, centers, bin_count), compute_counts)
