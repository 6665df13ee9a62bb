"""Focal loss (Lin et al. 2017), with the class weights of Fu, Tang and Xiao (2020)."""

from torch import Tensor
from torch.nn.functional import cross_entropy


def compute_focal_loss(
    logits: Tensor, targets: Tensor, gamma: float = 0.0, alpha: Tensor | None = None
) -> Tensor:
    """Compute -alpha (1 - p)^gamma ln p, weighted by the target distribution.

    With `gamma` 0 and no `alpha`, this is cross-entropy.

    Args:
        logits: A tensor of shape (batch, classes).
        targets: Class probabilities of the same shape.
        gamma: The focusing exponent.
        alpha: One weight per class.

    Returns:
        One loss per sample.
    """
    if gamma:
        # Without the clamp, the gradient at p = 1 is NaN for gamma < 1.
        targets = targets * (1 - logits.softmax(dim=1)).clamp_min(1e-12) ** gamma
    return cross_entropy(logits, targets if alpha is None else targets * alpha, reduction="none")


def compute_class_weights(counts: Tensor) -> Tensor:
    """Compute inverse-frequency class weights.

    Args:
        counts: The number of samples in each class.

    Returns:
        Weights with a mean of 1 over the samples, and 0 for a class without samples.
    """
    has_samples = counts > 0
    return (counts.sum() / (has_samples.sum() * counts)).where(has_samples, 0)
