"""A deep belief network (Hinton et al. 2006): stacked Bernoulli RBMs and a linear head."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from mien.io.images import Preprocessing
from mien.models.layers import convert_to_batch
from mien.models.network import Network

_BATCH_SIZE = 64


class Rbm(nn.Linear):
    """A restricted Boltzmann machine. `forward` returns the hidden units' probabilities."""

    visible_bias: Tensor

    def __init__(self, visible_count: int, hidden_count: int) -> None:
        super().__init__(visible_count, hidden_count)
        nn.init.normal_(self.weight, std=0.01)
        nn.init.zeros_(self.bias)
        self.register_buffer("visible_bias", torch.zeros(visible_count))

    def forward(self, visible: Tensor) -> Tensor:
        return super().forward(visible).sigmoid()

    def reconstruct_visible(self, hidden: Tensor) -> Tensor:
        """Return the visible units' probabilities, given the `hidden` units."""
        return torch.addmm(self.visible_bias, hidden, self.weight).sigmoid()

    @torch.no_grad()
    def update_weights(self, visible: Tensor, lr: float) -> None:
        """Take one step of contrastive divergence, with one round of Gibbs sampling (CD-1).

        Args:
            visible: A batch of visible unit values, from 0 to 1.
            lr: The learning rate.
        """
        hidden = self(visible)
        model_visible = self.reconstruct_visible(torch.bernoulli(hidden))
        model_hidden = self(model_visible)
        all_visible = torch.cat([visible, model_visible])
        signed_hidden = torch.cat([hidden, -model_hidden])
        self.weight.addmm_(signed_hidden.T, all_visible, alpha=lr / len(visible))
        self.bias.add_((hidden - model_hidden).mean(dim=0), alpha=lr)
        self.visible_bias.add_((visible - model_visible).mean(dim=0), alpha=lr)


class Dbn(Network):
    """A stack of RBMs on flattened pixels. `widths` is the hidden unit count of each RBM."""

    name = "dbn"

    def __init__(
        self, class_count: int, preprocessing: Preprocessing, *, widths: Sequence[int]
    ) -> None:
        super().__init__(widths=list(widths))
        sizes = (prod(preprocessing.shape), *widths)
        self.rbms = nn.Sequential(*(Rbm(*pair) for pair in pairwise(sizes)))
        self.head = nn.Linear(widths[-1], class_count)

    @torch.no_grad()
    def pretrain_rbms(
        self, images: np.ndarray, indices: np.ndarray, epochs: int, lr: float
    ) -> None:
        """Pretrain the RBMs greedily, each on the outputs of the previous ones.

        Args:
            images: uint8 images of shape (samples, height, width, channels).
            indices: The indices of the training samples.
            epochs: The number of epochs per RBM.
            lr: The learning rate of contrastive divergence.
        """
        for depth, rbm in enumerate(self.rbms):
            assert isinstance(rbm, Rbm)
            for _ in range(epochs):
                for batch in torch.tensor(indices)[torch.randperm(len(indices))].split(_BATCH_SIZE):
                    visible = convert_to_batch(images[batch.numpy()], self.device).flatten(1) / 255
                    rbm.update_weights(self.rbms[:depth](visible), lr)

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        return self.head(self.rbms(images.flatten(1) / 255))
