"""Callbacks that inject faults at given epochs. Epochs count from 0."""

import os
from pathlib import Path

import torch
from pytorch_lightning import Callback


class CorruptHead(Callback):
    """Scales the head just before validation, and sends the signal in $KILL_AT (epoch,signal).

    With `dump`, each rank leaves its final weights and learning rate there.
    """

    def __init__(self, epochs: list[int], factor: str = "-50", dump: str = ""):
        self.epochs, self.factor, self.dump = epochs, float(factor), dump

    def on_validation_start(self, trainer, module):
        if trainer.current_epoch in self.epochs:
            module.network.head.weight.data.mul_(self.factor)

    def on_train_batch_start(self, trainer, module, batch, index):
        epoch, signal = map(int, os.environ.get("KILL_AT", "-1,0").split(","))
        is_target_rank = os.environ.get("KILL_RANK") in (None, str(trainer.global_rank))
        if is_target_rank and (trainer.current_epoch, index) == (epoch, 2):
            os.kill(os.getpid(), signal)

    def on_train_end(self, trainer, module):
        if self.dump:
            lr = trainer.optimizers[0].param_groups[0]["lr"]
            state = {"state_dict": module.state_dict(), "lr": lr}
            torch.save(state, Path(self.dump, f"rank{trainer.global_rank}.pt"))


class ScriptedLoss(CorruptHead):
    """Replaces each epoch's validation loss, on rank 0 only: the other ranks see a steady fall."""

    def __init__(self, losses: list[float], dump: str = ""):
        super().__init__([], dump=dump)
        self.losses = losses

    def on_fit_start(self, trainer, module):
        log = module.log

        def log_scripted(name, value, **options):
            if name == "val_loss":
                epoch = trainer.current_epoch
                value = self.losses[epoch] if trainer.is_global_zero else 1 / (epoch + 1)
                options["sync_dist"] = False
            log(name, value, **options)

        module.log = log_scripted

    def on_validation_end(self, trainer, module):
        epoch = trainer.current_epoch
        if self.dump and trainer.is_global_zero:
            torch.save({"state_dict": module.state_dict()}, Path(self.dump, f"epoch{epoch}.pt"))


def get_batch_size(batch):
    return len(batch.indices)


def raise_error(*_):
    raise ZeroDivisionError
