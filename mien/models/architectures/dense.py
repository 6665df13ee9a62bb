"""A one-stage face detector that predicts a score and a box for each cell of a stride-8 grid."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mien.io.images import Preprocessing
from mien.models.architectures.residual import ResidualBlock, create_conv_block
from mien.models.backbones import BackboneFeatureMaps
from mien.models.detector import DetectorNetwork, GraphSpec, center_pixels, compute_cell_positions

STRIDE = 8
_WIDTHS, _COMPACT_WIDTHS = (32, 48, 96, 128), (32, 32, 64, 96)  # at strides 4 to 32


class _SmallTrunk(nn.ModuleList):
    """A residual network that returns feature maps at strides 8, 16 and 32."""

    def __init__(self, channels: int, compact: bool) -> None:
        widths = _COMPACT_WIDTHS if compact else _WIDTHS
        stem_width, self.widths = widths[0], widths[1:]
        stem: list[nn.Module]
        if compact:
            conv = nn.Conv2d(channels, stem_width, 8, stride=4, padding=2, bias=False)
            stem = [conv, nn.BatchNorm2d(stem_width), nn.ReLU(inplace=True)]
        else:
            stem = [create_conv_block(*pair, stride=2) for pair in pairwise((channels, 16, 32))]
        stages = [
            nn.Sequential(create_conv_block(in_channels, width, stride=2), ResidualBlock(width))
            for in_channels, width in pairwise(widths)
        ]
        stem += [] if compact else [create_conv_block(stem_width, stem_width)]
        super().__init__([nn.Sequential(*stem), *stages])

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [center_pixels(images)]
        for stage in self:
            maps.append(stage(maps[-1]))
        return maps[2:]


class DenseDetector(DetectorNetwork):
    """A feature pyramid with a single dense prediction layer.

    Args:
        class_count: Unused; part of the `Network` constructor signature.
        preprocessing: The maximum input size and the color mode.
        backbone: The arguments of a `BackboneFeatureMaps`, or None for a small built-in trunk.
        width: The channel count of the feature pyramid.
        largest: The size of the largest training face, in pixels.
        smallest: The size of the smallest training face, in pixels. The default is the bundled
            detector's, for model files that lack this argument.
        compact: Whether the built-in trunk is narrower and has a single stride-4 stem layer.
        roll: Whether to predict each face's in-plane rotation too.
    """

    name = "dense"

    def __init__(
        self,
        class_count: int,
        preprocessing: Preprocessing,
        *,
        backbone: dict[str, Any] | None,
        width: int,
        largest: int,
        smallest: int = 10,
        compact: bool = False,
        roll: bool = False,
    ) -> None:
        sizes = {"width": width, "largest": largest, "smallest": smallest}
        super().__init__(preprocessing, backbone=backbone, compact=compact, roll=roll, **sizes)
        channels = preprocessing.shape[2]
        self.trunk = BackboneFeatureMaps(**backbone) if backbone else _SmallTrunk(channels, compact)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(in_channels, width, 1, bias=False), nn.BatchNorm2d(width))
            for in_channels in self.trunk.widths
        )
        self.merges = nn.ModuleList(create_conv_block(width, width) for _ in self.trunk.widths[1:])
        self.output = nn.Conv2d(width, 6 if roll else 5, 3, padding=1)
        nn.init.zeros_(self.output.weight)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predict a face logit and a box for each cell.

        Args:
            images: An NCHW batch with values from 0 to 255.

        Returns:
            Cell positions (cells, 2), logits (batch, cells) and box corners (batch, cells, 4).
            With `roll`, a box has a fifth value: its clockwise rotation in radians.
        """
        stages = zip(self.laterals, self.trunk(images), strict=True)
        *finer_levels, merged = (lateral(maps) for lateral, maps in stages)
        for level, merge in zip(reversed(finer_levels), self.merges, strict=True):
            upsampled = nn.functional.interpolate(merged, scale_factor=2)
            if self.arguments["backbone"]:  # the built-in trunk halves each dimension exactly
                upsampled = upsampled[:, :, : level.shape[2], : level.shape[3]]
            merged = merge(level + upsampled)
        outputs = self.output(merged).float().flatten(2).mT
        cells = compute_cell_positions(merged, STRIDE)
        centers = cells + 2 * STRIDE * outputs[..., 1:3]
        radii = 2 * STRIDE * outputs[..., 3:5].clamp(max=4).exp()
        rolls = [outputs[..., 5:]] if self.arguments["roll"] else []
        boxes = torch.cat([centers - radii, centers + radii, *rolls], dim=2)
        return cells, outputs[..., 0] - 4, boxes  # few cells contain a face, hence the prior

    def scan_images(self, images: Tensor) -> Tensor:
        """Return (x1, y1, x2, y2, score) and any roll, for each cell of an NHWC batch."""
        _, logits, boxes = self(images.permute(0, 3, 1, 2))
        rolls = [boxes[..., 4:]] if self.arguments["roll"] else []
        return torch.cat([boxes[..., :4], logits.sigmoid()[..., None], *rolls], dim=2)

    def get_graph_specs(self) -> dict[str, GraphSpec]:
        shape = ("batch", "height", "width", self.preprocessing.shape[2])
        return {"scan": GraphSpec(self.scan_images, {"pictures": shape})}
