"""Single-class object detection, with a confidence threshold from validation data."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mien.metrics import detection
from mien.metrics.detection import DetectionPredictions, Outcome, PrecisionRecallCurve
from mien.metrics.predictions import Predictions, ScoredSample
from mien.tasks.base import Chart, Line, Metric, Row, Task

_BOX_COLUMNS = ("x1", "y1", "x2", "y2")


class DetectionTask(Task[DetectionPredictions]):
    """Any number of boxes per image. An output has a row of corners and a confidence for each."""

    name, postprocessor_name = "detection", "threshold"
    predictions_type, jackknife_type = DetectionPredictions, detection.DetectionJackknife
    baseline_name, template_name = "no box", "detection.html"
    metrics: ClassVar = {
        "ap50": Metric("AP at IoU 0.5"),
        "precision": Metric("precision"),
        "recall": Metric("recall"),
    }

    def encode_targets(self, samples: Sequence[Any], classes: list[str]) -> np.ndarray:
        """Return an object array with each sample's boxes."""
        return np.fromiter((sample.boxes for sample in samples), object)

    def create_predictions(
        self, classes: list[str], samples: list[ScoredSample], outputs: Sequence[Any], targets: Any
    ) -> DetectionPredictions:
        outcomes = list(map(detection.match_detections, outputs, targets))
        return _assemble_predictions(samples, outcomes)

    def fit_postprocessor(self, validation: Predictions, min_precision: float = 0) -> float:
        return PrecisionRecallCurve(validation).select_threshold(min_precision)

    def create_baseline(self, predictions: DetectionPredictions) -> DetectionPredictions:
        missed, empty = Outcome(detection.FALSE_NEGATIVE), Outcome(detection.EMPTY)
        outcomes = [[missed] * int(sample.label) or [empty] for sample in predictions.samples]
        return _assemble_predictions(predictions.samples, outcomes)

    def compute_metrics(self, predictions: DetectionPredictions) -> dict[str, Any]:
        box_count = int(PrecisionRecallCurve(predictions).is_true_box.sum())
        return super().compute_metrics(predictions) | {"faces": box_count}

    def create_charts(self, predictions: DetectionPredictions) -> list[Chart]:
        curve = PrecisionRecallCurve(predictions)
        return [Chart("Precision", "recall", [Line("", curve.recall, curve.precision)], True)]

    def format_prediction(
        self, output: np.ndarray, classes: list[str], postprocessor: Any = None
    ) -> Row:
        *corners, score = output.tolist()
        return {"box": [round(value, 1) for value in corners], "score": round(score, 4)}

    def flatten_prediction(self, prediction: Any) -> Row:
        return {}

    def list_labels(self, prediction: Any) -> dict[str, str]:
        return {"": "face"}

    def format_caption(self, prediction: Any) -> str:
        return f"{prediction['score']:.0%}"

    def format_rows(self, predictions: DetectionPredictions, split: str) -> list[Row]:
        return [
            {"id": sample.id, "group": sample.group, "split": split}
            | dict(zip(("outcome", "score", *_BOX_COLUMNS), (kind, score, *box), strict=True))
            | ({"fold": sample.fold} if sample.fold else {})
            for sample, outcomes in zip(predictions.samples, predictions.outputs, strict=True)
            for kind, score, box in outcomes
        ]

    def parse_rows(self, rows: Sequence[dict[str, str]]) -> DetectionPredictions:
        outcomes: dict[ScoredSample, list[Outcome]] = {}
        for row in rows:
            sample = ScoredSample(row["id"], row["group"], "", row.get("fold", ""))
            box = tuple(float(row[name]) for name in _BOX_COLUMNS)
            outcome = Outcome(row["outcome"], float(row["score"]), box)
            outcomes.setdefault(sample, []).append(outcome)
        return _assemble_predictions(list(outcomes), list(outcomes.values()))


def _assemble_predictions(samples: list[ScoredSample], outcomes: list[Any]) -> DetectionPredictions:
    # The label is the box count, so that runs on different annotations are never paired.
    kinds = (detection.TRUE_POSITIVE, detection.FALSE_NEGATIVE)
    labeled = [
        sample._replace(label=str(sum(outcome.kind in kinds for outcome in image)))
        for sample, image in zip(samples, outcomes, strict=True)
    ]
    return DetectionPredictions(["face"], labeled, np.fromiter(outcomes, object))
