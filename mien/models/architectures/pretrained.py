"""A pretrained backbone with a new linear head."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from mien.io.images import Preprocessing
from mien.models.backbones import Backbone, create_encoder, normalize_images
from mien.models.network import Network, Weights


class PretrainedNetwork(Network):
    """A linear head on a frozen or fine-tuned backbone.

    A frozen backbone is not a submodule, so optimizers, DDP and `train()` ignore it.

    Args:
        class_count: The number of classes.
        preprocessing: Unused; part of the `Network` constructor signature.
        architecture: As in `Backbone`.
        mean: As in `Backbone`.
        std: As in `Backbone`.
        width: The length of the backbone's feature vector.
        frozen: The name of the frozen weights in a model file, or None to fine-tune.

    Attributes:
        centre: The mean that is subtracted from the features.
        scale: The scalar that the centered features are divided by.
        prior: Added to `head.weight`, so that weight decay pulls the sum towards it.
    """

    name = "pretrained"
    class_layers = ("head", "prior")
    centre: Tensor
    scale: Tensor
    prior: Tensor
    _backbone: Backbone

    def __init__(
        self,
        class_count: int,
        preprocessing: Preprocessing,
        *,
        architecture: str,
        mean: list[float],
        std: list[float],
        width: int,
        frozen: str | None,
    ) -> None:
        super().__init__(architecture=architecture, mean=mean, std=std, width=width, frozen=frozen)
        self.architecture, self.mean, self.std = architecture, mean, std
        self.body = None if frozen else create_encoder(architecture)
        self.needs_images = not frozen
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("prior", torch.zeros(class_count, width))
        self.head = nn.Linear(width, class_count)

    @classmethod
    def from_backbone(
        cls, backbone: Backbone, class_count: int, preprocessing: Preprocessing, *, finetune: bool
    ) -> Self:
        """Create a network with the weights of a backbone and a random head.

        Args:
            backbone: The pretrained encoder.
            class_count: The number of classes.
            preprocessing: The input size.
            finetune: Whether the backbone is trainable.

        Returns:
            The network.

        Raises:
            MienError: If the backbone does not accept the input size.
        """
        width = backbone.measure_width(preprocessing.size)
        frozen = None if finetune else backbone.digest
        network = cls(class_count, preprocessing, **backbone.arguments, width=width, frozen=frozen)
        if network.body:
            network.body.load_state_dict(backbone.weights)
        else:
            network._backbone = backbone
        return network

    @property
    def backbone(self) -> Backbone:
        """The backbone with its current weights."""
        if self.body:
            return Backbone(self.architecture, self.mean, self.std, self.body.state_dict())
        return self._backbone

    def get_frozen_weights(self) -> dict[str, Weights]:
        return {} if self.body else {self.arguments["frozen"]: self._backbone.weights}

    def load_frozen_weights(self, load_weights: Callable[[str], Weights]) -> None:
        if not self.body:
            weights = load_weights(self.arguments["frozen"])
            self._backbone = Backbone(self.architecture, self.mean, self.std, weights)

    def attach_frozen_backbone(self, encoders: dict[str, nn.Module]) -> None:
        if not self.body:
            name = self.arguments["frozen"]
            self.body = encoders[name] = encoders.get(name) or self._backbone.module

    @property
    def feature_count(self) -> int:
        view_count = 2 if self.test_view == "mirror" else 1
        return 0 if self.body else view_count * self.head.in_features

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        if self.body:
            return super().compute_features(images)
        flips = [False, True] if self.test_view == "mirror" else [False]
        views = [self._backbone.compute_features(images, flip, self.device) for flip in flips]
        return np.hstack(views)

    @torch.no_grad()
    def fit_standardization(self, features: Tensor, prior: Tensor | None, trained: Tensor) -> None:
        """Scale the features, and the prior's logits, to an overall mean of 0 and variance of 1.

        Args:
            features: The training features. Only the unflipped view is used.
            prior: Zero-shot weights of shape (classes, width), or None for a zero prior.
            trained: A mask of the classes whose logits are preserved. The other classes start
                from the prior.
        """
        features = features[:, : self.head.in_features]
        center = features.mean(dim=0)
        scale = (features - center).std().clamp_min(1e-6)
        weights = (self.head.weight + self.prior) * trained[:, None]
        self.head.bias.mul_(trained).add_(weights @ self._standardize_features(center[None])[0])
        weights *= scale / self.scale
        self.centre.copy_(center)
        self.scale.copy_(scale)
        self.prior[:] = 0 if prior is None else prior - prior.mean(dim=0)
        self.prior /= (self._standardize_features(features) @ self.prior.T).std().clamp_min(1e-6)
        self.head.weight.copy_((weights - self.prior) * trained[:, None])

    def _standardize_features(self, features: Tensor) -> Tensor:
        return (features[:, : self.head.in_features] - self.centre) / self.scale

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        if self.body:
            features = self.body(normalize_images(images, self.mean, self.std))
        elif not features.shape[1]:
            features = self._backbone.encode_images(images)
        weights = self.head.weight + self.prior
        return nn.functional.linear(self._standardize_features(features), weights, self.head.bias)

    def predict_probabilities(self, images: Tensor, features: Tensor) -> Tensor:
        if not features.shape[1]:
            return super().predict_probabilities(images, features)
        views = features.split(self.head.in_features, dim=1)
        outputs = [self.output_head.activate(self(images, view)) for view in views]
        return torch.stack(outputs).mean(dim=0)
