"""A small residual network for 48x48 faces, designed for high accuracy per FLOP."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from mien.errors import check_option
from mien.io.images import Preprocessing
from mien.models.layers import standardize_images
from mien.models.network import Network
from mien.models.winograd import WinogradConv2d

Layout = Literal["coarse", "fine"]


def create_conv_block(
    in_channels: int, out_channels: int, *, stride: int = 1, pool: bool = False
) -> nn.Sequential:
    """Create a 3x3 convolution with batch normalization and ReLU.

    Args:
        in_channels: The input channel count.
        out_channels: The output channel count.
        stride: The stride of the convolution.
        pool: Whether to add 2x2 max pooling. It directly follows the convolution, so that
            normalization and activation process a quarter of the values.

    Returns:
        The layers.
    """
    conv = WinogradConv2d(in_channels, out_channels, stride)
    layers = [conv, nn.MaxPool2d(2)] if pool else [conv]
    return nn.Sequential(*layers, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class ResidualBlock(nn.Sequential):
    """Two convolution blocks of `width` channels with an identity shortcut."""

    def __init__(self, width: int) -> None:
        super().__init__(create_conv_block(width, width), create_conv_block(width, width))

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def _create_coarse_trunk(channels: int, stem: int, widths: Sequence[int]) -> nn.Sequential:
    conv = nn.Conv2d(channels, stem, 4, stride=2, padding=1, bias=False)
    layers = [conv, nn.BatchNorm2d(stem), nn.ReLU(inplace=True)]
    for in_channels, width in pairwise((stem, *widths)):
        layers += [create_conv_block(in_channels, width, pool=True), ResidualBlock(width)]
    return nn.Sequential(*layers)


def _create_fine_trunk(channels: int, stem: int, widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = [create_conv_block(channels, stem, pool=True)]
    layers.append(create_conv_block(stem, widths[0]))
    layers.append(create_conv_block(widths[0], widths[0], pool=True))
    for in_channels, width in pairwise(widths):
        layers += [create_conv_block(in_channels, width), ResidualBlock(width), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, ResidualBlock(widths[-1]))


class ResidualNetwork(Network):
    """A stem and stages that each halve the resolution, then global average pooling and a head.

    Args:
        class_count: The number of classes.
        preprocessing: The input size and color mode.
        stem: The channel count of the first convolution.
        widths: The channel count of each stage.
        layout: "coarse" has a strided stem and pools before each residual block. "fine" has a
            full-resolution stem and pools at the end of each stage.
    """

    name = "residual"

    def __init__(
        self,
        class_count: int,
        preprocessing: Preprocessing,
        *,
        stem: int,
        widths: Sequence[int],
        layout: Layout = "coarse",
    ) -> None:
        super().__init__(stem=stem, widths=list(widths), layout=layout)
        size, _, channels = preprocessing.shape
        min_size = 2 ** (len(widths) + 2)  # batch norm needs two values, even from a single image
        check_option(size >= min_size, "data.size", f"at least {min_size}", size)
        create_trunk = {"coarse": _create_coarse_trunk, "fine": _create_fine_trunk}[layout]
        self.trunk, self.width = create_trunk(channels, stem, widths), widths[-1]
        self.head = nn.Linear(self.width, class_count)

    def compute_feature_maps(self, images: Tensor) -> Tensor:
        """Return the last feature map for a batch with values from 0 to 255."""
        return self.trunk(standardize_images(images))

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        return self.head(self.compute_feature_maps(images).mean(dim=(2, 3)))
