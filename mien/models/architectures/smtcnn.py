"""SMTCNN (Wen et al. 2021): MTCNN's P-Net and R-Net (Zhang et al. 2016), without landmarks.

Windows and boxes are rows of (x1, y1, x2, y2).
"""

import numpy as np
import torch
from torch import Tensor, nn

from mien.detection.scanning import propose_windows
from mien.io.images import Preprocessing
from mien.models.detector import DetectorNetwork, GraphSpec, center_pixels, compute_cell_positions
from mien.models.layers import wrap_for_arrays

# (output channels, kernel size, has pooling). R-Net's last is the paper's fully connected layer.
_PNET_LAYERS = [(10, 3, True), (16, 3, False), (32, 3, False)]
_RNET_LAYERS = [(28, 3, True), (48, 3, True), (64, 2, False), (128, 3, False)]


def _create_stage(channels: int, layer_specs: list[tuple[int, int, bool]]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width, kernel_size, has_pooling in layer_specs:
        layers += [nn.Conv2d(channels, width, kernel_size), nn.PReLU(width)]
        if has_pooling:
            layers.append(nn.MaxPool2d(3, 2, ceil_mode=True))
        channels = width
    return nn.Sequential(*layers, nn.Conv2d(channels, 6, 1))


def encode_offsets(windows: Tensor, boxes: Tensor) -> Tensor:
    """Return the corner offsets from `windows` to `boxes`, as fractions of the window size."""
    return (boxes - windows) / (windows[:, 2:] - windows[:, :2]).repeat(1, 2)


def apply_offsets(windows: Tensor, offsets: Tensor) -> Tensor:
    """Return the boxes that `offsets` encode; the inverse of `encode_offsets`."""
    sizes = windows[..., 2:] - windows[..., :2]
    return windows + offsets * torch.cat([sizes, sizes], dim=-1)


def expand_to_squares(boxes: Tensor) -> Tensor:
    """Return the concentric square that encloses each box, at least 2 pixels wide."""
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    radii = (boxes[..., 2:] - boxes[..., :2]).amax(dim=-1, keepdim=True).clamp_min(2) / 2
    return torch.cat([centers - radii, centers + radii], dim=-1)


class Smtcnn(DetectorNetwork):
    """A two-stage cascade. Each stage outputs two logits and four box offsets per window.

    Args:
        class_count: Unused; part of the `Network` constructor signature.
        preprocessing: The maximum input size and the color mode.
        smallest: The size of the smallest face to detect, in pixels.
    """

    name = "smtcnn"
    gate_candidates = (0.6, 0.3, 0.8)

    def __init__(self, class_count: int, preprocessing: Preprocessing, *, smallest: int) -> None:
        super().__init__(preprocessing, smallest=smallest)
        self.pnet = _create_stage(preprocessing.shape[2], _PNET_LAYERS)
        self.rnet = _create_stage(preprocessing.shape[2], _RNET_LAYERS)

    def classify_windows(
        self, images: Tensor, image_indices: Tensor, windows: Tensor, *, refine: bool
    ) -> Tensor:
        """Run one stage on cropped windows.

        Args:
            images: An NCHW batch with values from 0 to 255.
            image_indices: The batch index of each window.
            windows: The windows to crop.
            refine: Whether to run R-Net instead of P-Net.

        Returns:
            A tensor of shape (windows, 6).
        """
        from torchvision.ops import roi_align

        stage, size = (self.rnet, 24) if refine else (self.pnet, 12)
        rois = torch.cat([image_indices[:, None], windows], dim=1)
        return stage(roi_align(center_pixels(images), rois, size, aligned=True)).flatten(1).float()

    def scan_images(self, images: Tensor, inverse_scale: Tensor) -> Tensor:
        """Run P-Net on one level of the image pyramid.

        Args:
            images: The resized NHWC batch.
            inverse_scale: The (x, y, x, y) factors from resized to original coordinates.

        Returns:
            A tensor of shape (batch, windows, 9): the window, its score and its proposed square.
        """
        maps = self.pnet(center_pixels(images.permute(0, 3, 1, 2))).float()
        outputs, corners = maps.flatten(2).mT, compute_cell_positions(maps, 2)
        windows = torch.cat([corners, corners + 12], dim=1) * inverse_scale
        windows = windows.expand_as(outputs[..., 2:])
        squares = expand_to_squares(apply_offsets(windows, outputs[..., 2:]))
        return torch.cat([windows, outputs[..., :2].softmax(dim=2)[..., 1:], squares], dim=2)

    def refine_windows(self, image: Tensor, windows: Tensor) -> Tensor:
        """Run R-Net on the proposals of one image.

        Args:
            image: A tensor of shape (1, height, width, channels).
            windows: The proposals.

        Returns:
            One row of (x1, y1, x2, y2, score) per window.
        """
        indices = torch.zeros_like(windows[:, 0])
        outputs = self.classify_windows(image.permute(0, 3, 1, 2), indices, windows, refine=True)
        scores = outputs[:, :2].softmax(dim=1)[:, 1:]
        return torch.cat([apply_offsets(windows, outputs[:, 2:]), scores], dim=1)

    def generate_proposals(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Generate P-Net's proposals, for training R-Net.

        Args:
            images: An NCHW batch with values from 0 to 255.

        Returns:
            The batch index of each proposal, and the square proposals.
        """
        pixels = images.permute(0, 2, 3, 1).cpu().numpy()
        scan = wrap_for_arrays(self.scan_images, self.device)
        proposals = propose_windows(scan, pixels, self.arguments["smallest"], float(self.gate))
        image_indices = np.repeat(range(len(proposals)), list(map(len, proposals)))
        return images.new_tensor(image_indices).long(), images.new_tensor(np.concatenate(proposals))

    def get_graph_specs(self) -> dict[str, GraphSpec]:
        image_input = {"pictures": (1, "height", "width", self.preprocessing.shape[2])}
        return {
            "scan": GraphSpec(self.scan_images, {**image_input, "back": (4,)}),
            "refine": GraphSpec(self.refine_windows, {**image_input, "windows": ("windows", 4)}),
        }
