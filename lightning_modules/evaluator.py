"""The inference half of Lightning's contract: `forward`, `predict_step` and `test_step`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from mien.data.leakage import check_data_leakage
from mien.data.prepared import PreparedDataset
from mien.data.vocabulary import match_class
from mien.datamodules.base import SplitLoader
from mien.errors import MienError, check_option
from mien.features.specs import extract_handcrafted_features
from mien.io.images import get_middle_frame
from mien.metrics.predictions import ScoredSample
from mien.models.output_heads import RegressionHead
from mien.runtime.hardware import disable_tf32
from mien.serialization.gallery import THUMBNAIL_SIZE, Gallery, encode_jpeg
from mien.serialization.model import Model
from mien.tasks import CLASSIFICATION, TARGET_TASKS, TASKS, Task

_FIGURE_SAMPLE_COUNT = 8
_THUMBNAIL_COUNT = 60  # more than a report shows, since an ensemble uses its members' thumbnails


class Evaluator(LightningModule):
    """Runs a classifier on any number of devices.

    Attributes:
        model: The network with its metadata.
        network: The same network, as a submodule.
        predictions: After `Trainer.validate` or `Trainer.test`, the output for every sample.
    """

    task: Task[Any] = CLASSIFICATION
    model: Model
    predictions: Any

    def set_model(self, model: Model) -> None:
        """Replace the model that this module runs.

        Args:
            model: The model, whose network becomes a submodule.
        """
        self.model, self.network = model, model.network.to_channels_last()
        self.task = TASKS[model.metadata.task]

    @property
    def postprocessor(self) -> Any:
        """The task's postprocessor in effect."""
        return self.model.metadata.postprocessor

    def set_postprocessor(self, value: Any) -> None:
        """Store a postprocessor that the task has fitted in the model.

        Args:
            value: A temperature, thresholds or interval half-widths.
        """
        self.model = replace(self.model, metadata=self.model.metadata.replace_postprocessor(value))

    def calibrate(self, data: PreparedDataset, predict: Callable[[], Any]) -> Any:
        """Fit what the network derives from validation data.

        Args:
            data: The dataset.
            predict: Returns the current predictions for its validation split.

        Returns:
            The validation predictions, before any postprocessor.
        """
        self.set_postprocessor(self.task.default_postprocessor)
        self.network.fit_anomaly_range(data.decoded.pixels, data.get_indices("val"))
        if isinstance(head := self.network.output_head, RegressionHead):
            head.arguments.pop("gain", None)
            validation = predict()
            head.match_variance(validation.y_true, validation.y_pred)
        return predict()

    def forward(self, images: Tensor, features: Tensor | None = None) -> Any:
        """Compute logits.

        Args:
            images: Values from 0 to 255, shaped (batch, channels, height, width).
            features: Their precomputed features; by default these are computed here.

        Returns:
            Uncalibrated logits, shaped (batch, classes).
        """
        self._check_has_model()
        return self.network(images.float(), self._complete_features(images, features))

    def _check_has_model(self) -> None:
        if not hasattr(self, "model"):
            raise MienError(
                f"{type(self).__name__} has no network yet, since the data determines its classes; "
                "call Trainer.fit, build(datamodule) or load_from_checkpoint first"
            )

    def _complete_features(self, images: Tensor, features: Tensor | None) -> Tensor:
        if features is not None and features.shape[1]:
            return features.float()
        if not (specs := self.network.get_feature_specs()):
            return torch.zeros(len(images), 0, device=images.device)
        pixels = images.permute(0, 2, 3, 1).byte().cpu().numpy()
        rows = [extract_handcrafted_features(specs, image) for image in pixels]
        return torch.tensor(np.stack(rows), device=images.device)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Any:
        """Return the calibrated probabilities of the batch's samples, without any padding."""
        self._check_has_model()
        features = self._complete_features(batch.images, batch.features)
        with disable_tf32():
            probabilities = self.model.predict_probabilities(batch.images.float(), features)
        return probabilities[batch.weights > 0]

    def _compute_sample_outputs(self, batch: Any) -> list[tuple[Any, float | None]]:
        probabilities = self.predict_step(batch).float().cpu().numpy()
        with disable_tf32():
            scores = self.network.score_anomalies(batch.images.float())
        anomalies = [None] * len(batch.weights) if scores is None else scores.tolist()
        return list(zip(probabilities, anomalies, strict=False))  # padding has no probabilities

    def on_test_epoch_start(self) -> None:
        self._outputs: dict[int, tuple[Any, float | None]] = {}

    def test_step(self, batch: Any, batch_idx: int = 0) -> Any:
        outputs = self._compute_sample_outputs(batch)
        self._outputs.update(zip(batch.indices.tolist(), outputs, strict=False))

    def on_test_epoch_end(self) -> None:
        shards = [self._outputs] * self.trainer.world_size
        if len(shards) > 1:
            torch.distributed.all_gather_object(shards, self._outputs)
        is_testing = self.trainer.testing
        loader: Any = self.trainer.test_dataloaders if is_testing else self.trainer.val_dataloaders
        outputs = {index: output for shard in shards for index, output in shard.items()}
        self.predictions = self._create_predictions(loader, outputs)
        for name, value in self.task.compute_scores(self.predictions).items():
            self.log(f"{'test' if is_testing else 'val'}_{name}", value, sync_dist=True)

    def on_validation_epoch_start(self) -> None:
        self.on_test_epoch_start()

    def validation_step(self, batch: Any, batch_idx: int = 0) -> Any:
        self.test_step(batch)

    def on_validation_epoch_end(self) -> None:
        self.on_test_epoch_end()

    def _create_predictions(self, loader: SplitLoader, by_index: dict[int, Any]) -> Any:
        data, split, metadata = loader.data, loader.split, self.model.metadata
        if (task := data.table.task) or metadata.task in TARGET_TASKS:
            check_option(task == metadata.task, "data.task", metadata.task, task or "unset")
        if loader.checked_record is not (record := self.model.training_record):
            actual, expected = loader.source.preprocessing, metadata.preprocessing
            check_option(actual == expected, "the loader's preprocessing", str(expected), actual)
            check_data_leakage(data, split, record, "the model")
        indices = data.get_indices(split).tolist()
        groups = dict(zip(indices, data.get_group_names(split), strict=True))
        labels = {name: match_class(name, metadata.classes) or name for name in data.table.labels}
        samples = {index: data.table.samples[index] for index in sorted(by_index)}
        outputs = [by_index[index][0] for index in samples]
        if not all(np.isfinite(output).all() for output in outputs):
            raise MienError(f"{data.table.source}: the model gives NaN for some {split} images")
        rows = []
        for index, sample in samples.items():
            group, label, anomaly = groups[index], labels[sample.label], by_index[index][1]
            fields = sample.source, anomaly, sample.metadata
            rows.append(ScoredSample(sample.id, group, label, "", *fields))
        targets = self.task.encode_targets(list(samples.values()), metadata.classes)
        predictions = self.task.create_predictions(metadata.classes, rows, outputs, targets)
        return replace(predictions, postprocessors={"": self.postprocessor})

    def create_gallery(self, data: PreparedDataset, split: str, predictions: Any) -> Gallery:
        """Render the report's images.

        Args:
            data: The dataset.
            split: The evaluated split.
            predictions: The predictions for it.

        Returns:
            Thumbnails of the errors, and the network's figures.
        """
        indices, pixels = data.get_indices(split), data.decoded.pixels
        thumbnails = {}
        for row in predictions.rank_errors()[:_THUMBNAIL_COUNT]:
            image = get_middle_frame(pixels[indices[row]])
            thumbnails[predictions.samples[row].id] = encode_jpeg(image, THUMBNAIL_SIZE)
        rows = np.linspace(0, len(indices) - 1, _FIGURE_SAMPLE_COUNT, dtype=int)
        figures = self.network.draw_figures(pixels[np.unique(indices[rows])])
        return Gallery(thumbnails, {title: encode_jpeg(image) for title, image in figures.items()})
