"""What Lightning's own callbacks need in order to work with mien's modules and run directory."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from jsonargparse import Namespace
from pytorch_lightning import Callback, LightningModule, callbacks
from pytorch_lightning.callbacks import DeviceStatsMonitor, LearningRateMonitor, ThroughputMonitor

from mien.callbacks.scheduled_monitor import ScheduledLearningRateMonitor
from mien.errors import MienError

_UNSUPPORTED = {
    callbacks.BackboneFinetuning: "set model.finetune or model.backbone_lr instead",
    callbacks.BatchSizeFinder: "config.yaml would not record its result, so set data.batch_size",
    callbacks.LearningRateFinder: "config.yaml would not record its result, so sweep model.lr",
}


def needs_logger(configured: Sequence[Callback]) -> bool:
    """Return whether one of the `configured` callbacks refuses a Trainer with no logger.

    Args:
        configured: The config's callbacks.

    Returns:
        True if one of them is a stock monitor.
    """
    monitors = DeviceStatsMonitor, LearningRateMonitor, ThroughputMonitor
    return any(isinstance(callback, monitors) for callback in configured)


def finalizes_weights(configured: Sequence[Callback]) -> bool:
    """Return whether a callback writes its result into the network when training ends.

    Args:
        configured: The config's callbacks.

    Returns:
        True if one of them prunes or averages weights.
    """
    types = callbacks.ModelPruning, callbacks.StochasticWeightAveraging, callbacks.WeightAveraging
    return any(isinstance(callback, types) for callback in configured)


def adapt_callback(callback: Callback) -> Callback:
    """Make a stock callback work with mien's modules.

    Args:
        callback: One of the config's callbacks.

    Returns:
        The callback to give the Trainer.

    Raises:
        MienError: If it is unsupported.
    """
    for callback_type, advice in _UNSUPPORTED.items():
        if isinstance(callback, callback_type):
            raise MienError(f"trainer.callbacks: {callback_type.__name__} cannot be used; {advice}")
    if isinstance(callback, LearningRateMonitor):
        return ScheduledLearningRateMonitor(callback)
    if isinstance(callback, callbacks.SpikeDetection):  # its load_state_dict misspells this name
        vars(callback)["running"] = callback.running_mean
    return callback


def adapt_module(module: LightningModule, configured: Sequence[Callback]) -> None:
    """Change the memory format of `module`, if a `configured` callback needs that.

    Args:
        module: The module to train.
        configured: The config's callbacks.
    """
    if any(isinstance(callback, callbacks.ModelPruning) for callback in configured):
        module.to(memory_format=torch.contiguous_format)  # it flattens weights with `view`


def serialize_callbacks(value: Any) -> Any:
    """Convert parsed settings to YAML types. jsonargparse's dump fails on some stock arguments.

    Args:
        value: The parsed `trainer.callbacks`, or a part of it.

    Returns:
        Its dicts, lists and scalars.
    """
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, dict):
        return {key: serialize_callbacks(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(serialize_callbacks, value))
    if isinstance(value, Enum):
        return value.value if isinstance(value, str) else value.name
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return value if value is None or isinstance(value, bool | int | float) else str(value)
