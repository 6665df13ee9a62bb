"""Self-distillation by temporal ensembling (Laine and Aila 2017), with no extra forward pass.

Blending the targets with the network's earlier predictions reduces overfitting to label noise.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_DECAY = 0.8  # of the moving average, per epoch


class TemporalEnsemble:
    """An exponential moving average of each sample's predicted probabilities.

    Args:
        means: The averages, of shape (samples, classes): zeros, or those of a checkpoint.
    """

    def __init__(self, means: Tensor) -> None:
        self.means, self._predictions = means, torch.zeros_like(means)

    def blend_targets(self, indices: Tensor, targets: Tensor, weight: float) -> Tensor:
        """Interpolate between the targets and the averaged predictions.

        Args:
            indices: The sample index of each target.
            targets: Class probabilities of shape (batch, classes).
            weight: The weight of the averaged predictions, from 0 to 1.

        Returns:
            The blended targets. A sample without earlier predictions keeps its target.
        """
        sums = self.means[indices].sum(dim=1, keepdim=True)
        return targets.lerp(self.means[indices] / sums.clamp_min(1e-9), weight * (sums > 0))

    def update_predictions(self, indices: Tensor, logits: Tensor) -> None:
        """Record this epoch's `logits` for the samples at `indices`."""
        self._predictions[indices] = logits.detach().softmax(dim=1).nan_to_num()

    def finish_epoch(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Add this epoch's predictions to the moving average.

        Args:
            sum_over_ranks: An all-reduce that sums a tensor over the processes.
        """
        self.means.lerp_(sum_over_ranks(self._predictions), 1 - _DECAY)
        self._predictions.zero_()
