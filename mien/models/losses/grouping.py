"""The channel grouping loss of MA-CNN (Zheng et al. 2017), as MA-LSTM uses it.

`masks` always has shape (frames, regions, height, width).
"""

import torch
from torch import Tensor

_MARGIN, _DIVERSITY_WEIGHT = 0.02, 2


def compute_grid_positions(maps: Tensor) -> Tensor:
    """Return the (y, x) position, from 0 to 1, of each cell of the flattened `maps`."""
    axes = (torch.linspace(0, 1, size, device=maps.device) for size in maps.shape[-2:])
    return torch.cartesian_prod(*axes)


def find_peaks(maps: Tensor) -> Tensor:
    """Return the (y, x) position, from 0 to 1, of the first maximum of each map."""
    return compute_grid_positions(maps)[maps.flatten(-2).argmax(dim=-1)]


def compute_distance_loss(masks: Tensor) -> Tensor:
    """Return the paper's Dis per frame and region: the weighted squared distance to the peak."""
    offsets = compute_grid_positions(masks) - find_peaks(masks)[..., None, :]
    return (masks.flatten(2) * offsets.square().sum(dim=-1)).mean(dim=2)


def compute_diversity_loss(masks: Tensor) -> Tensor:
    """Return the paper's Div per frame and region: the overlap with the other regions' masks."""
    diagonal = torch.eye(masks.shape[1], dtype=torch.bool, device=masks.device)[:, :, None, None]
    max_of_others = masks[:, None].masked_fill(diagonal, 0).amax(dim=2)
    return (masks * (max_of_others - _MARGIN)).mean(dim=(2, 3))


def compute_grouping_loss(masks: Tensor) -> Tensor:
    """Return the paper's L_cg per frame: the weighted sum of Dis and Div, averaged over regions."""
    losses = compute_distance_loss(masks) + _DIVERSITY_WEIGHT * compute_diversity_loss(masks)
    return losses.mean(dim=1)
