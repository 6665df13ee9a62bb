"""Images with Pascal VOC, COCO or YOLO boxes, for training a detector."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from mien.data.augmentation import Transforms
from mien.data.patches import DownscaledImages, PatchDataset
from mien.data.readers.boxes import read_boxes
from mien.data.sampling import BatchShard
from mien.data.source_types import BoxSource
from mien.data.table import SampleTable
from mien.datamodules.base import ImageDataModule, SplitLoader
from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.tasks import DETECTION


class ImageFileBatch(NamedTuple):
    """Entire images for evaluating a detector. They differ in size, so they are loaded lazily."""

    indices: np.ndarray
    weights: np.ndarray
    paths: list[Path]


@dataclass
class _ImageFileDataset(Dataset[ImageFileBatch]):
    table: SampleTable

    def __getitem__(self, shard: BatchShard) -> ImageFileBatch:
        paths = [self.table.samples[index].path for index in shard.indices]
        return ImageFileBatch(shard.indices, shard.weights, paths)


class FaceBoxesDataModule(ImageDataModule):
    """Square patches at random positions and scales for `fit`, and entire images otherwise."""

    modality, task = "boxes", DETECTION

    def __init__(
        self,
        size: int = 640,
        grey: bool = False,
        objects: list[str | int] | str | None = None,
        scene: int = 160,
        scenes: int = 8,
        smallest: int = 20,
        transforms: list[Any] | None = None,
        upright: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of `ImageDataModule`.

        Args:
            size: The maximum length of an image's longer edge, in training and in prediction.
            grey: Whether to convert to grayscale.
            objects: The object names that count as faces; by default all.
            scene: The training patch size in pixels.
            scenes: The number of patches per image and epoch.
            smallest: The minimum face size to learn, in pixels after downscaling.
            transforms: An albumentations pipeline for patches, with pixel-level transforms only.
            upright: The fraction of patches that are rotated by at most a quarter of `warp.rotate`.
        """
        super().__init__(Preprocessing(size, grey), dataset="voc", detector="none", **kwargs)
        is_valid = 64 <= scene <= 1024 and scene % 32 == 0
        check_option(is_valid, "data.scene", "a multiple of 32 from 64 to 1024", scene)
        check_option(scenes > 0, "data.scenes", "at least 1", scenes)
        is_valid = 8 <= smallest <= scene / 2
        check_option(is_valid, "data.smallest", f"from 8 to {scene // 2}", smallest)
        check_option(0 <= upright <= 1, "data.upright", "from 0 to 1", upright)
        refuses_unreadable = not self.uncropped_source.skip_unreadable
        check_option(
            refuses_unreadable, "data.unreadable", "'refuse' for images with boxes", "skip"
        )
        is_valid_warp = not (self.warp.shift or self.warp.erase)
        check_option(is_valid_warp, "data.warp", "without shift or erase", self.warp)
        self.objects = [objects] if isinstance(objects, str) else list(map(str, objects or []))
        self.patch_size, self.patch_count, self.min_face_size = scene, scenes, smallest
        self.upright_fraction = upright
        if transforms:
            patch_shape = Preprocessing(scene, grey).shape
            self.transforms = Transforms(transforms, patch_shape, allow_spatial=False)

    def read_samples(self, root: Path) -> SampleTable:
        return read_boxes(root, self.objects, self.layout)

    def create_source(self, **fields: Any) -> BoxSource:
        return BoxSource(**fields)

    def create_loader(self, split: str, *, is_fitting: bool) -> SplitLoader:
        table, indices = self.data.table, self.data.get_indices(split)
        if split != "train" and not is_fitting:
            return self._wrap_batches(_ImageFileDataset(table), split, indices, 0)
        downscale = partial(DownscaledImages.from_samples, table.samples, self.source.preprocessing)
        images = self.source.memoize(("images", self.source.preprocessing), downscale)
        warp, transforms = (self.warp, self.transforms) if split == "train" else (None, None)
        sizes = self.patch_count, self.patch_size, self.min_face_size
        patches = PatchDataset(
            images, table.samples, *sizes, warp, transforms, self.upright_fraction
        )
        patch_indices = indices[:, None] * self.patch_count + np.arange(self.patch_count)
        return self._wrap_batches(patches, split, patch_indices.ravel(), self.num_workers)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        # Patches have been warped already, together with their boxes.
        return batch._replace(images=batch.images.float()) if hasattr(batch, "images") else batch
