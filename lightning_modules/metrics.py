"""Per-epoch metrics."""

import torch
from torch import Tensor
from torchmetrics import Metric


class MaskedMeans(Metric):
    """Means over the unmasked samples of all ranks.

    torchmetrics' MeanMetric either drops NaN, which hides a diverged run, or ignores the weights
    that mark padding samples.

    Args:
        names: The name of each value that `update` receives after the mask.
    """

    sums: Tensor

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        self.names = names
        self.add_state("sums", torch.zeros(1 + len(names)), dist_reduce_fx="sum")

    def update(self, mask: Tensor, *values: Tensor) -> None:
        self.sums += (torch.stack([mask, *values]) * mask).sum(dim=1)

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.sums[1:] / self.sums[0], strict=True))
