"""Per-sample extraction of the handcrafted features that are computed outside a network's graph."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mien.features.flow import compute_flow_features
from mien.features.top import compute_hog_top, compute_lbp_top

CLIP_EXTRACTORS = {
    "lbp": compute_lbp_top,
    "hog": compute_hog_top,
    "flow": lambda clip: compute_flow_features(clip).astype(np.float16),  # as cached in training
}


class FeatureSpec(NamedTuple):
    """The specification of one feature vector.

    Attributes:
        kind: "sift", or a key of `CLIP_EXTRACTORS`.
        length: The length of the vector.
        codebook: The k-means centers for "sift", or else None.
    """

    kind: str
    length: int
    codebook: np.ndarray | None = None


def extract_handcrafted_features(specs: Sequence[FeatureSpec], image: np.ndarray) -> np.ndarray:
    """Extract the features of one sample. Each extractor runs once, even for an ensemble.

    Args:
        specs: The features to extract.
        image: A preprocessed image, or a clip whose frames are stacked vertically.

    Returns:
        The concatenated feature vectors, as float32.
    """
    clip, kinds = image.reshape(-1, image.shape[1], image.shape[1]), {spec.kind for spec in specs}
    features = {kind: extract(clip) for kind, extract in CLIP_EXTRACTORS.items() if kind in kinds}
    if "sift" in kinds:
        from mien.features.sift import compute_descriptors, count_visual_words

        descriptors = compute_descriptors(image)
        count_words = partial(count_visual_words, descriptors, np.zeros(len(descriptors), int))
    vectors = [
        features[kind] if codebook is None else count_words(codebook, (1, length))[0]
        for kind, length, codebook in specs
    ]
    return np.concatenate([np.zeros(0), *vectors], dtype=np.float32)
