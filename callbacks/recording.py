"""Writing a run's checkpoints and learning curves after each epoch's validation."""

import math
import time
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint

from mien.data.split_file import write_split_file
from mien.errors import MienError
from mien.runs.directory import RunDirectory


class BestCheckpointWriter(Callback):
    """Writes the best.ckpt of `run`. It must precede any callback that changes the weights."""

    state_key = "KeepBest"  # as checkpoints store it

    def __init__(self, run: RunDirectory, is_fold: bool = False) -> None:
        self.run, self.is_fold, self.best_score = run, is_fold, -math.inf

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            pl_module.model.save_frozen(self.run.path, is_fold=self.is_fold)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        metrics, monitor = trainer.callback_metrics, pl_module.keep
        if trainer.sanity_checking or not math.isfinite(metrics["val_loss"]):
            return
        score = float(trainer.global_step if monitor == "last" else metrics[monitor])
        score = -score if monitor == "val_loss" else score
        if score > self.best_score:
            self.best_score = score
            if trainer.is_global_zero:
                self.run.delete_results()
                pl_module.model.save(self.run.best, include_frozen=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best"]


class EpochRecorder(Checkpoint):
    """Writes `config`, metrics.csv and last.ckpt into `run`, and stops a run that has diverged.

    Lightning calls a `Checkpoint` after all other callbacks, so last.ckpt includes their changes.
    Saving after validation, instead of at the end of the training epoch, makes resuming exact.
    """

    state_key = "RecordEpoch"  # as checkpoints store it

    def __init__(self, run: RunDirectory, config: dict[str, Any]) -> None:
        self.run, self.config = run, config
        self.epochs: list[dict[str, float]] = []
        self._start_time = time.perf_counter()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # No earlier, so that settings which Lightning refuses never reach the directory.
        data = pl_module.datamodule.data
        if trainer.strategy.broadcast(data.fingerprint) != data.fingerprint:
            raise RuntimeError(f"rank {trainer.global_rank} has other data or another split than 0")
        if trainer.is_global_zero:
            write_split_file(self.run.splits, data)
            self.run.write_config(self.config)
        # A resumed run repeats on_train_epoch_end, where EarlyStopping reads that epoch's metrics.
        for name, value in self.epochs[-1].items() if self.epochs else ():
            if name not in ("epoch", "seconds"):
                trainer.callback_metrics[name] = torch.tensor(value)
        # Lightning steps these after last.ckpt is saved, and skips that step when it resumes.
        for config in trainer.lr_scheduler_configs if self.epochs else ():
            if config.reduce_on_plateau and config.interval == "epoch":
                config.scheduler.step(trainer.callback_metrics[str(config.monitor)])  # type: ignore[arg-type]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start_time = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Lightning validates before an early stop, but would not at max_steps.
        trainer.should_stop |= 0 <= trainer.max_steps <= trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        epoch = {
            "epoch": trainer.current_epoch + 1,
            **{name: float(value) for name, value in trainer.callback_metrics.items()},
            "seconds": round(time.perf_counter() - self._start_time, 2),
        }
        self.epochs.append(epoch)
        if trainer.is_global_zero:
            self.run.write_metrics(self.epochs)
        for logger in trainer.loggers:
            logger.log_metrics(epoch, step=trainer.global_step)
        if not math.isfinite(epoch["val_loss"]) and not epoch.get("rolled_back"):
            trainer.strategy.barrier()
            state = "best.ckpt is intact" if self.run.best.exists() else "no epoch was usable"
            raise MienError(
                f"{self.run.path}: the loss became NaN or infinite in epoch {epoch['epoch']} and "
                f"could not be rolled back; {state}. Try a lower --model.lr"
            )
        trainer.save_checkpoint(self.run.last, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs = state_dict["epochs"]
