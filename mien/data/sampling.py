"""Batch sampling whose global batches do not depend on the number of devices."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from mien.data.augmentation import RANDOM_VALUE_COUNT, Transforms


class BatchShard(NamedTuple):
    """One device's part of a global batch, before loading. The fields are as in `Batch`."""

    indices: np.ndarray
    weights: np.ndarray
    random_values: np.ndarray


class Batch(NamedTuple):
    """One device's part of a global batch.

    Attributes:
        indices: Indices into the sample table.
        weights: Loss weights. The weighted sum of the losses, averaged over devices, is the mean
            loss of the global batch. Weight 0 marks the padding sample that a device receives when
            the last batch has fewer samples than there are devices.
        random_values: Uniform values in [0, 1) for augmentation.
        images: Pixels from 0 to 255, of shape (batch, channels, height, width).
        features: Precomputed features.
        targets: A distribution over the classes for each sample.
    """

    indices: Tensor
    weights: Tensor
    random_values: Tensor
    images: Tensor
    features: Tensor
    targets: Tensor


# A stock Lightning Trainer would shard this sampler a second time unless it is a
# DistributedSampler. The base constructor, which needs a dataset, is not called.
@dataclass
class ShardSampler(DistributedSampler[BatchShard]):
    """Yields one rank's shard of each global batch. All ranks take the same number of steps.

    Attributes:
        indices: The sample indices of the split.
        batch_size: The global batch size, summed over all ranks.
        shuffle: Whether to permute `indices` every epoch.
        seed: With `epoch`, the only input to the order and the random values.
        rank: The global rank of this process.
        world_size: The number of processes.
        epoch: The current epoch, which `set_epoch` updates.
    """

    indices: np.ndarray
    batch_size: int
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    epoch: int = 0

    def __len__(self) -> int:
        return ceil(len(self.indices) / self.batch_size)

    def __iter__(self) -> Iterator[BatchShard]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(self.indices) if self.shuffle else self.indices
        shard = slice(self.rank, None, self.world_size)
        for start in range(0, len(order), self.batch_size):
            indices = order[start : start + self.batch_size]
            weights = np.full(len(indices), self.world_size / len(indices), np.float32)
            random_values = rng.random((len(indices), RANDOM_VALUE_COUNT), np.float32)
            if self.rank < len(indices):
                yield BatchShard(indices[shard], weights[shard], random_values[shard])
            else:
                yield BatchShard(indices[:1], np.zeros(1, np.float32), random_values[:1])


@dataclass
class MappedArray:
    """The `.npy` file at `path`, memory-mapped per batch so that resident memory stays constant."""

    path: Path

    def __getitem__(self, indices: Tensor) -> Tensor:
        return torch.from_numpy(np.load(self.path, mmap_mode="r")[indices.numpy()])


@dataclass
class BatchDataset(Dataset[Batch]):
    """Loads a `BatchShard` at once from tensors that are indexed like the sample table.

    Attributes:
        pixels: uint8 images of shape (samples, height, width, channels).
        features: Precomputed features.
        targets: A distribution over the classes for each sample.
        transforms: The albumentations pipeline, if any.
    """

    pixels: Tensor | MappedArray
    features: Tensor
    targets: Tensor
    transforms: Transforms | None = None

    def __getitem__(self, shard: BatchShard) -> Batch:
        indices, weights, random_values = map(torch.tensor, shard)
        pixels, features = self.pixels[indices], self.features[indices]
        if self.transforms:
            pixels = torch.from_numpy(self.transforms(pixels.numpy(), shard.random_values))
        images = pixels.permute(0, 3, 1, 2)  # a view, in channels-last memory format
        return Batch(indices, weights, random_values, images, features, self.targets[indices])
