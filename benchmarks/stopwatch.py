"""Callbacks that time and compile mien and the stock baseline identically."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer


class Stopwatch(Callback):
    """Writes when the first step ended, and the images per second of each training epoch."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.timing: dict[str, Any] = {"images_per_second": []}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epoch_start, self.image_count = time.time(), 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if pl_module.device.type == "cuda" and trainer.is_last_batch:
            torch.cuda.synchronize()
        self.image_count += len(batch[0])
        self.last_step_end = time.time()
        self.timing.setdefault("first_step", self.last_step_end)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds = self.last_step_end - self.epoch_start
        self.timing["images_per_second"].append(self.image_count / seconds)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.path.write_text(json.dumps(self.timing))


class CompileNetwork(Callback):
    """Applies torch.compile to the module's `network`. `reduce-overhead` adds CUDA graphs."""

    def __init__(self, mode: str) -> None:
        self.mode = mode

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.mode != "eager":
            pl_module.get_submodule("network").compile(mode=self.mode, dynamic=False)
