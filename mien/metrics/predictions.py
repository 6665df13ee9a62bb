"""Per-sample predictions, from which every final metric is computed."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

DUPLICATE_GROUP_PREFIX = "copies of "  # stored; starts the group name where no subject is known
RATINGS_COLUMN = "ratings"  # stored; holds a sample's ratings by target and rater, as JSON


class ScoredSample(NamedTuple):
    """The columns that describe a sample in predictions.csv.

    `source` names its source dataset, and `metadata` has its other manifest cells by column.
    """

    id: str
    group: str
    label: str
    fold: str = ""
    source: str = ""
    anomaly: float | None = None
    metadata: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Predictions:
    """A model's outputs on one split.

    Args:
        classes: The model's class names.
        samples: The evaluated samples.
        outputs: One entry per sample, in the form that the task defines.
        postprocessors: By fold, the temperature or threshold in effect. A run without folds has
            the single fold "".
    """

    classes: list[str]
    samples: list[ScoredSample]
    outputs: np.ndarray
    postprocessors: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def pool_folds(cls, folds: Sequence[Self]) -> Self:
        """Concatenate the predictions of `folds`, and label each sample with its fold's index.

        Args:
            folds: The predictions of each fold.

        Returns:
            The pooled predictions, with the postprocessor of each fold.
        """
        parts = {str(index): fold for index, fold in enumerate(folds)}
        samples = [row._replace(fold=name) for name, fold in parts.items() for row in fold.samples]
        outputs = np.concatenate([fold.outputs for fold in folds])
        postprocessors = {name: fold.postprocessors[""] for name, fold in parts.items()}
        return cls(folds[0].classes, samples, outputs, postprocessors)

    @property
    def group_ids(self) -> np.ndarray:
        """An integer per row, shared by the rows of one sample or one group."""
        ids, _, sample_indices, _ = np.unique_all(self.get_column("id"))
        groups = {sample.id: f"group {sample.group}" for sample in self.samples if sample.group}
        keys = [groups.get(sample_id, f"id {sample_id}") for sample_id in ids.tolist()]
        return np.unique(keys, return_inverse=True)[1][sample_indices]

    @property
    def checksum(self) -> str:
        """A hash that changes if predictions.csv is edited or sorted."""
        text = "\n".join(map("\t".join, self._list_checksum_fields()))
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]

    def _list_checksum_fields(self) -> list[Any]:
        return [sample[:4] for sample in self.samples]

    def get_column(self, name: str) -> np.ndarray:
        """Return the field `name` of `ScoredSample` for every sample.

        Args:
            name: A field name, or else a column of `metadata`.

        Returns:
            An array with one value per sample.
        """
        if name not in ScoredSample._fields:
            return np.array([dict(sample.metadata).get(name, "") for sample in self.samples])
        return np.array([getattr(sample, name) for sample in self.samples])

    def get_sample_postprocessors(self, default: float) -> np.ndarray:
        """Return the postprocessor of each sample's fold, or `default` if the fold has none.

        Args:
            default: The value that leaves an output unchanged.

        Returns:
            An array with one value per sample.
        """
        return np.array([self.postprocessors.get(sample.fold, default) for sample in self.samples])

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the rows that `indices`, an integer array or a boolean mask, selects.

        Args:
            indices: A NumPy index into the samples.

        Returns:
            A copy with the selected samples and outputs.
        """
        samples = [self.samples[index] for index in np.arange(len(self.samples))[indices]]
        return replace(self, samples=samples, outputs=self.outputs[indices])

    def sort_by_id(self) -> Self:
        """Return the rows in the order of their sample ids.

        Returns:
            A copy in which rows with the same id keep their order.
        """
        return self.select_rows(self.get_column("id").argsort(kind="stable"))

    def group_by(self, column: str) -> dict[str, Self]:
        """Return the rows for each value of `column`, in the order of first appearance.

        Args:
            column: A field of `ScoredSample`.

        Returns:
            The predictions by value.
        """
        values = self.get_column(column)
        return {name: self.select_rows(values == name) for name in dict.fromkeys(values.tolist())}


class ClassPredictions(Predictions):
    """Predictions whose `outputs` are probabilities, shaped (samples, classes)."""

    @cached_property
    def y_true(self) -> np.ndarray:
        """The index of each sample's label."""
        return np.array([self.classes.index(sample.label) for sample in self.samples])

    @property
    def y_pred(self) -> np.ndarray:
        """The index of each sample's most probable class."""
        return self.outputs.argmax(axis=1)

    def rank_errors(self) -> np.ndarray:
        """Return the indices of the misclassified samples, highest confidence first.

        Returns:
            An integer array.
        """
        indices = np.flatnonzero(self.y_pred != self.y_true)
        return indices[np.argsort(-self.outputs[indices].max(axis=1), kind="stable")]
