"""Batch sampling across ranks, and augmentation."""

import numpy as np
import pytest
import torch

from mien.data.augmentation import Transforms, Warp
from mien.data.sampling import ShardSampler


@pytest.mark.parametrize("seed", range(20))
def test_shards_partition_the_single_process_batches(seed):
    sample_count, batch_size, world_size = (
        np.random.default_rng(seed).integers(1, (40, 9, 6)).tolist()
    )
    indices = 3 * np.arange(sample_count)
    batches = list(ShardSampler(indices, batch_size, True, seed))
    samplers = [
        ShardSampler(indices, batch_size, True, seed, rank, world_size)
        for rank in range(world_size)
    ]
    assert sorted(np.concatenate([batch.indices for batch in batches])) == indices.tolist()
    for batch, *shards in zip(batches, *samplers, strict=True):
        shard_indices, weights, random_values = map(np.concatenate, zip(*shards, strict=True))
        is_real = weights > 0
        assert all(len(shard.indices) for shard in shards)
        gathered = sorted(zip(shard_indices[is_real], random_values[is_real].tolist(), strict=True))
        assert gathered == sorted(zip(batch.indices, batch.random_values.tolist(), strict=True))
        assert (weights * shard_indices).sum() / world_size == pytest.approx(batch.indices.mean())


def test_order_and_random_values_differ_between_epochs():
    first, second = (
        next(iter(ShardSampler(np.arange(50), 50, True, epoch=epoch))) for epoch in (0, 1)
    )
    assert (first.indices != second.indices).any()
    assert (first.random_values != second.random_values).any()


@pytest.mark.parametrize(
    ("warp", "expected"),
    [
        (Warp(flip=True), lambda images: images.flip(3)),
        (Warp(rotate=90), lambda images: images.rot90(-1, (2, 3))),
        (
            Warp(shift=0.25),
            lambda images: torch.nn.functional.pad(images, (2, -2, 2, -2), "replicate"),
        ),
    ],
)
def test_warp_at_its_limit_and_at_identity(warp, expected):
    images = torch.rand(2, 1, 8, 8)
    warped = warp(images, torch.tensor([[0.0] * 6, [0.5] * 6]))
    torch.testing.assert_close(warped[:1], expected(images[:1]))
    torch.testing.assert_close(warped[1], images[1])


def test_albumentations_is_seeded_by_per_sample_random_values():
    images = np.random.default_rng(0).integers(256, size=(1, 8, 8, 1), dtype=np.uint8).repeat(3, 0)
    steps = [{"OneOf": {"transforms": [{"GaussNoise": {"p": 1}}], "p": 1}}]
    noisy = Transforms(steps, (8, 8, 1))(images, np.array([[0.1], [0.2], [0.1]]))
    assert (noisy[0] == noisy[2]).all() and (noisy[0] != noisy[1]).any()
    flipped = Transforms([{"HorizontalFlip": {"p": 1}}], (8, 8, 1))(images, np.zeros((3, 1)))
    np.testing.assert_array_equal(flipped, images[:, :, ::-1])


@pytest.mark.parametrize("nested", [False, True])
def test_pipeline_steps_are_sampled_independently(nested):
    images = np.zeros((400, 2, 2, 1), np.uint8)
    images[:, 0, 0] = 1
    flips = ["HorizontalFlip", "VerticalFlip"]  # both with p = 0.5
    steps = [{"Sequential": {"transforms": flips, "p": 1}}] if nested else flips
    flipped = Transforms(steps, (2, 2, 1))(images, np.random.default_rng(0).random((400, 1)))
    assert flipped.sum(axis=0).ravel().tolist() == pytest.approx([100] * 4, abs=30)
