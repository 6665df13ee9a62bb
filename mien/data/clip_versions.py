"""The MA-LSTM paper's offline augmentation: seven versions of each clip, made before splitting."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mien.data.augmentation import Warp
from mien.data.decoding import DecodedSamples
from mien.data.table import SampleTable
from mien.io.cache import hash_content, load_cached_arrays, open_array_writer

VERSIONS = ("original", "flipped", "left", "right", "brighter", "darker", "mixed")
_WARP = Warp(rotate=10, flip=True)


def expand_table(table: SampleTable) -> SampleTable:
    """Repeat each sample once per version.

    Args:
        table: The original clips.

    Returns:
        A table whose sample ids end in `#<version>`.
    """
    samples = [s._replace(id=f"{s.id}#{name}") for s in table.samples for name in VERSIONS]
    return replace(table, samples=samples)


def expand_decoded(decoded: DecodedSamples) -> DecodedSamples:
    """Compute and cache the augmented versions of each clip, seeded by its digest.

    Args:
        decoded: The original clips.

    Returns:
        The samples in the order of `expand_table`. Only the pixels differ between versions.
    """

    def write_pixels(directory: Path) -> None:
        shape = (len(VERSIONS) * len(decoded.pixels), *decoded.pixels.shape[1:])
        with open_array_writer(directory / "pixels.npy", shape) as write:
            for clip, digest in zip(decoded.pixels, decoded.digests, strict=True):
                write(_create_versions(clip, np.random.default_rng(abs(int(digest)))))

    pixels = load_cached_arrays("versions", hash_content(decoded.pixels), write_pixels)["pixels"]
    return DecodedSamples(pixels, *(np.repeat(array, len(VERSIONS), 0) for array in decoded[1:]))


def _create_versions(clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    brighten, darken, gain, rotation = rng.random(4)
    parameters = torch.full((len(VERSIONS), 5), 0.5)  # 0.5 is the identity warp
    parameters[[1, 6], 4] = 0  # flip
    parameters[[2, 3, 6], 0] = torch.tensor([1, 0, rotation]).float()
    gains = torch.tensor([1, 1, 1, 1, 1 + brighten / 2, 1 - darken / 2, 0.5 + gain])
    clips = torch.tensor(clip).permute(2, 0, 1).expand(len(VERSIONS), -1, -1, -1).float()
    versions = _WARP(clips, parameters) * gains.view(-1, 1, 1, 1)
    return versions.round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
