"""What the tasks with numeric target columns share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mien.metrics.intervals import convert_to_json
from mien.metrics.predictions import ScoredSample
from mien.metrics.targets import TargetPredictions
from mien.tasks.base import Chart, Line, Row, Task

_MAX_POINT_COUNT = 1000  # in a scatter plot
_MAX_CHART_TARGETS = 12


class TargetTask(Task[TargetPredictions]):
    """Any number of numeric targets per sample. A missing one is NaN.

    Attributes:
        expected_value: What a valid target is, for error messages.
    """

    supports_ensembles, template_name = True, "targets.html"
    default_postprocessor: ClassVar[Any] = None
    expected_value: ClassVar[str] = "a number"

    def is_valid_value(self, value: float) -> bool:
        """Check one finite target.

        Args:
            value: The target.

        Returns:
            Whether it is what `expected_value` describes.
        """
        return True

    def merge_ratings(self, values: Sequence[float]) -> float | None:
        """Combine the ratings of one target of one sample.

        Args:
            values: At least one rating.

        Returns:
            Their consensus, or None if they have none.
        """
        return float(np.mean(values))

    def name_outputs(self, values_by_target: dict[str, list[float]]) -> list[str]:
        """Name a model's outputs.

        Args:
            values_by_target: The values that each target has in the dataset.

        Returns:
            The model's `classes`.

        Raises:
            ValueError: If the task cannot have these targets.
        """
        return list(values_by_target)

    def encode_targets(self, samples: Sequence[Any], classes: list[str]) -> np.ndarray:
        rows = [[(sample.targets or {}).get(name) for name in classes] for sample in samples]
        return np.array(rows, np.float32)

    def create_predictions(
        self, classes: list[str], samples: list[ScoredSample], outputs: Sequence[Any], targets: Any
    ) -> TargetPredictions:
        labels = (" ".join(map(str, row)) for row in np.asarray(targets, np.float32))
        samples = [row._replace(label=label) for row, label in zip(samples, labels, strict=True)]
        return self.predictions_type(classes, samples, np.array(outputs, np.float32))

    def merge_postprocessors(self, values: Sequence[Any]) -> Any:
        if self.postprocessor_name == "temperature":
            return super().merge_postprocessors(values)
        if None in values:
            return None
        return list(map(convert_to_json, np.array(values, float).mean(axis=0)))

    def create_baseline(self, predictions: TargetPredictions) -> TargetPredictions:
        """Predict each target's mean."""
        is_known = ~np.isnan(y_true := predictions.y_true)
        means = y_true.sum(axis=0, where=is_known) / is_known.sum(axis=0).clip(min=1)
        return replace(predictions, outputs=np.tile(means, (len(y_true), 1)), postprocessors={})

    def compute_metrics(self, predictions: TargetPredictions) -> dict[str, Any]:
        jackknife = self.jackknife_type([predictions], predictions.group_ids)
        metrics = self.summarize_jackknife(jackknife, list(self.metrics))
        keys = [*self.metrics, *self.detail_metrics]

        def summarize(suffix: object, y_true: np.ndarray) -> dict[str, Any]:
            count = int(np.isfinite(y_true).sum())
            return {"n": count} | self.summarize_jackknife(jackknife, keys, f"/{suffix}")

        if f"{self.primary_metric}/0" in jackknife.values:
            columns = enumerate(zip(predictions.target_names, predictions.y_true.T, strict=True))
            metrics["per_target"] = {name: summarize(i, column) for i, (name, column) in columns}
        if f"{self.primary_metric}/sum" in jackknife.values and len(predictions.target_names) > 1:
            metrics["sum"] = summarize("sum", predictions.y_true.sum(axis=1))
        return {"n": len(predictions.samples), **metrics, "groups": jackknife.group_count}

    def predict_ratings(self, predictions: TargetPredictions) -> dict[str, np.ndarray]:
        return dict(zip(predictions.target_names, predictions.y_pred.T, strict=True))

    def create_charts(self, predictions: TargetPredictions) -> list[Chart]:
        columns = predictions.target_names, predictions.y_true.T, predictions.y_pred.T
        shown = list(zip(*columns, strict=True))[:_MAX_CHART_TARGETS]
        return [chart for column in shown for chart in create_agreement_charts(*column)]

    def format_rows(self, predictions: TargetPredictions, split: str) -> list[Row]:
        columns = self.list_prediction_columns(predictions)
        rows = []
        for index, sample in enumerate(predictions.samples):
            row: Row = {"id": sample.id, "group": sample.group, "split": split, "fold": sample.fold}
            for name, values in columns.items():
                row[name] = None if np.isnan(values[index]) else np.float32(values[index])
            rows.append(row)
        return rows

    def list_prediction_columns(self, predictions: TargetPredictions) -> dict[str, np.ndarray]:
        """Return the numeric columns of predictions.csv.

        Args:
            predictions: The predictions of one split.

        Returns:
            A value per sample, by column name.
        """
        names = predictions.target_names
        return (
            name_columns("true_", names, predictions.y_true)
            | name_columns("predicted_", names, predictions.y_pred)
            | name_columns(self.output_prefix, predictions.classes, predictions.outputs)
        )

    def parse_rows(self, rows: Sequence[dict[str, str]]) -> TargetPredictions:
        def read_columns(prefix: str) -> tuple[list[str], np.ndarray]:
            headers = [header for header in rows[0] if header.startswith(prefix)]
            cells = [[row[header] or "nan" for header in headers] for row in rows]
            return [header.removeprefix(prefix) for header in headers], np.array(cells, np.float32)

        samples = [ScoredSample(row["id"], row["group"], "", row["fold"]) for row in rows]
        (classes, outputs), (_, targets) = map(read_columns, (self.output_prefix, "true_"))
        if not (classes and np.isfinite(outputs).all()):
            raise ValueError(f"a {self.output_prefix} cell is missing")
        return TargetTask.create_predictions(self, classes, samples, list(outputs), targets)


def name_columns(prefix: str, names: Sequence[str], values: np.ndarray) -> dict[str, np.ndarray]:
    """Name the columns of an array.

    Args:
        prefix: The start of each name.
        names: The rest of each.
        values: An array shaped (samples, names).

    Returns:
        The columns by name.
    """
    return {prefix + name: column for name, column in zip(names, values.T, strict=True)}


def create_agreement_charts(name: str, y_true: np.ndarray, y_pred: np.ndarray) -> list[Chart]:
    """Plot predicted against true values, and their Bland-Altman plot.

    Args:
        name: The target.
        y_true: Its values, with NaN where they are missing.
        y_pred: Its predictions.

    Returns:
        The two charts, or none if no value is known.
    """
    if not (mask := ~np.isnan(y_true)).any():
        return []
    y_true, y_pred = y_true[mask], y_pred[mask]
    shown = slice(None, None, -(-len(y_true) // _MAX_POINT_COUNT))
    means, differences = (y_true + y_pred) / 2, y_pred - y_true
    value_range, mean_range = [y_true.min(), y_true.max()], [means.min(), means.max()]
    scatter = [
        Line("", y_true[shown], y_pred[shown], True),
        Line("y = x", value_range, value_range),
    ]
    bias, radius = differences.mean(), 1.96 * differences.std()
    bland_altman = [
        Line("", means[shown], differences[shown], True),
        Line("bias", mean_range, [bias] * 2),
        *(Line("95% limits", mean_range, [bias + offset] * 2) for offset in (-radius, radius)),
    ]
    return [
        Chart(f"{name}: predicted", "true", scatter),
        Chart(f"{name}: Bland-Altman, predicted minus true", "their mean", bland_altman),
    ]
