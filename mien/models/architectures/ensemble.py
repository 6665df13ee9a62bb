"""A network that averages other networks' probabilities."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from mien.features.specs import FeatureSpec
from mien.models.network import Network, Weights


class Ensemble(Network):
    """Returns its members' mean outputs, as logits for a softmax. Their features are concatenated.

    Args:
        members: Networks with the same classes and preprocessing.
    """

    name = "ensemble"

    def __init__(self, members: Sequence[Network]) -> None:
        super().__init__(members=[member.spec for member in members])
        self.layers = nn.ModuleList(members)
        self.members = list(members)  # the same modules, typed as Network
        self.needs_images = any(member.needs_images for member in members)
        self.output_head = members[0].output_head

    @property
    def backbone_name(self) -> str:
        return " + ".join(dict.fromkeys(member.backbone_name for member in self.members))

    @property
    def feature_count(self) -> int:
        return sum(member.feature_count for member in self.members)

    def to_channels_last(self) -> Self:
        for member in self.members:
            member.to_channels_last()
        return self

    def get_frozen_weights(self) -> dict[str, Weights]:
        return dict(item for member in self.members for item in member.get_frozen_weights().items())

    def load_frozen_weights(self, load_weights: Callable[[str], Weights]) -> None:
        for member in self.members:
            member.load_frozen_weights(load_weights)

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        return np.concatenate([member.compute_features(images) for member in self.members], axis=1)

    def get_feature_specs(self) -> list[FeatureSpec]:
        return [spec for member in self.members for spec in member.get_feature_specs()]

    def attach_frozen_backbone(self, encoders: dict[str, nn.Module]) -> None:
        for member in self.members:
            member.attach_frozen_backbone(encoders)

    def draw_figures(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(item for member in self.members for item in member.draw_figures(images).items())

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        outputs = self._average_outputs(images, features)
        return outputs.log() if self.output_head.is_softmax else outputs

    def predict_probabilities(self, images: Tensor, features: Tensor) -> Tensor:
        if self.output_head.is_softmax:
            return super().predict_probabilities(images, features)
        return self._average_outputs(images, features)

    def _average_outputs(self, images: Tensor, features: Tensor) -> Tensor:
        chunks = features.split([member.feature_count for member in self.members], dim=1)
        pairs = zip(self.members, chunks, strict=True)
        probabilities = [member.predict_probabilities(images, chunk) for member, chunk in pairs]
        return torch.stack(probabilities).mean(dim=0)
