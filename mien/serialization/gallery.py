"""gallery.json: the report's images, stored with the run so that the report needs no dataset."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from mien.serialization.json_file import read_json

THUMBNAIL_SIZE = 96


@dataclass(frozen=True)
class Gallery:
    """Base64-encoded JPEG files.

    Args:
        thumbnails: Misclassified samples, by id.
        figures: The model's own visualizations, by title.
    """

    thumbnails: dict[str, str] = field(default_factory=dict)
    figures: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read `path`. A missing file gives an empty gallery.

        Args:
            path: A run's gallery.json.

        Returns:
            The stored gallery.
        """
        stored = read_json(path)
        return cls(stored.get("thumbnails", {}), stored.get("figures", {}))

    @classmethod
    def merge(cls, galleries: Iterable[Self]) -> Self:
        """Return the union of `galleries`. Later entries replace earlier ones.

        Args:
            galleries: The galleries, in ascending precedence.

        Returns:
            A new gallery.
        """
        merged = cls()
        for gallery in galleries:
            merged.thumbnails.update(gallery.thumbnails)
            merged.figures.update(gallery.figures)
        return merged

    def decode_thumbnails(self) -> dict[str, Image.Image]:
        """Return the thumbnails as images, by sample id.

        Returns:
            An image for each thumbnail.
        """
        files = {name: io.BytesIO(base64.b64decode(text)) for name, text in self.thumbnails.items()}
        return {name: Image.open(file, formats=["JPEG"]) for name, file in files.items()}


def encode_jpeg(pixels: np.ndarray, max_size: int | None = None) -> str:
    """Return uint8 `pixels` (height, width, channels) as base64 JPEG, within any `max_size`.

    Args:
        pixels: A grayscale or RGB image.
        max_size: The maximum width and height; by default unlimited.

    Returns:
        The base64 text.
    """
    image = Image.fromarray(np.asarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    if max_size:
        image.thumbnail((max_size, max_size))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
