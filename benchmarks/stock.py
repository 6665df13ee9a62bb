"""Member C2 in a conventional implementation: stock Lightning, a per-sample DataLoader, fp32.

Usage: stock.py ROOT TIMING.json [EPOCHS WORKERS COMPILE_MODE]. It starts from the pixels
that mien has decoded and split, and does not augment; both bias the comparison in its favor.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from stopwatch import CompileNetwork, Stopwatch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from mien.datamodules import ExpressionDataModule
from mien.tasks import CLASSIFICATION


class FaceDataset(Dataset[tuple[Tensor, int]]):
    """Images with per-image standardization."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        self.pixels, self.labels = pixels, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        face = torch.from_numpy(self.pixels[index]).permute(2, 0, 1).float().contiguous()
        return (face - face.mean()) / face.std().clamp_min(1e-6), self.labels[index]


class StockC2(LightningModule):
    """The architecture and optimizer of `cnn_sift/c2`."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, channels, dropout in ((1, 64, 0.1), (64, 128, 0.1), (128, 256, 0.4)):
            layers += [nn.Conv2d(in_channels, channels, 3, padding=1), nn.LeakyReLU(0.05)]
            layers += [nn.Conv2d(channels, channels, 3, padding=1), nn.LeakyReLU(0.05)]
            layers += [nn.MaxPool2d(2), nn.Dropout(dropout)]
        layers += [nn.Flatten(), nn.Linear(9216, 2048), nn.LeakyReLU(0.05), nn.Dropout(0.5)]
        self.network = nn.Sequential(*layers, nn.Linear(2048, 7))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        faces, labels = batch
        return nn.functional.cross_entropy(self.network(faces), labels)

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), 5e-4)


def main(
    root: str,
    timing_path: str,
    epoch_count: str = "1",
    worker_count: str = "0",
    compile_mode: str = "eager",
) -> None:
    data = ExpressionDataModule(root=root, dataset="fer2013").data
    indices = data.get_indices("train")
    targets = CLASSIFICATION.encode_targets(data.table.samples, data.table.classes)
    faces = FaceDataset(data.decoded.pixels[indices], targets[indices].argmax(axis=1))
    trainer = Trainer(
        max_epochs=int(epoch_count),
        devices=1,
        callbacks=[Stopwatch(timing_path), CompileNetwork(compile_mode)],
        default_root_dir=Path(timing_path).parent,
    )
    loader = DataLoader(
        faces,
        batch_size=128,
        shuffle=True,
        num_workers=int(worker_count),
        persistent_workers=int(worker_count) > 0,
        pin_memory=torch.cuda.is_available(),
    )
    trainer.fit(StockC2(), loader)


if __name__ == "__main__":
    main(*sys.argv[1:])
