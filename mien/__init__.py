"""Learn emotion from images and video."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mien.errors import MienError as MienError

if TYPE_CHECKING:
    from mien.data.readers.registry import register_dataset as register_dataset
    from mien.data.table import Sample as Sample, SampleTable as SampleTable
    from mien.experiments.crossval import cross_validate as cross_validate
    from mien.inference.predictor import Predictor as Predictor
    from mien.inference.records import Face as Face, Record as Record
    from mien.models.backbones import create_backbone as create_backbone
    from mien.models.registry import register_network as register_network
    from mien.training.api import resume_training as resume_training, train_model as train_model
    from mien.training.evaluation import evaluate_checkpoint as evaluate_checkpoint
    from mien.training.tracking import WandbOptions as WandbOptions

__version__ = "0.6.0"
_EXPORTS = {
    "data.readers.registry": ["register_dataset"],
    "data.table": ["Sample", "SampleTable"],
    "experiments.crossval": ["cross_validate"],
    "inference.predictor": ["Predictor"],
    "inference.records": ["Face", "Record"],
    "models.backbones": ["create_backbone"],
    "models.registry": ["register_network"],
    "training.api": ["resume_training", "train_model"],
    "training.evaluation": ["evaluate_checkpoint"],
    "training.tracking": ["WandbOptions"],
}
__all__ = ["Face", "MienError", "Predictor", "Record"]  # those that need no torch

# These libraries send telemetry unless it is disabled before they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def __getattr__(name: str) -> Any:
    """Import on demand, so that `mien --help` and prediction start quickly."""
    for module_name, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"mien.{module_name}"), name)
    raise AttributeError(f"module 'mien' has no attribute '{name}'")
