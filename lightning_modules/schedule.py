"""Linear warm-up and cooldown of the learning rate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import LightningModule


class ScheduleMixin(LightningModule):
    """Scales the learning rate during each step. A scheduler would undo LossSpike's reductions."""

    warmup: int
    cooldown: float
    cooldown_to: float
    last_lr: float | None = None

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Any,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        with self.apply_schedule(optimizer, epoch, batch_idx):
            optimizer.step(closure=optimizer_closure)

    @contextmanager
    def apply_schedule(self, optimizer: Any, epoch: int, batch_idx: int) -> Iterator[None]:
        """Scale the learning rates for one step, and then restore them.

        Args:
            optimizer: The optimizer that is about to step.
            epoch: The current epoch.
            batch_idx: The batch's index in that epoch.

        Yields:
            None, while the scaled learning rates apply.
        """
        base_lrs = [group["lr"] for group in optimizer.param_groups]
        warmup_factor = min(1.0, (self.global_step + 1) / max(self.warmup, 1))
        remaining = 1 - self.compute_progress(epoch, batch_idx)
        remaining = min(1.0, remaining / self.cooldown) if self.cooldown else 1.0
        for group in optimizer.param_groups:
            group["lr"] *= warmup_factor * (self.cooldown_to + (1 - self.cooldown_to) * remaining)
        self.last_lr = next(group["lr"] for group in optimizer.param_groups if group["params"])
        yield
        for group, base_lr in zip(optimizer.param_groups, base_lrs, strict=True):
            group["lr"] = base_lr

    def get_stage_epochs(self, epoch: int) -> range:
        """Find the training stage of an epoch.

        Args:
            epoch: The epoch, counted from 0.

        Returns:
            The epochs that share a cooldown with it.
        """
        return range(self.trainer.max_epochs or 0)

    def compute_progress(self, epoch: int, batch_idx: int) -> float:
        """Compute the progress of training.

        Args:
            epoch: The current epoch.
            batch_idx: The batch's index in that epoch.

        Returns:
            The completed fraction of the stage or of `max_steps`, whichever is larger.
        """
        batch_count, epochs = self.trainer.num_training_batches, self.get_stage_epochs(epoch)
        counters = (
            ((epoch - epochs.start) * batch_count + batch_idx, len(epochs) * batch_count),
            (self.global_step, self.trainer.max_steps),
        )
        return max((step / limit for step, limit in counters if limit > 0), default=0)
