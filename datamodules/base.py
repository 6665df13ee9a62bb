"""The base class of every DataModule: its options, and its loaders."""

import copy
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from mien.data.augmentation import Transforms, Warp
from mien.data.grouping import DuplicateLevel
from mien.data.leakage import TrainingRecord
from mien.data.prepared import PreparedDataset
from mien.data.readers.layout import Layout
from mien.data.readers.registry import check_user_table, read_table
from mien.data.sampling import BatchDataset, MappedArray, ShardSampler
from mien.data.source import DataSource, prepare_dataset
from mien.data.splits import Folds, SplitProtocol, SplitRule
from mien.data.table import SampleTable
from mien.data.targets import apply_task, check_labels_categorical
from mien.datamodules.evaluation import adapt_to_model
from mien.detection.cropping import FaceCropper, check_margin
from mien.detection.framing import DEFAULT_MARGIN
from mien.errors import MienError, check_option
from mien.io.cache import get_array_path
from mien.io.images import Preprocessing
from mien.models.network import Network
from mien.runtime.processes import exit_with_parent
from mien.serialization.model import Model, load_detector
from mien.serialization.paths import resolve_checkpoint
from mien.tasks import CLASSIFICATION, TARGET_TASKS, TASKS, Task, TaskName

Modality = Literal["images", "clips", "boxes"]

_MAX_DEVICE_BYTES = 512 * 2**20  # FER2013's pixels take 83 MB
_IDENTITY_WARP = Warp()
_OPTIONS_AFTER_READING = ("fold", "folds", "train_size", "batch_size", "warp", "transforms")


def get_run_seed() -> int:
    """Read the seed that was last passed to Lightning's `seed_everything`.

    Returns:
        The seed, or 0 if there is none.
    """
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


class SplitLoader(DataLoader[Any]):
    """A loader that also tells a module which samples it yields.

    Attributes:
        checked_record: The training record that `split` was checked against for leakage, if any.
    """

    source: DataSource
    data: PreparedDataset
    split: str
    checked_record: TrainingRecord | None = None


class ImageDataModule(LightningDataModule):
    """Reads, decodes, splits and batches labelled images.

    Attributes:
        modality: What a sample is. A module must declare the same.
        task: The kind of target.
        has_scenes: Whether entire images are labelled, instead of faces.
    """

    modality: ClassVar[Modality] = "images"
    task: Task[Any] = CLASSIFICATION
    has_scenes: ClassVar[bool] = False

    def __init__(
        self,
        preprocessing: Preprocessing,
        root: str | None = None,
        dataset: str = "folder",
        exclude: list[str | int] | str | None = None,
        group_pattern: str | None = None,
        detector: str = "auto",
        margin: float = DEFAULT_MARGIN,
        unreadable: Literal["refuse", "skip"] = "refuse",
        protocol: SplitProtocol = "default",
        copies: DuplicateLevel = "related",
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        split_seed: int = 0,
        folds: Folds = None,
        repeats: int = 1,
        fold: int | None = None,
        train_size: int | None = None,
        val_size: int | None = None,
        batch_size: int = 128,
        warp: Warp = _IDENTITY_WARP,
        transforms: list[Any] | None = None,
        num_workers: int = 0,
        levels: list[str] | None = None,
        columns: dict[str, str | None] | None = None,
        detect_layout: bool = True,
        ungrouped: bool = False,
        task: TaskName | None = None,
        targets: list[str] | str | None = None,
    ) -> None:
        """No file is read until it is needed.

        Args:
            preprocessing: How an image becomes a network's input.
            root: The dataset's file, its directory, or a directory above it.
            dataset: The reader: folder (class directories), manifest, fer2013, ferplus, ckplus,
                jaffe, multipie, rafdb, affectnet, fi, artphoto, iaps, or a registered name.
            exclude: Classes to leave out.
            group_pattern: A regular expression that captures the subject in a sample's id.
            detector: The face detector to crop by: a run, `faces` or `none`. `auto` is `faces` for
                CK+, JAFFE and Multi-PIE.
            margin: The crop margin around the detector's box, as a fraction of its size.
            unreadable: Whether a file that fails to decode stops the command, or is left out.
            protocol: `default` keeps subjects and duplicates in one split; `paper` does not.
            copies: The deduplication level where no subject is named: `identical` images, `near`
                duplicates too, or all that are `related`.
            val_fraction: The fraction of the training data that validates, if none is given.
            test_fraction: The fraction of the data that tests, if none is given.
            split_seed: The seed of the split, which is independent of the run's seed.
            folds: The number of cross-validation folds, or `groups` for leave-one-subject-out.
            repeats: The number of times that the folds are drawn.
            fold: The index of the test fold, over all repeats; `crossval` sets it.
            train_size: The maximum number of training samples, drawn stratified by class.
            val_size: The maximum number of validation samples.
            batch_size: The global batch size, over all devices.
            warp: Affine augmentation of each training batch, on its device.
            transforms: An albumentations pipeline for training images, applied before the warp.
            num_workers: The number of DataLoader workers that run `transforms`.
            levels: The role of each directory level: label, group, split or ignore.
            columns: The manifest's header for path, label, group, split and rater; null for none.
            detect_layout: Whether to look for subjects and splits that the data states elsewhere.
            ungrouped: Declares that no two samples show the same subject or recording.
            task: The kind of target. By default classification, unless labels look continuous.
            targets: The manifest's columns for any other task; by default its label.

        Raises:
            MienError: If an option is out of range.
        """
        super().__init__()
        self.save_hyperparameters(ignore="preprocessing", logger=False)
        check_option(batch_size > 0, "data.batch_size", "at least 1", batch_size)
        check_option(num_workers >= 0, "data.num_workers", "at least 0", num_workers)
        check_margin(margin, "data.margin")
        self.dataset, self.group_pattern = dataset, group_pattern
        self.detector, self.margin = detector, margin
        self.exclude = [exclude] if isinstance(exclude, str) else list(map(str, exclude or []))
        needs_groups = not (group_pattern or ungrouped)
        self._is_task_stated, target_task = task is not None, TARGET_TASKS.get(task or "")
        self.targets = [targets] if isinstance(targets, str) else list(targets or ())
        expected = f"one of {', '.join(TARGET_TASKS)} with data.targets"
        check_option(bool(target_task or not targets), "data.task", expected, task or "unset")
        if task:
            is_valid = self.task is CLASSIFICATION and task in TASKS
            check_option(is_valid, "data.task", "a task of images or clips, or unset", task)
            self.task = TASKS[task]
        if excluded := set(self.exclude) & set(self.targets):
            raise MienError(f"data.exclude: '{min(excluded)}' is also in data.targets")
        headers = self.targets if dataset == "manifest" else ()
        self.exclude = [] if headers else self.exclude  # such a manifest has no classes
        roles = levels or (), columns or {}
        self.layout = Layout(*roles, detect_layout, needs_groups, target_task, headers)
        self.batch_size, self.num_workers, self.warp = batch_size, num_workers, warp
        frame_shape = (preprocessing.size, *preprocessing.shape[1:])
        self.transforms = Transforms(transforms, frame_shape) if transforms else None
        self._features: dict[Network, np.ndarray] = {}
        fold_options = folds, repeats, fold, train_size, val_size
        options = {**self.hparams, **dict.fromkeys(_OPTIONS_AFTER_READING)}
        self.uncropped_source = self.create_source(
            root=root,
            reader=self._read_table,
            reader_key=repr((type(self), options)),
            preprocessing=preprocessing,
            rule=SplitRule(protocol, val_fraction, test_fraction, split_seed, *fold_options),
            duplicate_level=copies,
            is_ungrouped=ungrouped,
            skip_unreadable=unreadable == "skip",
        )

    def read_samples(self, root: Path) -> SampleTable:
        """List the samples at `root`. Override this to read a layout of your own.

        Args:
            root: The existing path that `data.root` names.

        Returns:
            The samples, in a deterministic order.
        """
        return read_table(self.dataset, root, self.layout)

    def create_source(self, **fields: Any) -> DataSource:
        """Create the pipeline that prepares this kind of data.

        Args:
            fields: The fields of `DataSource`.

        Returns:
            The source, without a cropper.
        """
        return DataSource(**fields)

    def _read_table(self, root: Path) -> SampleTable:
        table = self.read_samples(root)
        if not type(self).read_samples.__module__.startswith("mien."):
            table = check_user_table(table, f"{type(self).__name__}.read_samples")
        table = table.exclude_classes(self.exclude)
        if self.layout.task:
            table = apply_task(table, self.layout.task, self.targets)
        elif table.has_user_classes and not self._is_task_stated:
            check_labels_categorical(table)
        return table.assign_groups(self.group_pattern) if self.group_pattern else table

    def select_detector(self, source: DataSource) -> str:
        """Resolve `data.detector: auto`.

        Args:
            source: The uncropped data.

        Returns:
            `faces` or `none`.
        """
        return "faces" if source.raw_table.framing == "loose" else "none"

    def add_cropper(self, source: DataSource) -> DataSource:
        """Apply `data.detector` and `data.margin`.

        Args:
            source: The uncropped data.

        Returns:
            `source` with its cropper, if the options name a detector.

        Raises:
            MienError: If the detector cannot be loaded.
        """
        name = self.select_detector(source) if self.detector == "auto" else self.detector
        if name == "none":
            return source
        key = path, margin = resolve_checkpoint(Path(name)), self.margin
        cropper = source.memoize(key, lambda: FaceCropper(load_detector(path), margin))
        return replace(source, cropper=cropper)

    @cached_property
    def source(self) -> DataSource:
        """The pipeline that produces `data`."""
        return self.add_cropper(self.uncropped_source)

    @cached_property
    def data(self) -> PreparedDataset:
        """The decoded and split dataset."""
        return prepare_dataset(self.source)

    @property
    def running_trainer(self) -> Trainer | None:
        """The attached Trainer, unless its call has ended and its model may be out of date."""
        return self.trainer if self.trainer and not self.trainer.state.status.stopped else None

    def replace_data(self, source: DataSource, data: PreparedDataset | None = None) -> Self:
        """Copy this DataModule for other data.

        Args:
            source: The data to load.
            data: Its split; by default the one that `source.rule` assigns.

        Returns:
            The copy.
        """
        clone = copy.copy(self)
        clone.source, clone._features = source, {}
        clone.data = data or prepare_dataset(source)
        return clone

    def get_features(self, network: Network) -> np.ndarray:
        """Precompute features, once per network.

        Args:
            network: The network that defines the features.

        Returns:
            One row for every unaugmented sample.
        """
        if network not in self._features:
            self._features = {network: network.compute_features(self.data.decoded.pixels)}
        return self._features[network]

    def create_loader(self, split: str, *, is_fitting: bool) -> SplitLoader:
        """Create a loader, with the features that the Trainer's network needs.

        Args:
            split: "train", "val" or "test".
            is_fitting: Whether `Trainer.fit` consumes it.

        Returns:
            The loader.
        """
        data, is_training = self.data, split == "train"
        transforms = self.transforms if is_training else None
        pixels, features = data.decoded.pixels, np.empty((len(data.splits), 0), np.int16)
        trainer = self.running_trainer
        if network := getattr(trainer and trainer.lightning_module, "network", None):
            features = self.get_features(network)
            # An augmented image's features are computed anew by a network that uses nothing else.
            if not network.needs_images and is_training and (transforms or self.warp != Warp()):
                features = features[:, :0]
            elif not network.needs_images:
                pixels = pixels[:, :0]
        targets = self.task.encode_targets(data.table.samples, data.table.classes)
        arrays = pixels, features, targets
        is_small = sum(array.nbytes for array in arrays) <= _MAX_DEVICE_BYTES
        is_resident = is_small and transforms is None and self.modality == "images"
        device = trainer.strategy.root_device if trainer and is_resident else "cpu"
        images, feature_rows, target_rows = (torch.from_numpy(array).to(device) for array in arrays)
        stored = MappedArray(get_array_path(pixels)) if pixels.size and not is_resident else images
        batches = BatchDataset(stored, feature_rows, target_rows, transforms)
        worker_count = self.num_workers if transforms else 0
        return self._wrap_batches(batches, split, data.get_indices(split), worker_count)

    def _wrap_batches(
        self, batches: Dataset[Any], split: str, indices: np.ndarray, worker_count: int
    ) -> SplitLoader:
        """Return a loader of `indices` whose batches are the same on any number of devices."""
        trainer, seed = self.running_trainer, get_run_seed()
        state = (trainer.global_rank, trainer.world_size, trainer.current_epoch) if trainer else ()
        loader = SplitLoader(
            batches,
            batch_size=None,
            sampler=ShardSampler(indices, self.batch_size, split == "train", seed, *state),
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            worker_init_fn=exit_with_parent,
            generator=torch.Generator(),  # or starting an epoch would advance dropout's generator
        )
        loader.source, loader.data, loader.split = self.source, self.data, split
        return loader

    def _create_split_loader(self, split: str) -> SplitLoader:
        """Outside `fit`, the data follows the model's preprocessing and is checked for leaks."""
        datamodule, trainer = self, self.running_trainer
        is_fitting = bool(trainer and trainer.state.fn == "fit")
        model = getattr(trainer and trainer.lightning_module, "model", None)
        if model and not is_fitting:
            is_loaded = "data" in vars(self)
            if not (is_loaded and (self.source.is_evaluation_only or self.is_prepared_for(model))):
                datamodule = adapt_to_model(self, model, split)
        if split not in datamodule.data.splits:
            raise MienError(f"{datamodule.data.table.source}: this run set no {split} data aside")
        loader = datamodule.create_loader(split, is_fitting=is_fitting)
        loader.checked_record = model.training_record if model else None
        return loader

    def is_prepared_for(self, model: Model) -> bool:
        """Compare this data with a model's training data.

        Args:
            model: The model.

        Returns:
            Whether the data, split, cropping and preprocessing are all the same.
        """
        digests = {cropper and cropper.digest for cropper in (self.source.cropper, model.cropper)}
        expected = model.metadata.preprocessing, model.training_record.fingerprint
        return len(digests) == 1 and (self.source.preprocessing, self.data.fingerprint) == expected

    def train_dataloader(self) -> SplitLoader:
        return self._create_split_loader("train")

    def val_dataloader(self) -> SplitLoader:
        return self._create_split_loader("val")

    def test_dataloader(self) -> SplitLoader:
        return self._create_split_loader("test")

    def predict_dataloader(self) -> SplitLoader:
        return self._create_split_loader("test")

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        images = batch.images.float()
        if self.trainer and self.trainer.training:
            images = self.warp(images, batch.random_values)
        return batch._replace(images=images, features=batch.features.float())
