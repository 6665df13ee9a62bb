"""Facial expression in still images: FER2013, FER+, CK+, JAFFE, class directories and manifests."""

from typing import Any

from mien.datamodules.base import ImageDataModule
from mien.io.images import Preprocessing


class ExpressionDataModule(ImageDataModule):
    """Face images, resized to a square. They should be face crops, unless a detector is set."""

    def __init__(self, size: int = 48, grey: bool = True, **kwargs: Any) -> None:
        """`kwargs` are those of `ImageDataModule`.

        Args:
            size: The image size in pixels.
            grey: Whether to convert to grayscale.
        """
        super().__init__(Preprocessing(size, grey), **kwargs)
