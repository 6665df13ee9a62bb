"""Emotion in entire images: FI (LDDEFC), ArtPhoto, IAPS, class directories and manifests."""

from typing import Any

from mien.data.source_types import SceneSource
from mien.datamodules.base import ImageDataModule
from mien.errors import MienError
from mien.io.images import Preprocessing


class ImageEmotionDataModule(ImageDataModule):
    """Scenes, resized to a square."""

    has_scenes = True

    def __init__(
        self, size: int | None = 224, grey: bool = False, crop: bool = False, **kwargs: Any
    ) -> None:
        """`kwargs` are those of `ImageDataModule`.

        Args:
            size: The image size in pixels. In a config, null is the size of `model.backbone`.
            grey: Whether to convert to grayscale.
            crop: Whether to center-crop, instead of changing the aspect ratio.
        """
        if size is None:
            raise MienError("data.size is null, which needs a config with a model.backbone")
        super().__init__(Preprocessing(size, grey, crop), **kwargs)

    def create_source(self, **fields: Any) -> SceneSource:
        return SceneSource(**fields)
