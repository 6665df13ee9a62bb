"""Multilabel classification, with a threshold for each label from validation data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mien.metrics.targets import (
    DEFAULT_THRESHOLD,
    MultilabelJackknife,
    MultilabelPredictions,
    TargetPredictions,
)
from mien.tasks.base import Chart, Line, Metric, Row, round_values
from mien.tasks.targets import TargetTask


class MultilabelTask(TargetTask):
    """Independent binary targets, such as action units. Outputs are their probabilities."""

    name, postprocessor_name = "multilabel", "threshold"
    predictions_type, jackknife_type = MultilabelPredictions, MultilabelJackknife
    rating_scale, baseline_name = "interval", "every label"
    expected_value = "0 or 1"
    metrics: ClassVar = {"f1": Metric("F1"), "ap": Metric("AP")}

    def is_valid_value(self, value: float) -> bool:
        return value in (0, 1)

    def merge_ratings(self, values: Sequence[float]) -> float | None:
        """Return the majority. A tie is a missing target."""
        mean = np.mean(values)
        return None if mean == 0.5 else float(mean > 0.5)

    def fit_postprocessor(self, validation: TargetPredictions) -> list[float]:
        """Return each label's threshold with the best F1, halfway between two validation scores."""
        thresholds = []
        for precision, recall, scores in _compute_curves(validation).values():
            if not len(scores):
                thresholds.append(DEFAULT_THRESHOLD)
                continue
            best = int(np.argmax((precision * recall / (precision + recall).clip(min=1e-12))[:-1]))
            thresholds.append(float(np.r_[0, scores][best : best + 2].mean()))
        return thresholds

    def create_baseline(self, predictions: TargetPredictions) -> TargetPredictions:
        """Predict every label, which gives the best F1 of any constant."""
        return replace(predictions, outputs=np.ones_like(predictions.outputs), postprocessors={})

    def create_charts(self, predictions: TargetPredictions) -> list[Chart]:
        curves = _compute_curves(predictions).items()
        lines = [Line(name, recall, precision) for name, (precision, recall, _) in curves]
        return [Chart("Precision", "recall", lines, True)]

    def format_prediction(
        self, output: np.ndarray, classes: list[str], postprocessor: Any = None
    ) -> Row:
        is_present = output >= np.array(postprocessor or DEFAULT_THRESHOLD)
        labels = [classes[index] for index in np.flatnonzero(is_present)]
        return {"labels": labels, "probabilities": round_values(classes, output)}

    def flatten_prediction(self, prediction: Any) -> Row:
        probabilities = prediction["probabilities"]
        row: Row = {
            f"predicted_{name}": int(name in prediction["labels"]) for name in probabilities
        }
        return row | {f"p_{name}": value for name, value in probabilities.items()}

    def list_labels(self, prediction: Any) -> dict[str, str]:
        return {label: label for label in prediction["labels"]}

    def format_caption(self, prediction: Any) -> str:
        return ", ".join(prediction["labels"])


def _compute_curves(predictions: TargetPredictions) -> dict[str, Any]:
    """Return each label's precisions, recalls and ascending scores; empty without a positive."""
    from sklearn.metrics import precision_recall_curve

    curves: dict[str, Any] = {}
    for index, name in enumerate(predictions.classes):
        y_true, scores = predictions.y_true[:, index], predictions.outputs[:, index]
        mask, has_positive = ~np.isnan(y_true), (y_true == 1).any()
        curves[name] = (
            precision_recall_curve(y_true[mask], scores[mask]) if has_positive else ([], [], [])
        )
    return curves
