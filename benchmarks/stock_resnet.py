"""A conventional FER2013 recipe: timm's ResNet-18, AdamW, one cycle, a per-sample loader, fp32.

Usage: stock_resnet.py ROOT SECONDS. The learning rate schedule spans the time budget SECONDS. The
comparison is biased in its favor: it starts from decoded pixels, keeps the max-pool after its
small-image stem (a quarter of the FLOPs), and its evaluation is not timed.
"""

import json
import sys
import time
from itertools import chain, repeat

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from mien.datamodules import ExpressionDataModule
from mien.tasks import CLASSIFICATION

SCHEDULE_STEP_COUNT = 1000  # over the time budget
INTERVAL_COUNT = 10


class FaceDataset(Dataset[tuple[Tensor, int]]):
    """Normalized images, with random crops and flips if `augment` is set."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, *, augment: bool) -> None:
        self.pixels, self.labels = pixels, labels
        augmentations = [v2.RandomCrop(48, 2, padding_mode="edge"), v2.RandomHorizontalFlip()]
        self.transform = v2.Compose(
            [v2.ToImage(), *augmentations * augment, v2.ToDtype(torch.float32, scale=True)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return (self.transform(self.pixels[index]) - 0.5) / 0.25, self.labels[index]


@torch.no_grad()
def compute_accuracy(network: nn.Module, faces: FaceDataset) -> float:
    """Return the accuracy with horizontal-flip test-time augmentation, as in mien."""
    network.eval()
    correct_count = 0
    for images, labels in DataLoader(faces, 128):
        probabilities = network(images).softmax(1) + network(images.flip(3)).softmax(1)
        correct_count += int((probabilities.argmax(1) == labels).sum())
    network.train()
    return correct_count / len(faces)


def main(root: str, time_budget: float) -> None:
    torch.manual_seed(0)
    data = ExpressionDataModule(root=root, dataset="fer2013", protocol="paper").data
    labels = CLASSIFICATION.encode_targets(data.table.samples, data.table.classes).argmax(axis=1)
    train, val = (
        FaceDataset(
            data.decoded.pixels[data.get_indices(split)],
            labels[data.get_indices(split)],
            augment=augment,
        )
        for split, augment in (("train", True), ("val", False))
    )
    network = timm.create_model("resnet18", num_classes=7, in_chans=1)
    network.conv1 = nn.Conv2d(1, 64, 3, padding=1, bias=False)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=SCHEDULE_STEP_COUNT + 1
    )
    # The learning rate is too high for good accuracy before the last third of the cycle.
    evaluation_times = [
        time_budget * index / INTERVAL_COUNT
        for index in range(INTERVAL_COUNT - 3, INTERVAL_COUNT + 1)
    ]
    elapsed, sample_count, step_start = 0.0, 0, time.perf_counter()
    for images, targets in chain.from_iterable(repeat(DataLoader(train, 128, shuffle=True))):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), targets).backward()
        optimizer.step()
        elapsed, sample_count = (
            elapsed + time.perf_counter() - step_start,
            sample_count + len(targets),
        )
        while scheduler.last_epoch < int(SCHEDULE_STEP_COUNT * min(1, elapsed / time_budget)):
            scheduler.step()
        if elapsed >= evaluation_times[0]:
            record = {"seconds": elapsed, "epochs": sample_count / len(train)}
            print(json.dumps(record | {"accuracy": compute_accuracy(network, val)}), flush=True)
            if not (evaluation_times := evaluation_times[1:]):
                return
        step_start = time.perf_counter()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
