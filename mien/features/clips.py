"""Cached extraction of handcrafted features for all clips of a dataset."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mien.io.cache import hash_content, load_cached_arrays, open_array_writer

type Extractor = Callable[[np.ndarray], np.ndarray]


def compute_clip_features(
    extractor: Extractor, clips: np.ndarray, length: int, dtype: type = np.float32
) -> np.ndarray:
    """Extract a feature vector from each clip, or load the vectors from the cache.

    Args:
        extractor: Maps a clip of shape (frames, size, size) to a vector. Its `__name__` is part
            of the cache key.
        clips: Grayscale clips of shape (samples, frames * size, size, 1).
        length: The length of each vector.
        dtype: The type in which the vectors are stored.

    Returns:
        A memory-mapped array of shape (samples, length).
    """

    def build(directory: Path) -> None:
        with open_array_writer(directory / "array.npy", (len(clips), length), dtype) as write:
            for clip in tqdm(clips, extractor.__name__, leave=False, disable=None):
                write(extractor(clip.reshape(-1, clips.shape[2], clips.shape[2])))

    return load_cached_arrays(extractor.__name__, hash_content(clips), build)["array"]
