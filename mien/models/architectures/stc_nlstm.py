"""STC-NLSTM (Yu et al. 2018): a 3D CNN, an LSTM over time per layer, and an LSTM over layers."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil
from typing import Self

import torch
from torch import Tensor, nn

from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.models.layers import scale_to_signed_range
from mien.models.network import Network

_PYRAMID_SIZES = (1, 2, 4)


def apply_adaptive_max_pool(maps: Tensor, out_size: int) -> Tensor:
    """Apply adaptive max pooling, which ONNX lacks if `out_size` does not divide the map size.

    Args:
        maps: Square feature maps of shape (batch, channels, size, size).
        out_size: The output height and width.

    Returns:
        A tensor of shape (batch, channels, out_size, out_size).
    """
    size, bins = maps.shape[3], pairwise(range(out_size + 1))
    spans = [slice(low * size // out_size, ceil(high * size / out_size)) for low, high in bins]
    rows = torch.stack([maps[:, :, span].amax(dim=2) for span in spans], dim=2)
    return torch.stack([rows[..., span].amax(dim=3) for span in spans], dim=3)


class StcNlstm(Network):
    """A clip classifier with nested LSTMs on the pyramid-pooled outputs of 3D convolutions.

    Args:
        class_count: The number of classes.
        preprocessing: The frame size and color mode.
        widths: The channel count of each convolution block.
        hidden: The hidden size of every LSTM.
    """

    name = "stc_nlstm"

    def __init__(
        self, class_count: int, preprocessing: Preprocessing, *, widths: Sequence[int], hidden: int
    ) -> None:
        super().__init__(widths=list(widths), hidden=hidden)
        _, size, channels = preprocessing.shape
        check_option(size >= 2 ** len(widths), "data.size", f"at least {2 ** len(widths)}", size)
        self.blocks = nn.ModuleList()
        for in_channels, width in pairwise((channels, *widths)):
            conv = nn.Conv3d(in_channels, width, 3, padding=1, bias=False)
            layers = conv, nn.BatchNorm3d(width), nn.ReLU(inplace=True), nn.MaxPool3d((1, 2, 2))
            self.blocks.append(nn.Sequential(*layers))
        bin_count = sum(level**2 for level in _PYRAMID_SIZES)
        lstms = [nn.LSTM(bin_count * width, hidden, batch_first=True) for width in widths]
        self.over_time = nn.ModuleList(lstms)
        self.over_layers = nn.LSTM(hidden, hidden, batch_first=True)
        self.head = nn.Linear(hidden, class_count)

    def to_channels_last(self) -> Self:
        return self.to(memory_format=torch.channels_last_3d)

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        maps, final_states = scale_to_signed_range(images).unflatten(2, (-1, images.shape[3])), []
        for block, lstm in zip(self.blocks, self.over_time, strict=True):
            maps = block(maps)
            frames = maps.transpose(1, 2).flatten(0, 1)
            pooled = [apply_adaptive_max_pool(frames, size).flatten(1) for size in _PYRAMID_SIZES]
            steps = nn.functional.normalize(torch.cat(pooled, dim=1).float())
            final_states.append(lstm(steps.unflatten(0, (images.shape[0], -1)))[0][:, -1])
        return self.head(self.over_layers(torch.stack(final_states, dim=1))[0][:, -1])
