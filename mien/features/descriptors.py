"""The descriptors for finding related images: a learned embedding and a color histogram."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from mien.pretrained import EMBEDDER_PATH

if TYPE_CHECKING:
    from mien.io.onnx_session import InferenceSession

PREVIEW_SIZE, EMBEDDING_SIZE = 32, 64
_EMBEDDING_SCALE = 255  # of the stored int8 values; the rare component above 0.5 is clipped
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_LUMA_BINS, _CHROMA_BINS, _BAND_COUNT = 4, 9, 2
_CHROMA_STEP = 9  # per bin, in 8-bit units; skin tones differ by about this much


def create_preview(image: Image.Image) -> np.ndarray:
    """Downscale an image to the input of the descriptors.

    Args:
        image: An image of any size.

    Returns:
        uint8 RGB pixels of shape (`PREVIEW_SIZE`, `PREVIEW_SIZE`, 3).
    """
    return np.asarray(image.resize((PREVIEW_SIZE,) * 2, Image.Resampling.BILINEAR).convert("RGB"))


def compute_embeddings(previews: np.ndarray) -> np.ndarray:
    """Compute embeddings that are nearly invariant to rotation, cropping, flipping and color.

    Args:
        previews: Stacked results of `create_preview`.

    Returns:
        int8 vectors of shape (images, `EMBEDDING_SIZE`).
    """
    vectors = _load_embedder()(previews @ _LUMA_WEIGHTS)
    return (vectors * _EMBEDDING_SCALE).round().clip(-127, 127).astype(np.int8)


def compute_color_histograms(previews: np.ndarray) -> np.ndarray:
    """Compute YCbCr histograms of the top and bottom half of each image.

    Args:
        previews: Stacked results of `create_preview`.

    Returns:
        The scaled square roots of the counts, as uint8 of shape (images, bins).
    """
    bin_count = _BAND_COUNT * _LUMA_BINS * _CHROMA_BINS**2
    bands = (np.arange(PREVIEW_SIZE) * _BAND_COUNT // PREVIEW_SIZE)[:, None]
    pixels = previews.astype(np.float32)
    luma = pixels @ _LUMA_WEIGHTS
    bins = bands * _LUMA_BINS + (luma * (_LUMA_BINS / 256)).astype(np.int32)
    for channel, gain in ((2, 0.564), (0, 0.713)):
        chroma = (pixels[..., channel] - luma) * (gain / _CHROMA_STEP) + _CHROMA_BINS / 2
        bins = bins * _CHROMA_BINS + chroma.clip(0, _CHROMA_BINS - 1).astype(np.int32)
    bins += bin_count * np.arange(len(pixels))[:, None, None]
    counts = np.bincount(bins.ravel(), minlength=len(pixels) * bin_count)
    return (10 * np.sqrt(counts)).reshape(len(pixels), -1).astype(np.uint8)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of a matrix to unit L2 norm.

    Args:
        vectors: A matrix of any numeric dtype.

    Returns:
        A float32 matrix, in which zero rows stay zero.
    """
    vectors = vectors.astype(np.float32, copy=False)
    return vectors / np.sqrt(np.vecdot(vectors, vectors)).clip(min=1e-9)[:, None]


@cache
def _load_embedder() -> "InferenceSession":
    from mien.io.onnx_session import InferenceSession

    return InferenceSession(EMBEDDER_PATH.read_bytes(), EMBEDDER_PATH)
