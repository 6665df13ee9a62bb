"""The member networks of CNN-SIFT-AVG (Lin, Bai, Li and Li 2020)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mien.errors import check_option
from mien.features import sift
from mien.features.specs import FeatureSpec
from mien.io.images import Preprocessing
from mien.models.layers import Dropout, standardize_images
from mien.models.network import Network

NEGATIVE_SLOPE = 1 / 20


class BagOfKeypoints(nn.Module):
    """The SIFT branch: a codebook, and a linear layer on the codeword histograms.

    Attributes:
        centres: The k-means centers, padded with zeros.
        centres_used: The number of fitted centers, which is lower with few training descriptors.
    """

    centres: Tensor
    centres_used: Tensor

    def __init__(self, codebook_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(codebook_size, sift.DESCRIPTOR_LENGTH))
        self.register_buffer("centres_used", torch.tensor(0))
        self.linear = nn.Linear(codebook_size, width)
        self.dropout = Dropout(dropout)

    @property
    def codebook(self) -> np.ndarray:
        """The fitted centers, without padding."""
        return self.centres[: int(self.centres_used)].float().cpu().numpy()

    def forward(self, histograms: Tensor) -> Tensor:
        return self.dropout(nn.functional.leaky_relu_(self.linear(histograms), NEGATIVE_SLOPE))


class CnnSiftNetwork(Network):
    """A CNN (the paper's C members and baselines) with an optional SIFT branch (its S members).

    Args:
        class_count: The number of classes.
        preprocessing: The input size and color mode.
        dropout: The dropout rate after each convolutional stage.
        codebook_size: The number of SIFT codewords; 0 disables the SIFT branch.
        widths: The channel count of each stage.
        hidden: The width of the fully connected layers.
        sift_hidden: The width of the SIFT branch.
        dense_dropout: The dropout rate of the fully connected layers and the SIFT branch.
        convs: The number of convolutions in each stage.
        dense_layers: The number of fully connected layers before the head.
        leak: The negative slope of the activations outside the SIFT branch.
    """

    name = "cnn_sift"

    def __init__(
        self,
        class_count: int,
        preprocessing: Preprocessing,
        *,
        dropout: Sequence[float] = (0.1, 0.1, 0.4),
        codebook_size: int = 0,
        widths: Sequence[int] = (64, 128, 256),
        hidden: int = 2048,
        sift_hidden: int = 4096,
        dense_dropout: float = 0.5,
        convs: Sequence[int] = (2, 2, 2),
        dense_layers: int = 1,
        leak: float = NEGATIVE_SLOPE,
    ) -> None:
        super().__init__(dropout=list(dropout), codebook_size=codebook_size, widths=list(widths))
        self.arguments.update(hidden=hidden, sift_hidden=sift_hidden, dense_dropout=dense_dropout)
        self.arguments.update(convs=list(convs), dense_layers=dense_layers, leak=leak)
        size, _, channels = preprocessing.shape
        stride = 2 ** len(widths)
        check_option(size >= stride, "data.size", f"at least {stride}", size)
        layers: list[nn.Module] = []
        for width, conv_count, dropout_rate in zip(widths, convs, dropout, strict=True):
            for _ in range(conv_count):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.LeakyReLU(leak, True)]
                channels = width
            # Pooling before the activation gives the same values for a quarter of the work.
            layers[-1:] = [nn.MaxPool2d(2), layers[-1], Dropout(dropout_rate)]
        self.trunk = nn.Sequential(*layers, nn.Flatten())
        bag = BagOfKeypoints(codebook_size, sift_hidden, dense_dropout) if codebook_size else None
        self.bag, self.dense = bag, nn.Sequential()
        in_features = channels * (size // stride) ** 2 + (sift_hidden if bag else 0)
        for index in range(dense_layers):
            linear = nn.Linear(in_features if index == 0 else hidden, hidden)
            self.dense.extend([linear, nn.LeakyReLU(leak, True), Dropout(dense_dropout)])
        self.head = nn.Linear(hidden, class_count)

    @property
    def feature_count(self) -> int:
        return self.arguments["codebook_size"]

    def fit_features(self, images: np.ndarray, train_indices: np.ndarray) -> None:
        if self.bag:
            centers = sift.fit_codebook(images, train_indices, self.feature_count)
            self.bag.centres[: len(centers)] = torch.from_numpy(centers)
            self.bag.centres_used.fill_(len(centers))

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        if self.bag:
            return sift.compute_histograms(images, self.bag.codebook, self.feature_count)
        return super().compute_features(images)

    def get_feature_specs(self) -> list[FeatureSpec]:
        return [FeatureSpec("sift", self.feature_count, self.bag.codebook)] if self.bag else []

    def draw_figures(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {"SIFT keypoints": sift.draw_keypoints(images)} if self.bag else {}

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        activations = self.trunk(standardize_images(images))
        if self.bag:
            activations = torch.cat([activations, self.bag(features)], dim=1)
        return self.head(self.dense(activations))
