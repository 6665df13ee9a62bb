"""CNN-SIFT-AVG's schedule."""

import logging
import math
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from mien.errors import MienError, check_option

log = logging.getLogger(__name__)


class LossSpike(Callback):
    """When the validation loss spikes, restores the best weights and lowers the learning rate."""

    def __init__(
        self, rise: float = 0.1, factor: float = 0.9, floor: float = 1e-4, nan_retries: int = 3
    ) -> None:
        """A rollback also clears the optimizer's state, and sets the metric `rolled_back`.

        Args:
            rise: The relative increase over the best loss that counts as a spike.
            factor: The factor on the learning rate at each spike.
            floor: The minimum learning rate.
            nan_retries: The number of consecutive rollbacks from a NaN or infinite loss.
        """
        check_option(rise >= 0, "LossSpike's rise", "at least 0", rise)
        check_option(0 < factor <= 1, "LossSpike's factor", "above 0 and at most 1", factor)
        self.rise, self.factor, self.floor, self.nan_retries = rise, factor, floor, nan_retries
        self.best_loss, self.nan_count = math.inf, 0
        self.best_weights: dict[str, torch.Tensor] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.lr_scheduler_configs:
            raise MienError(
                "LossSpike cannot run beside a scheduler, which would undo its changes; "
                "remove it by --trainer.callbacks []"
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        # DDP never averages weights, so a rank that decided alone would diverge permanently.
        loss = trainer.strategy.broadcast(float(trainer.callback_metrics["val_loss"]))
        if math.isfinite(loss):
            self.nan_count, is_spike = 0, loss > self.best_loss * (1 + self.rise)
        else:
            self.nan_count += 1
            is_spike = bool(self.best_weights) and self.nan_count <= self.nan_retries
        if is_spike:
            self._roll_back(trainer, pl_module, loss)
        elif loss < self.best_loss:
            self.best_loss, weights = loss, pl_module.state_dict().items()
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in weights}
        trainer.callback_metrics["rolled_back"] = torch.tensor(float(is_spike))

    def _roll_back(self, trainer: Trainer, module: LightningModule, loss: float) -> None:
        module.load_state_dict(self.best_weights)
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
            for group in optimizer.param_groups:
                group["lr"] = max(group["lr"] * self.factor, min(self.floor, group["lr"]))
        if trainer.is_global_zero:
            message = "Validation loss %.4g after %.4g: restoring the best weights"
            log.info(message, loss, self.best_loss)

    def state_dict(self) -> dict[str, Any]:
        best = {"best_loss": self.best_loss, "best_weights": self.best_weights}
        return best | {"nans_in_a_row": self.nan_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss, self.best_weights = state_dict["best_loss"], state_dict["best_weights"]
        self.nan_count = state_dict["nans_in_a_row"]
