"""Training data for detectors: square patches, cropped at random scales from annotated images."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from mien.data.augmentation import Transforms, Warp
from mien.data.decoding import map_samples
from mien.data.sampling import BatchShard
from mien.data.table import Sample
from mien.io.cache import get_array_path, hash_content, hash_file, load_cached_arrays
from mien.io.images import Preprocessing, read_image
from mien.ops.boxes import compute_areas, compute_centers, compute_sizes

_FACE_PROBABILITY = 0.75  # that a patch is centered near a face, rather than at a random point
_MAX_ZOOM = 3
_MAX_TILE_COUNT = 2  # per axis, for an image that is smaller than the patch


class PatchBatch(NamedTuple):
    """One device's batch of patches.

    Attributes:
        weights: Loss weights, as in `Batch`.
        images: Pixels from 0 to 255, of shape (batch, channels, size, size).
        boxes: (x1, y1, x2, y2, is_ignored) of shape (batch, boxes, 5), padded with zeros. An
            ignored box counts neither as a miss nor as a false positive.
        rolls: The clockwise rotation of each patch, in radians.
    """

    weights: Tensor
    images: Tensor
    boxes: Tensor
    rolls: Tensor


@dataclass(frozen=True)
class DownscaledImages:
    """Full images at the detector's input scale, concatenated in one cache file.

    Attributes:
        path: The pixel file. A worker process memory-maps it instead of receiving a copy.
        layouts: The byte offset, height, width, channel count and original width of each image.
    """

    path: Path
    layouts: np.ndarray

    @classmethod
    def from_samples(cls, samples: list[Sample], preprocessing: Preprocessing) -> Self:
        """Downscale the samples' images, or load them from the cache.

        Args:
            samples: Samples whose images are files.
            preprocessing: The maximum size and the color mode.

        Returns:
            The images, in the order of `samples`.
        """

        def downscale_image(sample: Sample) -> tuple[np.ndarray, int]:
            image = read_image(sample.path)
            return preprocessing.fit_within_size(image), image.width

        def write_arrays(directory: Path) -> None:
            layouts, path = [], directory / "pixels"
            with path.open("wb") as file, map_samples(downscale_image, samples) as images:
                for pixels, original_width in images:
                    layouts.append([file.tell(), *pixels.shape, original_width])
                    file.write(pixels.tobytes())
            np.save(directory / "layouts.npy", layouts)

        key = hash_content([hash_file(sample.path) for sample in samples], preprocessing)
        layouts = load_cached_arrays("shrunk", key, write_arrays)["layouts"]
        return cls(get_array_path(layouts).with_name("pixels"), np.array(layouts))

    def __getitem__(self, index: int) -> tuple[np.ndarray, float]:
        """Return an image and its scale relative to the original."""
        offset, *shape, original_width = self.layouts[index].tolist()
        pixels = np.memmap(self.path, np.uint8, "r", offset, tuple(shape))
        return np.asarray(pixels), shape[1] / original_width


@dataclass
class PatchDataset(Dataset[PatchBatch]):
    """Batches of random patches. Index `i` is a patch of image `i // patches_per_image`.

    Attributes:
        images: The downscaled images of `samples`.
        samples: The samples, with boxes in the coordinates of the original images.
        patches_per_image: The number of patches per image and epoch.
        patch_size: The width and height of a patch in pixels.
        min_face_size: The smallest face size to train on, in pixels.
        warp: The geometric augmentation. None, for validation, repeats the patches every epoch.
        transforms: The photometric augmentation, if any.
        upright_fraction: The fraction of patches that get a quarter of the warp's rotation.
    """

    images: DownscaledImages
    samples: list[Sample]
    patches_per_image: int
    patch_size: int
    min_face_size: int
    warp: Warp | None
    transforms: Transforms | None = None
    upright_fraction: float = 0.0

    def __getitem__(self, shard: BatchShard) -> PatchBatch:
        seeds = (shard.random_values[:, 0] * 2**24).astype(int) if self.warp else shard.indices
        patches, boxes, rolls = zip(*map(self._crop_patch, shard.indices, seeds), strict=True)
        pixels = np.stack(patches)
        if self.transforms:
            pixels = self.transforms(pixels, shard.random_values)
        padded = [torch.from_numpy(np.vstack([array, np.zeros(5)])).float() for array in boxes]
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        targets = pad_sequence(padded, True), torch.tensor(rolls, dtype=torch.float32)
        return PatchBatch(torch.tensor(shard.weights), images, *targets)

    def _crop_patch(self, index: int, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return a random patch, its boxes and its rotation."""
        rng = np.random.default_rng([index, seed])
        image_index = index // self.patches_per_image
        image, scale = self.images[image_index]
        boxes = self.samples[image_index].required_boxes * [scale, scale, scale, scale, 1]
        image_size, patch_size = np.array(image.shape[1::-1]), self.patch_size
        if len(boxes) and rng.random() < _FACE_PROBABILITY:
            box = boxes[rng.integers(len(boxes))]
            face_size = _sample_log_uniform(rng, self.min_face_size, 0.9 * patch_size)
            zoom = face_size / float(compute_sizes(box))
            center, max_shift = compute_centers(box), 0.4 * patch_size
        else:
            zoom = _sample_log_uniform(rng, 0.25, 1.5)
            center, max_shift = rng.uniform(0.1, 0.9, 2) * image_size, 0
        zoom = max(min(zoom, _MAX_ZOOM), patch_size / _MAX_TILE_COUNT / image_size.max())
        while zoom < 0.6 and image_size.min() > 1:  # downscaling by the warp alone would alias
            half_size = image_size // 2
            image = cv2.resize(image, half_size.tolist(), interpolation=cv2.INTER_AREA)
            boxes[:, :4] *= np.tile(half_size / image_size, 2)
            center, image_size, zoom = center * half_size / image_size, half_size, zoom * 2
        warp = self.warp or Warp()
        rotation, stretch, flip = rng.uniform(-1, 1, 3)
        is_upright = self.upright_fraction and rng.random() < self.upright_fraction
        angle = np.deg2rad(rotation * warp.rotate / (4 if is_upright else 1))
        scales = zoom * (1 + warp.scale) ** np.array([stretch, -stretch])
        linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        linear = linear * scales * [-1 if warp.flip and flip < 0 else 1, 1]
        offset = patch_size / 2 + rng.uniform(-1, 1, 2) * max_shift - linear @ center
        # OpenCV coordinates refer to pixel centers, and box coordinates to pixel corners.
        matrix = np.c_[linear, offset + linear @ [0.5, 0.5] - 0.5]
        patch = cv2.warpAffine(image, matrix, (patch_size,) * 2, borderMode=cv2.BORDER_WRAP)
        boxes = self._warp_boxes(boxes, image_size, matrix[:, :2], offset)
        return np.atleast_3d(patch), boxes, angle

    def _warp_boxes(
        self, boxes: np.ndarray, image_size: np.ndarray, linear: np.ndarray, offset: np.ndarray
    ) -> np.ndarray:
        """Map boxes into the patch, once for each tile of the wrapped image."""
        scales = np.linalg.norm(linear, axis=0)
        max_x, max_y = np.ceil(1.4 * self.patch_size / scales / image_size).astype(int)
        tiles = np.mgrid[-max_x : max_x + 1, -max_y : max_y + 1].reshape(2, -1).T
        centers = (compute_centers(boxes) + (tiles * image_size)[:, None]).reshape(-1, 2)
        centers = centers @ linear.T + offset
        boxes = np.tile(boxes, (len(tiles), 1))
        half_sizes = (boxes[:, 2:4] - boxes[:, :2]) * scales / 2  # rotation does not enlarge a face
        warped = np.c_[centers - half_sizes, centers + half_sizes]
        clipped = warped.clip(0, self.patch_size)
        visibility = compute_areas(clipped) / compute_areas(warped)
        is_small = compute_sizes(warped) < 0.8 * self.min_face_size
        is_ignored = (boxes[:, 4] > 0) | (visibility < 0.6) | is_small
        return np.c_[clipped, is_ignored][visibility > 0.15]


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())
