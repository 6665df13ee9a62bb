"""ELRCN's enriched input (Khor et al. 2018): optical flow, its magnitude and strain, and pixels."""

from itertools import pairwise

import numpy as np


def compute_optical_strain(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the per-pixel strain magnitude of the horizontal flow `u` and vertical flow `v`."""
    (u_y, u_x), (v_y, v_x) = np.gradient(u), np.gradient(v)
    return np.sqrt(u_x**2 + v_y**2 + (u_y + v_x) ** 2 / 2)


def compute_flow_features(clip: np.ndarray) -> np.ndarray:
    """Compute TV-L1 optical flow features between consecutive frames.

    Args:
        clip: Grayscale uint8 frames of shape (frames, height, width).

    Returns:
        A flattened array of shape (frames - 1, 5, height, width). The channels are horizontal
        flow, vertical flow, magnitude, strain, and the later frame scaled to [-1, 1].
    """
    from skimage.registration import optical_flow_tvl1

    features = []
    for previous, current in pairwise(clip.astype(np.float32) / 255):
        v, u = optical_flow_tvl1(previous, current)
        features.append([u, v, np.hypot(u, v), compute_optical_strain(u, v), 2 * current - 1])
    return np.array(features).ravel()
