"""A complete paper: center loss (Wen, Zhang, Li and Qiao 2016) on a small CNN.

From the checkout: mien fit --config examples/center_loss.yaml --data.root FER2013_DIR
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mien.data.sampling import Batch
from mien.io.images import Preprocessing
from mien.lightning_modules import BaseModule


class CenterNet(nn.Module):
    """Maps images from 0 to 1 to logits, and learns a center for each class's embeddings."""

    def __init__(self, channel_count: int, width: int, class_count: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        for inputs, outputs in pairwise((channel_count, width, 2 * width, 4 * width)):
            self.encoder.extend([nn.Conv2d(inputs, outputs, 3), nn.MaxPool2d(2)])
            self.encoder.extend([nn.BatchNorm2d(outputs), nn.ReLU()])
        self.encoder.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten()])
        self.centers = nn.Parameter(torch.zeros(class_count, 16 * width))
        self.head = nn.Linear(16 * width, class_count)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))


class CenterLoss(BaseModule):
    """Cross-entropy, plus each embedding's squared distance from its class's center."""

    def __init__(self, width: int = 32, center_weight: float = 0.003, **kwargs: Any) -> None:
        """These arguments become the settings `model.width` and `model.center_weight`.

        Args:
            width: The channels of the first convolution.
            center_weight: The paper's lambda.
        """
        super().__init__(**kwargs)
        self.width, self.center_weight = width, center_weight

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> nn.Module:
        return CenterNet(preprocessing.shape[2], self.width, class_count)

    def compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        network: Any = self.network.module
        embeddings = network.encoder(batch.images / 255)
        distances = (embeddings - batch.targets @ network.centers).square().sum(dim=1)
        return network.head(embeddings), self.center_weight / 2 * distances
