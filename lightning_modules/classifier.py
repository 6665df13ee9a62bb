"""The loss options that the papers' classifiers share, and users' own networks and losses."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from mien.errors import MienError, check_option, describe_cause
from mien.io.images import Preprocessing
from mien.lightning_modules.base import BaseModule
from mien.models.losses.focal import compute_class_weights, compute_focal_loss
from mien.models.losses.temporal_ensemble import TemporalEnsemble
from mien.models.network import TestView
from mien.models.registry import create_network, register_network
from mien.tasks import CLASSIFICATION


class ConfigurableLossModule(BaseModule):
    """Trains by cross-entropy, the focal loss or a user's loss, on hard or soft labels."""

    def __init__(
        self,
        test_view: TestView = "plain",
        gamma: float = 0.0,
        class_weights: bool = False,
        smoothing: float = 0.0,
        distil: float = 0.0,
        loss: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of `BaseModule`.

        Args:
            test_view: Test-time augmentation; `mirror` averages over the horizontal flip.
            gamma: The focal loss's exponent; 0 gives cross-entropy. GammaSchedule makes it rise.
            class_weights: Whether to weight the loss by inverse class frequency.
            smoothing: Label smoothing, from 0 to 1.
            distil: The self-distillation weight, from 0 to 1, which is reached at mid-run.
            loss: A loss of your own, by class_path. It receives logits and class indices.
        """
        super().__init__(**kwargs)
        check_option(0 <= gamma < float("inf"), "model.gamma", "at least 0", gamma)
        check_option(0 <= smoothing < 1, "model.smoothing", "at least 0 and below 1", smoothing)
        check_option(0 <= distil < 1, "model.distil", "at least 0 and below 1", distil)
        for name in ("gamma", "class_weights", "smoothing", "distil") if loss is not None else ():
            value, default = self.init_args[name], "false" if name == "class_weights" else "0"
            check_option(not value, f"model.{name}", f"{default} with model.loss", value)
        self.smoothing, self.distil, self.loss = smoothing, distil, loss
        self.gamma = self.current_gamma = gamma
        self.alpha: Tensor | None = None
        self._stored_means: Tensor | None = None

    def build(self, *args: Any, **kwargs: Any) -> None:
        super().build(*args, **kwargs)
        self.network.test_view = self.init_args.test_view

    def _prepare_training(self) -> None:
        super()._prepare_training()
        if not self.network.output_head.is_softmax:  # the loss options are for class labels
            if self.loss is not None:
                advice = "override BaseModule.compute_loss"
                raise MienError(
                    f"model.loss receives class indices; for {self.task.name}, {advice}"
                )
            self.distil = 0

    def on_train_start(self) -> None:
        super().on_train_start()
        data, classes = self.datamodule.data, self.model.metadata.classes
        if self.init_args.class_weights and self.task is CLASSIFICATION:
            counts = self.task.encode_targets(data.get_samples("train"), classes).sum(axis=0)
            self.alpha = compute_class_weights(torch.tensor(counts, device=self.device))
        if self.distil:
            means = self._stored_means
            means = torch.zeros(len(data.splits), len(classes)) if means is None else means
            self.temporal_ensemble = TemporalEnsemble(means.to(self.device))

    def compute_loss(self, logits: Tensor, batch: Any) -> Tensor:
        if not self.network.output_head.is_softmax:
            return super().compute_loss(logits, batch)
        if self.loss is not None:
            try:
                return self.loss(logits, batch.targets.argmax(dim=1))
            except ValueError as error:
                reason = f"must accept logits and class indices ({describe_cause(error)})"
                raise MienError(f"model.loss: {type(self.loss).__name__} {reason}") from error
        targets = batch.targets * (1 - self.smoothing) + self.smoothing / logits.shape[1]
        if self.distil:
            progress = self.compute_progress(self.current_epoch, self.batch_idx)
            weight, is_real = self.distil * min(1, 2 * progress), batch.weights > 0
            targets = self.temporal_ensemble.blend_targets(batch.indices, targets, weight)
            self.temporal_ensemble.update_predictions(batch.indices[is_real], logits[is_real])
        return compute_focal_loss(logits, targets, self.current_gamma, self.alpha)

    def log_epoch_metrics(self) -> None:
        super().log_epoch_metrics()
        if self.distil and not self.trainer.sanity_checking:
            strategy = self.trainer.strategy
            self.temporal_ensemble.finish_epoch(lambda sums: strategy.reduce(sums, reduce_op="sum"))
        if self.gamma and self.network.output_head.is_softmax:
            self.log_epoch_values({"gamma": self.current_gamma})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._stored_means = checkpoint.get("memory")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if hasattr(self, "temporal_ensemble"):
            checkpoint["memory"] = self.temporal_ensemble.means.cpu()


class Classifier(ConfigurableLossModule):
    """Trains any registered network, on images or clips, by AdamW."""

    modality = None

    def __init__(self, network: str | dict[str, Any] | None = None, **kwargs: Any) -> None:
        """`kwargs` are those of `ConfigurableLossModule`.

        Args:
            network: Your `nn.Module` by class_path and init_args, or a registered name. In
                Python, its class too.
        """
        super().__init__(**kwargs)
        if inspect.isclass(network) or inspect.isfunction(network):
            network = register_network(network).__name__
        self._network_spec = parse_network_option(network) if network else None

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> nn.Module:
        if self._network_spec:
            path, arguments = self._network_spec
            spec = {"model": path.rpartition(".")[2], "arguments": arguments}
        elif hasattr(self, "model"):  # loaded from a checkpoint, which stores no import path
            spec = self.network.spec
        else:
            raise MienError("model.network is not set; name your nn.Module by its class_path")
        return create_network(spec, class_count, preprocessing)


def parse_network_option(value: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Parse `model.network`.

    Args:
        value: A name, or a mapping with `class_path` and `init_args`.

    Returns:
        The class path or registry name, and the constructor arguments.

    Raises:
        MienError: If `value` is a mapping without a `class_path`.
    """
    options: Any = dict(value) if isinstance(value, dict) else {"class_path": value}
    path, arguments = options.pop("class_path", None), options.pop("init_args", None) or {}
    is_valid = isinstance(path, str) and isinstance(arguments, dict)
    actual = f"an instance of {type(value).__name__}" if isinstance(value, nn.Module) else value
    check_option(is_valid, "model.network", "a name, or class_path with init_args", actual)
    return path, arguments | options
