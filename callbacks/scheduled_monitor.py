"""An adapter that shows Lightning's LearningRateMonitor the scheduled learning rate."""

from contextlib import ExitStack
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import LearningRateMonitor


class ScheduledLearningRateMonitor(Callback):
    """Wraps `monitor`, which would log a constant, as the schedule applies only within a step."""

    def __init__(self, monitor: LearningRateMonitor) -> None:
        self.monitor = monitor

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.monitor.on_train_start(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        with _apply_schedule(trainer, pl_module, 0):
            self.monitor.on_train_epoch_start(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        with _apply_schedule(trainer, pl_module, batch_idx):
            self.monitor.on_train_batch_start(trainer)


def _apply_schedule(trainer: Trainer, module: Any, batch_index: int) -> ExitStack:
    stack = ExitStack()
    for optimizer in trainer.optimizers:
        stack.enter_context(module.apply_schedule(optimizer, trainer.current_epoch, batch_index))
    return stack
