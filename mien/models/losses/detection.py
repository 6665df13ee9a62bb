"""Detector losses, and the sampling of training windows.

`boxes` is always as in `PatchBatch`: a zero-padded tensor of shape (batch, boxes, 5), whose rows
are (x1, y1, x2, y2, ignore flag). Windows are rows of (x1, y1, x2, y2).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, smooth_l1_loss

from mien.models.architectures.dense import STRIDE
from mien.models.architectures.smtcnn import encode_offsets, expand_to_squares

NEGATIVE, POSITIVE, PART, UNUSED = range(4)
_LABEL_RATIO = {NEGATIVE: 3, POSITIVE: 1, PART: 1}
_HARD_EXAMPLE_FRACTION = 0.7


def label_windows(image_indices: Tensor, windows: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Label each window by its highest IoU with a box of its image.

    Args:
        image_indices: The batch index of each window.
        windows: The windows.
        boxes: The ground truth boxes.

    Returns:
        Each window's label (`NEGATIVE`, `POSITIVE`, `PART` or `UNUSED`) and its offsets to the box.
    """
    from torchvision.ops import box_iou

    ious, box_indices = box_iou(windows[:, None], boxes[image_indices, :, :4])[:, 0].max(dim=1)
    matched_boxes = boxes[image_indices, box_indices]
    labels = torch.full_like(image_indices, UNUSED)
    labels[ious >= 0.4] = PART
    labels[ious > 0.65] = POSITIVE
    labels[matched_boxes[:, 4] > 0] = UNUSED
    labels[ious < 0.3] = NEGATIVE
    return labels, encode_offsets(windows, matched_boxes[:, :4])


def sample_windows_near_boxes(boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sample square windows around each box, from high to low overlap.

    Args:
        boxes: The ground truth boxes. Padding and ignored boxes are skipped.
        count: The number of windows per box.

    Returns:
        The batch index of each window, and the windows.
    """
    is_valid = (boxes[..., 2] > 0) & (boxes[..., 4] == 0)
    squares = expand_to_squares(boxes[is_valid][:, :4]).repeat(count, 1)
    sizes = squares[:, 2:] - squares[:, :2]
    noise = torch.randn(len(sizes), 3, device=boxes.device) * torch.rand_like(sizes[:, :1]) * 0.35
    centers = squares[:, :2] + sizes * (0.5 + noise[:, :2])
    radii = sizes * noise[:, 2:].exp() * 0.45
    return is_valid.nonzero()[:, 0].repeat(count), torch.cat([centers - radii, centers + radii], 1)


def sample_random_windows(images: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sample square windows with log-uniform sizes, from 12 pixels to the image size.

    Args:
        images: A batch of square images.
        count: The number of windows per image.

    Returns:
        The batch index of each window, and the windows.
    """
    image_indices = torch.arange(len(images), device=images.device).repeat(count)
    uniform, image_size = torch.rand(len(image_indices), 3, device=images.device), images.shape[2]
    sizes = 12 * (image_size / 12) ** uniform[:, 2:]
    corners = uniform[:, :2] * (image_size - sizes)
    return image_indices, torch.cat([corners, corners + sizes], dim=1)


def sample_balanced_windows(labels: Tensor, total: int) -> Tensor:
    """Sample negative, positive and part windows in the ratio 3:1:1, as far as available.

    Args:
        labels: The labels from `label_windows`.
        total: The approximate number of windows.

    Returns:
        The indices of the sampled windows.
    """
    order, ratio_sum = torch.randperm(len(labels), device=labels.device), sum(_LABEL_RATIO.values())
    counts = {label: math.ceil(total * ratio / ratio_sum) for label, ratio in _LABEL_RATIO.items()}
    return torch.cat([order[labels[order] == label][:count] for label, count in counts.items()])


def compute_cascade_loss(outputs: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
    """Compute SMTCNN's L_cd: cross-entropy on hard examples, plus half the squared offset error.

    Args:
        outputs: Two logits and four predicted offsets per window.
        labels: The labels from `label_windows`.
        offsets: The target offsets from `label_windows`.

    Returns:
        A scalar.
    """
    is_classified, is_regressed = labels <= POSITIVE, (labels == POSITIVE) | (labels == PART)
    losses = cross_entropy(outputs[is_classified, :2], labels[is_classified], reduction="none")
    hardest = losses.topk(math.ceil(_HARD_EXAMPLE_FRACTION * len(losses))).values
    errors = (outputs[is_regressed, 2:] - offsets[is_regressed]).square()
    return hardest.sum() / max(1, len(hardest)) + 0.5 * errors.sum() / max(1, len(errors))


def compute_dense_loss(
    cells: Tensor, logits: Tensor, predicted: Tensor, boxes: Tensor, rolls: Tensor
) -> Tensor:
    """Compute quality focal loss (Li et al. 2020) on all cells, plus GIoU loss near box centers.

    Args:
        cells: The (x, y) position of each cell, of shape (cells, 2).
        logits: Face logits of shape (batch, cells).
        predicted: Predicted boxes of shape (batch, cells, 4). A fifth value is a predicted roll,
            which adds a smooth L1 loss.
        boxes: The ground truth boxes.
        rolls: The rotation of each patch in radians.

    Returns:
        A scalar.
    """
    from torchvision.ops import generalized_box_iou_loss

    sizes, centers = boxes[..., 2:4] - boxes[..., :2], (boxes[..., :2] + boxes[..., 2:4]) / 2
    radii = (torch.where(boxes[..., 4:] > 0, 0.5, 0.2) * sizes).clamp_min(STRIDE / 2)
    is_near = ((cells - centers[:, :, None]).abs() <= radii[:, :, None]).all(dim=3)
    is_near &= sizes[..., :1] > 0  # (batch, boxes, cells)
    # A cell near several boxes is assigned to the smallest, and to an ignored box last.
    costs = sizes.prod(dim=2) + 1e6 * boxes[..., 4]
    box_indices = torch.where(is_near, costs[..., None], torch.inf).argmin(dim=1)
    matched_boxes = boxes.gather(1, box_indices[..., None].expand(-1, -1, 5))
    is_assigned = is_near.any(dim=1)
    is_positive = is_assigned & (matched_boxes[..., 4] == 0)
    # Downweight the many cells of a large box, so that it does not dominate small boxes.
    weights = is_near.sum(dim=2).gather(1, box_indices)[is_positive].float().rsqrt()
    positives = predicted[is_positive]
    box_losses = generalized_box_iou_loss(positives[:, :4], matched_boxes[is_positive][:, :4])
    qualities = 1 - box_losses.detach().clamp(0, 1) / 2
    if positives.shape[1] > 4:
        target_rolls = rolls[:, None].expand_as(logits)[is_positive]
        roll_losses = smooth_l1_loss(positives[:, 4], target_rolls, reduction="none", beta=0.3)
        box_losses = box_losses + roll_losses
    targets = torch.zeros_like(logits).masked_scatter(is_positive, qualities)
    cell_weights = (~is_assigned).float().masked_scatter(is_positive, weights)
    losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    focal_loss = (losses * (targets - logits.sigmoid()).square() * cell_weights).sum()
    return (focal_loss + (box_losses * weights).sum()) / weights.sum().clamp_min(len(boxes) / 2)
