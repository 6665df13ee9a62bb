"""Train the bundled image embedder, which maps augmented views of one image to nearby vectors.

Usage: python scripts/train_embedder.py FER2013_DIR IMAGE_DIR... --output embedder.onnx
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR
from tqdm import trange

from mien.data.readers.registry import read_table
from mien.features.descriptors import EMBEDDING_SIZE, PREVIEW_SIZE
from mien.io.directories import walk_directory
from mien.io.images import is_image, read_image
from mien.models.detector import GraphSpec
from mien.models.optimizers import Muon
from mien.runtime.hardware import tune_process
from mien.serialization.checkpoint_file import write_checkpoint
from mien.serialization.onnx_graph import export_graph

_SOURCE_SIZE = 48
_CROPS_PER_IMAGE = 8
_BATCH_SIZE = 384  # source images, half of them faces; each gives two views
_TEMPERATURE = 0.07
_MAX_ROTATION, _MAX_CROP = math.radians(20), 0.25


class Embedder(nn.Module):
    """Maps grayscale images, shaped (batch, 32, 32) and scaled 0 to 255, to unit vectors."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        specs = ((1, 32, 5, 2), (32, 64, 3, 2), (64, 64, 3, 1), (64, 128, 3, 2), (128, 128, 3, 1))
        for in_channels, out_channels, kernel, stride in specs:
            conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
            layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU()]
        layers += [nn.Conv2d(128, 256, 4, bias=False), nn.BatchNorm2d(256), nn.ReLU(), nn.Flatten()]
        self.layers = nn.Sequential(*layers, nn.Linear(256, EMBEDDING_SIZE))

    def forward(self, images: Tensor) -> Tensor:
        centered = images[:, None] - images.mean(dim=(1, 2)).view(-1, 1, 1, 1)
        std = centered.square().mean(dim=(2, 3), keepdim=True).sqrt()
        return functional.normalize(self.layers(centered / (std + 2)))


def load_faces(root: Path) -> Tensor:
    """Load the unique training images of FER2013.

    Args:
        root: The dataset's directory.

    Returns:
        uint8 RGB images, shaped (count, 3, 48, 48).
    """
    samples = read_table("fer2013", root).samples
    faces = np.stack([np.asarray(sample.image) for sample in samples if sample.split == "train"])
    return torch.from_numpy(np.unique(faces, axis=0))[:, None].expand(-1, 3, -1, -1)


def load_crops(directories: list[Path]) -> Tensor:
    """Load each image in full and as random crops.

    Args:
        directories: Searched recursively for images.

    Returns:
        uint8 RGB images, shaped (count, 3, 48, 48).
    """
    rng, crops = np.random.default_rng(0), []
    for path in (file for root in directories for file in walk_directory(root) if is_image(file)):
        image = read_image(path)
        for index in range(_CROPS_PER_IMAGE):
            size = np.array(image.size) * (rng.uniform(0.25, 0.6) if index else 1)
            corner = rng.uniform(size=2) * (image.size - size)
            box = tuple(np.r_[corner, corner + size].tolist())
            crop = image.resize((_SOURCE_SIZE,) * 2, Image.Resampling.BILINEAR, box)
            if np.asarray(crop.convert("L")).std() > 15:  # a flat crop has no identity to learn
                crops.append(np.asarray(crop))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)


def augment_images(images: Tensor) -> Tensor:
    """Apply random color jitter, rotation, cropping, mirroring, blur and noise.

    Args:
        images: RGB images from 0 to 255, shaped (batch, 3, height, width).

    Returns:
        Grayscale network inputs, shaped (batch, 32, 32).
    """

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(len(images), *shape).uniform_(low, high)

    weights = torch.tensor([0.3, 0.59, 0.11]).view(3, 1, 1) * uniform(-0.7, 0.7, 3, 1, 1).exp()
    gray = (images * weights).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True) / 255
    gray = (gray ** uniform(-0.4, 0.4, 1, 1, 1).exp() * uniform(0.7, 1.35, 1, 1, 1)).clamp(0, 1)

    angle = uniform(-_MAX_ROTATION, _MAX_ROTATION) * (uniform(0, 1) < 0.8)
    aspect = uniform(-0.35, 0.35).exp()  # of the image before it was resized to a square
    rotation = [angle.cos(), -angle.sin() / aspect, angle.sin() * aspect, angle.cos()]
    scale = (1 - uniform(-0.04, _MAX_CROP, 1) + uniform(-0.04, 0.04, 2)).clamp(max=1)
    shift = (1 - scale) * uniform(-1, 1, 2)
    scale[:, 0] *= uniform(-1, 1).sign()
    crop = torch.cat([scale.diag_embed(), shift[..., None]], dim=2)
    matrices = torch.stack(rotation, dim=1).view(-1, 2, 2) @ crop
    grid = functional.affine_grid(matrices, [len(images), 1, PREVIEW_SIZE, PREVIEW_SIZE], False)
    views = functional.grid_sample(gray, grid, padding_mode="reflection", align_corners=False)
    # Image editors fill the corners of a rotated image with black or white, or reflect it.
    is_filled = (grid.abs().amax(dim=3)[:, None] > 1) & (uniform(0, 1, 1, 1, 1) < 0.7)
    views = torch.where(is_filled, (uniform(0, 1, 1, 1, 1) < 0.25).float(), views)

    blurred = functional.avg_pool2d(views, 3, 1, 1, count_include_pad=False)
    views = views.lerp(blurred, uniform(0, 0.9, 1, 1, 1))
    return 255 * (views + torch.randn_like(views) * uniform(0, 0.015, 1, 1, 1))[:, 0]


def train_embedder(sources: list[Tensor], step_count: int, checkpoint: Path) -> Embedder:
    """Minimize the contrastive loss of Chen et al. 2020 (SimCLR).

    Args:
        sources: Image sets, each of which fills an equal part of every batch.
        step_count: The total number of optimizer steps.
        checkpoint: Written every 100 steps. Training resumes from it if it exists.

    Returns:
        The trained network, in evaluation mode.
    """
    network = Embedder().to(memory_format=torch.channels_last)
    _, *filters = (param for param in network.parameters() if param.dim() == 4)
    others = [param for param in network.parameters() if all(param is not f for f in filters)]
    optimizer = Muon(filters, others, 0.03, 0.003, momentum=0.9, weight_decay=0.03)
    schedule = LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / step_count))
    targets = torch.arange(2 * _BATCH_SIZE).roll(_BATCH_SIZE)
    stateful: dict[str, Any] = {"network": network, "optimizer": optimizer, "schedule": schedule}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            stateful[name].load_state_dict(state)
    for step in (progress := trange(schedule.last_epoch, step_count, mininterval=30)):
        torch.manual_seed(step)
        count = _BATCH_SIZE // len(sources)
        images = torch.cat([data[torch.randperm(len(data))[:count]] for data in sources]).float()
        embeddings = network(augment_images(images.repeat(2, 1, 1, 1)))
        logits = (embeddings @ embeddings.T / _TEMPERATURE).fill_diagonal_(-math.inf)
        loss = functional.cross_entropy(logits, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        if (step + 1) % 100 == 0:
            write_checkpoint({key: stateful[key].state_dict() for key in stateful}, checkpoint)
    return network.eval()


def main() -> None:
    """Train the embedder and export it as ONNX."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fer2013", type=Path)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    tune_process()
    torch.manual_seed(0)
    sources = [load_faces(options.fer2013), load_crops(options.directories)]
    network = train_embedder(sources, options.steps, options.output.with_suffix(".pt"))
    for weight in network.parameters():
        if weight.dim() > 1:  # the exporter then stores it in 16 bits
            weight.data = weight.data.half().float()
    spec = GraphSpec(network, {"images": ("batch", PREVIEW_SIZE, PREVIEW_SIZE)})
    options.output.write_bytes(export_graph(network, spec, "embeddings").SerializeToString())


if __name__ == "__main__":
    main()
