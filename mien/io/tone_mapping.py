"""Tone mapping from HDR video (ITU-R BT.2100) to the SDR images that models are trained on.

FFmpeg's scaler needs 3 s to build its own table, and either clips highlights or darkens faces.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

PQ, HLG = 16, 18  # transfer characteristics, as numbered by ITU-T H.273
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.7  # of reference white; brighter values are compressed
_DISPLAY_GAMMA = 2.4  # ITU-R BT.1886
_TABLE_SIZE = 52  # a node at every fifth 8-bit value
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def apply_tone_mapping(image: Image.Image, transfer: int) -> Image.Image:
    """Convert an RGB image whose `transfer` is PQ or HLG to SDR. Return any other unchanged."""
    return image.filter(_build_lookup_table(transfer)) if transfer in (PQ, HLG) else image


@cache
def _build_lookup_table(transfer: int) -> ImageFilter.Color3DLUT:
    """Compress highlights with one gain for all three channels, which preserves the hue."""
    nodes = np.linspace(0, 1, _TABLE_SIZE)
    signal = np.stack(np.meshgrid(nodes, nodes, nodes, indexing="ij")[::-1], axis=-1)
    nits = _decode_pq(signal) if transfer == PQ else _decode_hlg(signal)
    linear = (nits @ _BT2020_TO_BT709.T / _REFERENCE_WHITE_NITS).clip(min=0)
    excess = (linear.max(axis=-1, keepdims=True) - _KNEE).clip(min=0)
    compressed = excess / (1 + excess / (1 - _KNEE))
    linear *= (_KNEE + compressed) / (_KNEE + excess)
    return ImageFilter.Color3DLUT(_TABLE_SIZE, (linear ** (1 / _DISPLAY_GAMMA)).astype(np.float32))


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    power = signal ** (32 / 2523)
    ratio = (power - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * power)
    return 10_000 * ratio ** (8192 / 1305)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    logarithmic = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, logarithmic)
    return _HLG_PEAK_NITS * scene * (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2
