"""Detection metrics: average precision at IoU 0.5, and precision and recall at a threshold."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mien.metrics.intervals import Interval, Jackknife
from mien.metrics.predictions import Predictions
from mien.ops.boxes import compute_iou

# As predictions.csv stores them. An image with no box and no detection has one EMPTY row.
TRUE_POSITIVE, FALSE_POSITIVE, FALSE_NEGATIVE, EMPTY = "found", "false", "missed", "empty"
_BOOTSTRAP_COUNT = 1000
_CHUNK_SIZE = 100  # weight vectors at a time, which bounds the memory


class Outcome(NamedTuple):
    """A detection or an undetected box, with its confidence and its corners."""

    kind: str
    score: float = 0.0
    box: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)


class DetectionPredictions(Predictions):
    """Predictions whose `outputs` hold a list of `Outcome` for each image."""

    def _list_checksum_fields(self) -> list[Any]:
        pairs = zip(self.samples, self.outputs, strict=True)
        return [(*sample[:4], repr(list(map(tuple, outcomes)))) for sample, outcomes in pairs]


def match_detections(
    detections: np.ndarray, true_boxes: np.ndarray, min_iou: float = 0.5
) -> list[Outcome]:
    """Match one image's detections to its boxes by Pascal VOC's rules.

    Args:
        detections: Rows of four corners and a confidence, highest confidence first.
        true_boxes: Rows of four corners and a flag, which is 1 for a difficult box.
        min_iou: The minimum IoU of a true positive.

    Returns:
        An outcome for each detection and undetected box. Difficult boxes give none.
    """

    def create_outcome(kind: str, score: float, box: np.ndarray) -> Outcome:
        corners = tuple(round(value, 1) for value in box[:4].tolist())
        return Outcome(kind, round(float(score), 6), corners)

    outcomes, is_unmatched = [], true_boxes[:, 4] == 0
    for box, overlaps in zip(detections, compute_iou(detections, true_boxes), strict=True):
        if overlaps.max(initial=0) < min_iou:
            outcomes.append(create_outcome(FALSE_POSITIVE, box[4], box))
        elif not true_boxes[nearest := overlaps.argmax(), 4]:
            kind = TRUE_POSITIVE if is_unmatched[nearest] else FALSE_POSITIVE
            outcomes.append(create_outcome(kind, box[4], box))
            is_unmatched[nearest] = False
    outcomes += [create_outcome(FALSE_NEGATIVE, 0, box) for box in true_boxes[is_unmatched]]
    return outcomes or [Outcome(EMPTY)]


class PrecisionRecallCurve:
    """Precision and recall at each distinct confidence, from the highest to the lowest.

    Args:
        predictions: The outcomes, with the threshold of each fold.
    """

    def __init__(self, predictions: Predictions) -> None:
        images = predictions.outputs
        self.image_indices = np.repeat(np.arange(len(images)), list(map(len, images)))
        kinds = np.array([outcome.kind for outcomes in images for outcome in outcomes])
        scores = np.array([outcome.score for outcomes in images for outcome in outcomes])
        thresholds = predictions.get_sample_postprocessors(default=0)
        indices = np.flatnonzero(np.isin(kinds, (TRUE_POSITIVE, FALSE_POSITIVE)))
        self._order = indices[np.argsort(-scores[indices], kind="stable")]
        self._steps = np.flatnonzero(np.diff(scores[self._order], append=-1))
        self._is_correct = kinds[self._order] == TRUE_POSITIVE
        self._is_accepted = (scores >= thresholds[self.image_indices])[self._order]
        self.is_true_box = np.isin(kinds, (TRUE_POSITIVE, FALSE_NEGATIVE))
        self.scores = scores[self._order][self._steps]
        [self.precision], [self.recall], _ = self._evaluate(np.ones((1, len(images))))

    def _evaluate(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        weights = weights[:, self.image_indices]
        box_counts = weights[:, self.is_true_box].sum(axis=1).clip(min=1)
        detected = weights[:, self._order]
        correct = detected * self._is_correct
        true_positives = correct.cumsum(axis=1)[:, self._steps]
        precision = true_positives / detected.cumsum(axis=1)[:, self._steps].clip(min=1)
        recall = true_positives / box_counts[:, None]
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        accepted = correct @ self._is_accepted
        metrics = {
            "ap50": (envelope * np.diff(recall, axis=1, prepend=0)).sum(axis=1),
            "precision": accepted / (detected @ self._is_accepted).clip(min=1),
            "recall": accepted / box_counts,
        }
        return precision, recall, metrics

    def compute_metrics(self, weight_chunks: Iterator[np.ndarray]) -> dict[str, np.ndarray]:
        """Return each metric for every row of `weight_chunks`, which have a column per image.

        Args:
            weight_chunks: Arrays of image weights, shaped (resamples, images).

        Returns:
            By metric, a value for each resample.
        """
        chunks = [self._evaluate(weights)[2] for weights in weight_chunks]
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def select_threshold(self, min_precision: float = 0.0) -> float:
        """Return the threshold with the best F0.5, among any that reach `min_precision`.

        Args:
            min_precision: The required precision. It is ignored if no threshold reaches it.

        Returns:
            The midpoint of two adjacent confidences, or 0.5 without a true positive.
        """
        if not self.recall.any():
            return 0.5
        f_scores = self.precision * self.recall / (self.precision / 4 + self.recall).clip(min=1e-9)
        best = np.lexsort((f_scores, self.precision >= min_precision))[-1]
        return round(float(np.append(self.scores, 0)[best : best + 2].mean()), 7)


class DetectionJackknife(Jackknife[DetectionPredictions]):
    """AP at IoU 0.5, precision and recall. A single seed's intervals come from the bootstrap."""

    def compute_values(self, predictions: DetectionPredictions) -> dict[str, np.ndarray]:
        omitted_ids = np.arange(-1, self.group_count)[:, None]
        chunks = np.array_split(omitted_ids, len(omitted_ids) // _CHUNK_SIZE + 1)
        weights = ((ids != self.group_ids).astype(float) for ids in chunks)
        return PrecisionRecallCurve(predictions).compute_metrics(weights)

    def compute_interval(self, metric: str) -> Interval:
        if len(self.seeds) > 1:
            return super().compute_interval(metric)
        value = round(self.values[metric][0, 0], 6)
        if self.group_count == 1:
            return Interval(value, np.nan, np.nan)
        return Interval(value, *np.quantile(self._bootstrap[metric], [0.025, 0.975]).round(4))

    @cached_property
    def _bootstrap(self) -> dict[str, np.ndarray]:
        uniform = np.full(self.group_count, 1 / self.group_count)
        counts = np.random.default_rng(0).multinomial(self.group_count, uniform, _BOOTSTRAP_COUNT)
        chunks = np.split(counts, _BOOTSTRAP_COUNT // _CHUNK_SIZE)
        weights = (chunk[:, self.group_ids] for chunk in chunks)
        return PrecisionRecallCurve(self.seeds[0]).compute_metrics(weights)
