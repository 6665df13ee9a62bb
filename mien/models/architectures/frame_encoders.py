"""MA-LSTM's frame encoders.

Each has a `trunk`, and a `compute_feature_maps` method whose output has `width` channels.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from mien.io.images import Preprocessing
from mien.models.architectures.residual import ResidualNetwork
from mien.models.backbones import BackboneFeatureMaps
from mien.models.layers import scale_to_signed_range

_STRIDES = (1, 2, 2, 1)


class _PreActBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int = 1) -> None:
        super().__init__()
        layers = [nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True)]
        layers += [nn.Conv2d(in_channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)]
        layers += [nn.ReLU(inplace=True), nn.Conv2d(width, width, 3, 1, 1, bias=False)]
        layers += [nn.BatchNorm2d(width), nn.Conv2d(width, width, 3, 1, 1, bias=False)]
        self.branch = nn.Sequential(*layers)
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != width or stride != 1:
            self.shortcut = nn.Conv2d(in_channels, width, 1, stride, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        return self.branch(maps) + self.shortcut(maps)


class PaperEncoder(nn.Module):
    """The paper's residual network: eight blocks of three convolutions, with output stride 8."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(channels, widths[0], 3, 2, 1, bias=False))
        for in_width, width, stride in zip((widths[0], *widths), widths, _STRIDES, strict=False):
            self.trunk.extend([_PreActBlock(in_width, width, stride), _PreActBlock(width, width)])
        self.trunk.extend([nn.BatchNorm2d(widths[-1]), nn.ReLU(inplace=True)])
        self.width = widths[-1]

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Return the last feature map for a batch with values from 0 to 255."""
        return self.trunk(scale_to_signed_range(images))


class TimmEncoder(nn.Module):
    """A `BackboneFeatureMaps` with one stage. Stored state_dict keys require the `trunk` level."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.trunk = BackboneFeatureMaps(**arguments)
        [self.width] = self.trunk.widths

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Return the last feature map for a batch with values from 0 to 255."""
        return self.trunk(images)[0]


def create_frame_encoder(
    class_count: int, preprocessing: Preprocessing, kind: str, **arguments: Any
) -> PaperEncoder | TimmEncoder | ResidualNetwork:
    """Create a frame encoder with random weights.

    Args:
        class_count: The number of classes, for the head of a `ResidualNetwork`.
        preprocessing: The preprocessing of the clips.
        kind: "paper", "timm" or "residual".
        **arguments: The keyword arguments of the encoder's class.

    Returns:
        The encoder.
    """
    if kind == "paper":
        return PaperEncoder(preprocessing.shape[2], **arguments)
    if kind == "timm":
        return TimmEncoder(**arguments)
    return ResidualNetwork(class_count, replace(preprocessing, frames=1), **arguments)
