"""The improved focal loss's schedule."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from mien.errors import check_option


class GammaSchedule(Callback):
    """Raises gamma in equal steps to `model.gamma`."""

    def __init__(self, every: int = 10, steps: int = 5, hold: bool = True) -> None:
        """Gamma depends on the epoch alone, so ranks and resumed runs agree on it.

        Args:
            every: The number of epochs per step; the paper's N.
            steps: The number of steps up to `model.gamma`.
            hold: Whether gamma stays there, instead of rising further.
        """
        check_option(every > 0, "GammaSchedule's every", "at least 1", every)
        check_option(steps > 0, "GammaSchedule's steps", "at least 1", steps)
        self.every, self.steps, self.hold = every, steps, hold

    def compute_fraction(self, epoch: int) -> float:
        """Compute the fraction of `model.gamma` that applies in an epoch.

        Args:
            epoch: The epoch, counted from 0.

        Returns:
            The fraction, which exceeds 1 only without `hold`.
        """
        fraction = (epoch // self.every + 1) / self.steps
        return min(fraction, 1) if self.hold else fraction

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        name = type(pl_module).__name__
        check_option(hasattr(pl_module, "gamma"), "GammaSchedule's module", "one with gamma", name)
        pl_module.current_gamma = pl_module.gamma * self.compute_fraction(trainer.current_epoch)
