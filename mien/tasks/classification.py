"""Single-label classification, calibrated by temperature scaling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mien.metrics import calibration, classification
from mien.metrics.intervals import convert_to_json
from mien.metrics.predictions import ClassPredictions, ScoredSample
from mien.tasks.base import Chart, Line, Metric, Row, Task


class ClassificationTask(Task[ClassPredictions]):
    """One class per sample. Targets and outputs are distributions over the classes."""

    name, postprocessor_name, supports_ensembles = "classification", "temperature", True
    predictions_type, jackknife_type = ClassPredictions, classification.ClassificationJackknife
    baseline_name, template_name = "the largest class", "classification.html"
    metrics: ClassVar = {
        "accuracy": Metric("accuracy"),
        "macro_recall": Metric("macro recall"),
        "macro_precision": Metric("macro precision"),
        "macro_f1": Metric("macro F1"),
        "auc": Metric("AUC"),
    }

    def encode_targets(self, samples: Sequence[Any], classes: list[str]) -> np.ndarray:
        """Return each sample's vote fractions as soft labels, or else its one-hot label."""
        votes = (sample.votes or {sample.label: 1} for sample in samples)
        counts = np.array([[row.get(name, 0) for name in classes] for row in votes], "float32")
        return counts / counts.sum(axis=1, keepdims=True).clip(min=1)

    def create_predictions(
        self, classes: list[str], samples: list[ScoredSample], outputs: Sequence[Any], targets: Any
    ) -> ClassPredictions:
        return ClassPredictions(classes, samples, np.stack(outputs))

    def fit_postprocessor(self, validation: ClassPredictions) -> float:
        return calibration.fit_temperature(validation.outputs, validation.y_true)

    def apply_postprocessors(
        self, predictions: ClassPredictions, postprocessors: Mapping[str, Any]
    ) -> ClassPredictions:
        return calibration.replace_temperatures(predictions, postprocessors)

    def create_baseline(self, predictions: ClassPredictions) -> ClassPredictions:
        counts = np.bincount(predictions.y_true, minlength=len(predictions.classes))
        outputs = np.broadcast_to(counts / counts.sum(), predictions.outputs.shape)
        return replace(predictions, outputs=outputs)

    def predict_ratings(self, predictions: ClassPredictions) -> dict[str, np.ndarray]:
        return {"label": np.array(predictions.classes)[predictions.y_pred]}

    def compute_metrics(self, predictions: ClassPredictions) -> dict[str, Any]:
        metrics = self._score_classes(predictions)
        if predictions.samples[0].source:
            sources = sorted(predictions.group_by("source").items())
            metrics["by_source"] = {name: self._score_classes(part) for name, part in sources}
        metrics["calibration_error"] = {
            name: round(calibration.compute_calibration_error(outputs, predictions.y_true), 4)
            for name, outputs in self._compare_calibration(predictions).items()
        }
        return metrics

    def _compare_calibration(self, predictions: ClassPredictions) -> dict[str, np.ndarray]:
        uncalibrated = self.apply_postprocessors(predictions, {})
        return {"before": uncalibrated.outputs, "after": predictions.outputs}

    def _score_classes(self, predictions: ClassPredictions) -> dict[str, Any]:
        y_true, classes = predictions.y_true, predictions.classes
        confusion = np.zeros((len(classes), len(classes)), int)
        np.add.at(confusion, (y_true, predictions.y_pred), 1)
        values = classification.compute_per_class_metrics(predictions, np.zeros(len(y_true), int))
        per_class = {}
        for index, count in zip(*np.unique_counts(y_true), strict=True):
            names = classification.PER_CLASS_METRICS
            row = {name: convert_to_json(values[name][0, index]) for name in names}
            if predictions.samples[0].anomaly is not None:
                scores = predictions.get_column("anomaly")
                row["anomaly_auc"] = classification.compute_auc(scores, y_true == index)
            per_class[classes[index]] = {"n": int(count)} | row
        details = {"per_class": per_class, "confusion": confusion.tolist()}
        return super().compute_metrics(predictions) | details

    def create_charts(self, predictions: ClassPredictions) -> list[Chart]:
        from sklearn.metrics import roc_curve

        y_true = predictions.y_true
        roc_lines = [
            Line(name, *roc_curve(y_true == index, predictions.outputs[:, index])[:2])
            for index, name in enumerate(predictions.classes)
            if 0 < (y_true == index).sum() < len(y_true)
        ]
        reliability_lines = [
            Line(f"{name} calibration", *calibration.compute_reliability(outputs, y_true)[:2])
            for name, outputs in self._compare_calibration(predictions).items()
        ]
        return [
            Chart("ROC: true positive rate", "false positive rate", roc_lines, True, True),
            Chart("Reliability: accuracy", "confidence", reliability_lines, True, True),
        ]

    def format_rows(self, predictions: ClassPredictions, split: str) -> list[Row]:
        rows, columns = [], [f"p_{name}" for name in predictions.classes]
        for sample, output in zip(predictions.samples, predictions.outputs, strict=True):
            row: Row = {"id": sample.id, "group": sample.group, "split": split, "fold": sample.fold}
            row |= {"label": sample.label, "predicted": predictions.classes[output.argmax()]}
            row |= zip(columns, output.astype(np.float32), strict=True)
            if sample.source:
                row["source"] = sample.source
            if sample.anomaly is not None:
                row["anomaly"] = np.float32(sample.anomaly)
            rows.append(row)
        return rows

    def parse_rows(self, rows: Sequence[dict[str, str]]) -> ClassPredictions:
        classes = [name.removeprefix("p_") for name in rows[0] if name.startswith("p_")]
        samples = []
        for row in rows:
            anomaly = float(row["anomaly"]) if row.get("anomaly") else None
            text = row["id"], row["group"], row["label"], row["fold"], row.get("source", "")
            samples.append(ScoredSample(*text, anomaly))
        if unknown := {sample.label for sample in samples} - set(classes):
            raise ValueError(f"the label '{min(unknown)}' has no probability column")
        probabilities = [[row[f"p_{name}"] for name in classes] for row in rows]
        return ClassPredictions(classes, samples, np.array(probabilities, np.float32))
