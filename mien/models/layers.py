"""Layers and tensor utilities shared by the networks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn


def convert_to_batch(images: np.ndarray, device: torch.device) -> Tensor:
    """Convert uint8 NHWC images to a float NCHW tensor on `device`, without rescaling."""
    return torch.tensor(images, device=device).permute(0, 3, 1, 2).float()


def wrap_for_arrays(run: Callable[..., Tensor], device: torch.device) -> Callable[..., np.ndarray]:
    """Wrap a tensor function so that it takes and returns NumPy arrays.

    Args:
        run: The function. It runs without gradients.
        device: The device of its input tensors.

    Returns:
        The wrapped function.
    """

    @torch.no_grad()
    def run_on_arrays(*arrays: np.ndarray) -> np.ndarray:
        return run(*(torch.tensor(array, device=device) for array in arrays)).cpu().numpy()

    return run_on_arrays


def scale_to_signed_range(images: Tensor) -> Tensor:
    """Map values from 0 to 255 to the range -1 to 1."""
    return images / 127.5 - 1


def standardize_images(images: Tensor) -> Tensor:
    """Scale each image to zero mean and unit variance. A constant image becomes zeros."""
    std, mean = torch.std_mean(images, dim=(1, 2, 3), correction=0, keepdim=True)
    return (images - mean) / std.clamp_min(1e-6)


class Dropout(nn.Dropout):
    """Dropout that is faster on a CPU, where torch draws one random number per element.

    Each 64-bit draw masks four elements here, so the rate has a resolution of 1 / 65,536.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and inputs.is_cpu and 0 < self.p < 1):
            return super().forward(inputs)
        bits = torch.empty(inputs.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        mask = torch.empty_like(inputs)
        noise = bits.view(torch.int16).as_strided(mask.shape, mask.stride())
        return inputs * mask.copy_(noise >= int(self.p * 2**16) - 2**15).mul_(1 / (1 - self.p))


def split_frames(clips: Tensor) -> Tensor:
    """Reshape (clips, channels, frames * size, size) to (clips * frames, channels, size, size)."""
    _, channels, _, size = clips.shape
    return clips.permute(0, 2, 3, 1).reshape(-1, size, size, channels).permute(0, 3, 1, 2)
