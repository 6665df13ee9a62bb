"""MA-LSTM (Wen et al. 2021): channel grouping attention on each frame, then an LSTM."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mien.io.images import Preprocessing, get_middle_frame
from mien.models.architectures.frame_encoders import create_frame_encoder
from mien.models.architectures.residual import ResidualNetwork
from mien.models.layers import convert_to_batch, split_frames
from mien.models.network import Network

_FIGURE_SIZE = 112
_MOTION_GRID_SIZE = 3
_MOTION_NORM = 8.0  # the L2 norm of a typical clip's standardized motion statistics


def normalize_maps(maps: Tensor) -> Tensor:
    """Min-max scale each map of an NCHW tensor to the range 0 to 1."""
    low, high = maps.amin(dim=(2, 3), keepdim=True), maps.amax(dim=(2, 3), keepdim=True)
    return (maps - low) / (high - low + 1e-6)


def _create_grouping(width: int) -> nn.Sequential:
    first, second = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
    return nn.Sequential(first, nn.Tanh(), second, nn.Sigmoid())


class Attention(nn.Module):
    """Groups `width` channels into `region_count` spatial attention masks."""

    def __init__(self, width: int, region_count: int) -> None:
        super().__init__()
        self.groupings = nn.ModuleList(_create_grouping(width) for _ in range(region_count))
        self.fusion = nn.Linear(2 * width, width)

    def compute_memberships(self, pooled: Tensor) -> Tensor:
        """Compute the paper's d: the weight of each channel in each region.

        Args:
            pooled: Average-pooled feature maps of shape (frames, channels).

        Returns:
            A tensor of shape (frames, regions, channels).
        """
        return torch.stack([grouping(pooled) for grouping in self.groupings], dim=1)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Fuse the feature maps with their attended version.

        Args:
            maps: Feature maps of shape (frames, channels, height, width).

        Returns:
            The spatial mean of the fused maps, and masks of shape (frames, regions, height, width).
        """
        pooled = maps.mean(dim=(2, 3))
        memberships = self.compute_memberships(pooled)
        masks = normalize_maps(torch.einsum("frc,fchw->frhw", memberships, maps))
        attended = torch.einsum("fchw,fhw->fc", maps, masks.sum(dim=1)) / maps[0, 0].numel()
        # A 1x1 convolution commutes with the spatial mean, and is much cheaper after it.
        return self.fusion(torch.cat([pooled, attended], dim=1)), masks


class MotionHead(nn.Module):
    """Computes logits from the temporal variation of each channel on a 3x3 spatial grid.

    These statistics depend little on identity, and an LSTM needs many clips to learn them.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        feature_count = 2 * _MOTION_GRID_SIZE**2 * width
        self.register_buffer("centre", torch.zeros(feature_count))
        self.register_buffer("scale", torch.zeros(feature_count))
        self.head = nn.Linear(feature_count, class_count)
        nn.init.zeros_(self.head.weight)

    def compute_statistics(self, maps: Tensor, clip_count: int) -> Tensor:
        """Compute the temporal standard deviation and mean absolute difference of each grid cell.

        Args:
            maps: Feature maps of shape (clip_count * frames, channels, height, width).
            clip_count: The number of clips.

        Returns:
            One row of statistics per clip.
        """
        cells = nn.functional.adaptive_avg_pool2d(maps, _MOTION_GRID_SIZE).flatten(1)
        cells = cells.unflatten(0, (clip_count, -1))
        return torch.cat([(cells.var(dim=1) + 1e-6).sqrt(), cells.diff(dim=1).abs().mean(dim=1)], 1)

    def fit_standardization(self, statistics: Tensor) -> None:
        """Fit `centre` and `scale` to the `compute_statistics` output of training clips."""
        std, mean = torch.std_mean(statistics, dim=0, correction=0)
        self.centre.copy_(mean)
        self.scale.copy_(_MOTION_NORM / len(mean) ** 0.5 / (std + 0.1 * std.mean() + 1e-6))

    def forward(self, maps: Tensor, clip_count: int) -> Tensor:
        return self.head((self.compute_statistics(maps, clip_count) - self.centre) * self.scale)


class MaLstmNetwork(Network):
    """A clip classifier: a frame encoder, optional attention, an LSTM and an optional motion head.

    Args:
        class_count: The number of classes.
        preprocessing: The frame size, frame count and color mode.
        encoder: The keyword arguments of `create_frame_encoder`.
        pretrained: Whether the encoder stays in evaluation mode, keeping its running statistics.
        regions: The number of attention masks; 0 disables attention.
        hidden: The hidden size of the LSTM.
        motion: Whether to add the logits of a `MotionHead`.
    """

    name = "ma_lstm"
    class_layers = ("head", "encoder.head", "motion.head")

    def __init__(
        self,
        class_count: int,
        preprocessing: Preprocessing,
        *,
        encoder: dict[str, Any],
        pretrained: bool,
        regions: int,
        hidden: int,
        motion: bool,
    ) -> None:
        super().__init__(
            encoder=encoder, pretrained=pretrained, regions=regions, hidden=hidden, motion=motion
        )
        self.encoder = create_frame_encoder(class_count, preprocessing, **encoder)
        self.attention = Attention(self.encoder.width, regions) if regions else None
        self.motion = MotionHead(self.encoder.width, class_count) if motion else None
        self.lstm = nn.LSTM(self.encoder.width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, class_count)

    def get_transfer_target(self, source: Network) -> Network:
        is_residual = isinstance(source, ResidualNetwork)
        return self.encoder if is_residual and isinstance(self.encoder, ResidualNetwork) else self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.arguments["pretrained"]:
            self.encoder.eval()
        return self

    def compute_logits_and_masks(self, clips: Tensor) -> tuple[Tensor, Tensor | None]:
        """Classify clips and return their attention masks.

        Args:
            clips: A batch of shape (clips, channels, frames * size, size).

        Returns:
            The logits, and masks of shape (clips * frames, regions, height, width). The masks are
            None without attention.
        """
        maps = self.encoder.compute_feature_maps(split_frames(clips)).float()
        # Masks are small differences of large sums, which half precision would lose.
        with torch.autocast(maps.device.type, enabled=False):
            steps, masks = self.attention(maps) if self.attention else (maps.mean(dim=(2, 3)), None)
            logits = self.head(self.lstm(steps.unflatten(0, (clips.shape[0], -1)))[0][:, -1])
            return (logits + self.motion(maps, clips.shape[0]) if self.motion else logits), masks

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        return self.compute_logits_and_masks(images)[0]

    @torch.no_grad()
    def draw_figures(self, images: np.ndarray) -> dict[str, np.ndarray]:
        if not self.attention:
            return {}
        frames = convert_to_batch(get_middle_frame(images), self.device)
        _, masks = self.attention(self.encoder.compute_feature_maps(frames))
        frames = nn.functional.interpolate(frames, _FIGURE_SIZE, mode="bilinear").cpu()
        masks = nn.functional.interpolate(masks, _FIGURE_SIZE, mode="bilinear").cpu()
        frames, color = frames.expand(-1, 3, -1, -1), torch.tensor([255.0, 60, 0]).view(3, 1, 1)
        overlays = [frames.lerp(color, 0.65 * mask[:, None] ** 2) for mask in masks.unbind(1)]
        grid = torch.stack([frames, *overlays]).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        return {"Middle frames, and below them each region's attention": grid.byte().numpy()}
