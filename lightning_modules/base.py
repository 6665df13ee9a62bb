"""The LightningModule that every paper subclasses."""

import inspect
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pytorch_lightning.utilities.parsing import AttributeDict, collect_init_args
from torch import Tensor, nn

from mien.data.prepared import PreparedDataset
from mien.data.vocabulary import match_class
from mien.datamodules.base import ImageDataModule, Modality, get_run_seed
from mien.errors import MienError, check_option
from mien.io.images import Preprocessing
from mien.lightning_modules.evaluator import Evaluator
from mien.lightning_modules.metrics import MaskedMeans
from mien.lightning_modules.model_factory import create_model
from mien.lightning_modules.schedule import ScheduleMixin
from mien.models.network import Network
from mien.models.optimizers import Muon
from mien.models.registry import USER_NETWORKS
from mien.serialization.checkpoint_file import read_checkpoint
from mien.serialization.model import Model
from mien.serialization.paths import resolve_checkpoint
from mien.tasks import DETECTION


def _is_builtin(definition: Any) -> bool:
    return definition.__module__.startswith("mien.")


class BaseModule(ScheduleMixin, Evaluator):
    """A trainable model. A subclass defines `create_network`, and perhaps `compute_loss`.

    Attributes:
        modality: The kind of sample that it trains on; None for both images and clips.
        epoch_metric_names: What it logs for each epoch, after `train_` and `val_`.
        init_args: The arguments of all constructors. Unlike `hparams`, it has the value that a
            base class received where a subclass changes an argument before passing it on.
    """

    modality: ClassVar[Modality | None] = "images"
    epoch_metric_names: ClassVar[tuple[str, ...]] = ("loss", "accuracy")

    def __init_subclass__(cls) -> None:
        """Let a user's checkpoints create their network again, once this class is imported."""
        super().__init_subclass__()

        def create_network(class_count: int, preprocessing: Preprocessing, **hparams: Any) -> Any:
            return cls(**hparams).create_network(class_count, preprocessing)

        if not _is_builtin(cls):
            create_network.__module__ = cls.__module__
            USER_NETWORKS[cls.__name__] = create_network

    def __init__(
        self,
        lr: float = 5e-4,
        cooldown: float = 0.0,
        cooldown_to: float = 0.0,
        keep: Literal["val_loss", "val_accuracy", "last"] = "val_loss",
        warmup: int = 0,
    ) -> None:
        """The network is created later, by `build`, since the data determines its classes.

        Args:
            lr: The learning rate.
            cooldown: The final fraction of the steps, over which the learning rate decays linearly.
            cooldown_to: The final learning rate, as a fraction of `lr`.
            keep: The monitored value that selects the epoch for best.ckpt.
            warmup: The number of steps of linear learning-rate warm-up.

        Raises:
            MienError: If an option is out of range.
        """
        super().__init__()
        self.save_hyperparameters(ignore=("network", "loss"), logger=False)
        frame: Any = inspect.currentframe()
        calls = collect_init_args(frame, [], classes=(BaseModule,))  # from base class to subclass
        self.init_args: Any = AttributeDict(ChainMap(*calls))
        # A user's constructor need not accept the arguments of its base classes.
        self.stored_argument_names = set(self.hparams if _is_builtin(type(self)) else calls[-1])
        check_option(0 < lr < float("inf"), "model.lr", "above 0", lr)
        check_option(0 <= cooldown <= 1, "model.cooldown", "from 0 to 1", cooldown)
        check_option(0 <= cooldown_to <= 1, "model.cooldown_to", "from 0 to 1", cooldown_to)
        check_option(warmup >= 0, "model.warmup", "at least 0", warmup)
        choices = [*(f"val_{name}" for name in self.epoch_metric_names), "last"]
        check_option(keep in choices, "model.keep", " or ".join(choices), keep)
        self.lr, self.keep = lr, keep
        self.warmup, self.cooldown, self.cooldown_to = warmup, cooldown, cooldown_to
        self.train_metrics = MaskedMeans(self.epoch_metric_names)
        self.val_metrics = MaskedMeans(self.epoch_metric_names)
        self.transferred_classes: list[str] = []
        self.restored_path: Path | None = None
        self.is_recorded = False
        self.batch_idx = 0
        self.postprocessor_options: dict[str, Any] = {}

    def create_network(self, class_count: int, preprocessing: Preprocessing) -> nn.Module:
        """Create the network from this module's constructor arguments alone.

        Args:
            class_count: The number of logits to return.
            preprocessing: The input's `size`, and its `shape` as (height, width, channels).

        Returns:
            A `Network`, or any module that maps images from 0 to 1 to logits.
        """
        raise MienError(f"{type(self).__name__} must define create_network")

    def compute_loss(self, logits: Tensor, batch: Any) -> Tensor:
        """Compute the training loss; by default the task's, such as cross-entropy.

        Args:
            logits: The network's output, shaped (batch, classes).
            batch: Its `targets` have the same shape: distributions over the classes, or the
                task's values with NaN where one is missing.

        Returns:
            One loss per sample, or their mean.
        """
        return self.network.output_head.compute_loss(logits, batch.targets)

    def compute_outputs(self, batch: Any) -> tuple[Tensor, Tensor | float]:
        """Run the network.

        Args:
            batch: A training or validation batch.

        Returns:
            The logits, and any auxiliary loss to add for each sample.
        """
        return self.network(batch.images, batch.features), 0.0

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), self.lr, fused=self.can_fuse_optimizer)

    def configure_from_source(self, source: Model, source_name: object) -> None:
        """Optional hook, before `create_network`, for weight transfer.

        Args:
            source: The model whose weights the network will receive.
            source_name: Its name in error messages.
        """

    def configure_from_datamodule(self, datamodule: ImageDataModule) -> None:
        """Optional hook, before `create_network`, for reading the DataModule's options.

        Args:
            datamodule: The training data.
        """

    def initialize_network(self, network: Network, data: PreparedDataset) -> None:
        """Optional hook for fitting a new network before the first epoch.

        Args:
            network: The network, which has received no transferred weights.
            data: The dataset. Fit on its training split only.
        """
        network.fit_features(data.decoded.pixels, data.get_indices("train"))

    def check_datamodule(self, datamodule: ImageDataModule) -> None:
        """Check the modality of a DataModule.

        Args:
            datamodule: The training data.

        Raises:
            MienError: If it holds a kind of sample that this module cannot use.
        """
        name, expected = type(self).__name__, self.modality or "images or clips"
        actual = getattr(datamodule, "modality", type(datamodule).__name__)
        if actual not in expected.split(" or "):
            raise MienError(f"{name} trains on {expected}, but its datamodule holds {actual}")

    def build(
        self,
        datamodule: ImageDataModule,
        source: Model | None = None,
        source_name: object = "the model",
    ) -> None:
        """Create the model for a dataset. `Trainer.fit` calls this if need be.

        Args:
            datamodule: The training data.
            source: A trained model to take the weights from.
            source_name: Its name in error messages.

        Raises:
            MienError: If the data or `source` does not suit this module, or would leak.
        """
        self.check_datamodule(datamodule)
        name = type(self).__name__
        if not _is_builtin(type(self).forward):
            advice = "which evaluation and export would omit; move that code into its network"
            raise MienError(f"{name} overrides forward, {advice}")
        if isinstance(getattr(self, "model", None), nn.Module):
            raise MienError(f"{name} assigns self.model; return that network from create_network")
        self.set_model(create_model(self, datamodule, source, source_name))
        known, classes = source.metadata.classes if source else [], self.model.metadata.classes
        self.transferred_classes = [label for label in classes if match_class(label, known)]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **kwargs: Any
    ) -> Self:
        """Load a module, in evaluation mode. No code from the file is imported or run.

        Args:
            checkpoint_path: A checkpoint of any format, a run directory, `ferplus` or `faces`.
            map_location: The device to move the module to.
            kwargs: Constructor arguments that replace the stored ones, and suit the weights.

        Returns:
            The module.

        Raises:
            MienError: If the file is invalid, or another kind of module wrote it.
        """
        path = resolve_checkpoint(Path(checkpoint_path).expanduser())
        overrides = {key: kwargs[key] for key in kwargs.keys() - {"strict", "weights_only"}}
        checkpoint = read_checkpoint(path)
        for key in ("arguments", "hyper_parameters"):
            if isinstance(stored := checkpoint.get(key), dict):
                stored.update({name: overrides[name] for name in overrides.keys() & stored.keys()})
        model = Model.from_checkpoint(checkpoint, path)
        task = model.metadata.task
        is_valid = (task == DETECTION.name) == (cls.task is DETECTION)
        check_option(is_valid, f"{path}: task", cls.task.name, task)
        try:
            module = cls(**({} if cls is BaseModule else model.hyperparameters) | overrides)
        except TypeError as error:
            raise MienError(f"{path}: not a checkpoint of {cls.__name__} ({error})") from error
        model.network.test_view = kwargs.get("test_view", model.network.test_view)
        module.set_model(model)
        return module.eval().to(map_location or "cpu")

    @property
    def datamodule(self) -> ImageDataModule:
        """The Trainer's DataModule."""
        if (datamodule := getattr(self.trainer, "datamodule", None)) is None:
            raise MienError(f"{type(self).__name__} needs Trainer's datamodule=, not plain loaders")
        return datamodule

    @property
    def can_fuse_optimizer(self) -> bool:
        """False with gradient clipping, which Lightning refuses for a fused optimizer under AMP."""
        return not self.trainer.gradient_clip_val

    def check_minimum(self, minimum: float, *names: str) -> None:
        """Check the lower bound of options.

        Args:
            minimum: The smallest valid value.
            names: Constructor arguments, each a number or a sequence of numbers.

        Raises:
            MienError: If a value is below `minimum`, or a sequence is empty.
        """
        for name in names:
            values = np.ravel(value := self.init_args[name])
            is_valid = bool(len(values) and (values >= minimum).all())
            check_option(is_valid, f"model.{name}", f"at least {minimum}", value)

    def select_init_args(self, *names: str) -> dict[str, Any]:
        """Select constructor arguments.

        Args:
            names: Keys of `init_args`.

        Returns:
            Their values by name.
        """
        return {name: self.init_args[name] for name in names}

    def create_muon(self, filters: list[Any], momentum: float, weight_decay: float) -> Muon:
        """Create Muon at `lr`, with Adam at the subclass's `adam_lr` for other parameters.

        Args:
            filters: The convolution weights that Muon updates.
            momentum: Muon's momentum.
            weight_decay: Muon's weight decay.

        Returns:
            The optimizer.
        """
        filter_ids = set(map(id, filters))
        trainable = (weight for weight in self.parameters() if weight.requires_grad)
        others = [weight for weight in trainable if id(weight) not in filter_ids]
        return Muon(filters, others, self.lr, self.init_args.adam_lr, momentum, weight_decay)

    def freeze_unused_parameters(self, compute_output: Callable[[], Tensor]) -> None:
        """Freeze the parameters that get no gradient, which DDP would wait for.

        Args:
            compute_output: Runs one forward pass.
        """
        parameters = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.network.eval()
        gradients = torch.autograd.grad(compute_output().sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            model = getattr(self, "model", None)
            if not isinstance(model, Model) or not self.datamodule.is_prepared_for(model):
                self.build(self.datamodule, model)  # fine-tunes a trained model on other data
            self._prepare_training()

    def _prepare_training(self) -> None:
        metadata = replace(self.model.metadata, temperature=1.0, target_parameters=None)
        self.model = replace(self.model, metadata=metadata)
        if self.keep == "val_accuracy" and not self.network.output_head.is_softmax:
            self.keep = "val_loss"
        self.train()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (path := Path(self.trainer.ckpt_path or "")) == self.restored_path:
            return
        self.set_model(Model.from_checkpoint(checkpoint, path))
        if self.trainer.state.fn == "fit":
            if not self.datamodule.is_prepared_for(self.model):
                raise MienError(f"{path}: was trained on other data, so it cannot be resumed")
            self._prepare_training()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.pop("datamodule_hyper_parameters", None)  # paths, and objects that need pickle
        checkpoint.update(self.model.to_dict(), frozen=self.model.get_frozen_weights())

    def on_train_epoch_start(self) -> None:
        # Checkpoints hold no generator state, and ranks must not share dropout masks.
        seeds = np.random.SeedSequence([get_run_seed(), self.current_epoch, self.global_rank, 1])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        logits, auxiliary_loss = self.compute_outputs(batch)
        self.batch_idx = batch_idx
        self.update_metrics(self.train_metrics, logits.float(), batch)
        return ((self.compute_loss(logits.float(), batch) + auxiliary_loss) * batch.weights).sum()

    def validation_step(self, batch: Any, batch_idx: int = 0) -> Any:
        if self.trainer.state.fn != "fit":
            return super().validation_step(batch)
        self.update_metrics(self.val_metrics, self.compute_outputs(batch)[0].float(), batch)

    def update_metrics(self, metrics: MaskedMeans, logits: Tensor, batch: Any) -> None:
        """Accumulate accuracy, and the task's default loss, so that runs are comparable.

        Args:
            metrics: The accumulator.
            logits: The network's output for `batch`.
            batch: The batch, whose padding is ignored.
        """
        losses = self.network.output_head.compute_loss(logits.detach(), batch.targets)
        is_correct = logits.argmax(dim=1) == batch.targets.argmax(dim=1)
        metrics.update(batch.weights > 0, losses, is_correct)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn == "fit":
            self.log_epoch_metrics()
        else:
            super().on_validation_epoch_end()

    def log_epoch_metrics(self) -> None:
        """Log the means of the epoch that has just been validated."""
        for split, metrics in (("train", self.train_metrics), ("val", self.val_metrics)):
            if metrics.update_called:
                means = {f"{split}_{name}": value for name, value in metrics.compute().items()}
                if not self.network.output_head.is_softmax:
                    means.pop(f"{split}_accuracy", None)
                self.log_epoch_values(means, prog_bar=split == "val")
                metrics.reset()
        if self.last_lr is not None:
            self.log_epoch_values({"lr": self.last_lr})

    def log_epoch_values(self, values: dict[str, Any], prog_bar: bool = False) -> None:
        """Log `values` for callbacks, metrics.csv and the Trainer's loggers.

        Args:
            values: The scalars by name.
            prog_bar: Whether the progress bar shows them.
        """
        # In a mien run, a callback sends each epoch's values to the loggers in one call.
        use_logger = bool(self.trainer.loggers) and not self.is_recorded
        self.log_dict(values, prog_bar=prog_bar, logger=use_logger, sync_dist=True)
