"""Evaluating a detector on entire images."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from mien.data.prepared import PreparedDataset
from mien.detection.scanning import MIN_CANDIDATE_CONFIDENCE
from mien.io.images import read_image
from mien.lightning_modules.evaluator import Evaluator
from mien.metrics.detection import FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE, Outcome
from mien.models.detector import DetectorNetwork
from mien.runtime.hardware import disable_tf32
from mien.serialization.gallery import Gallery, encode_jpeg
from mien.serialization.model import Model
from mien.tasks import DETECTION

_EXAMPLE_COUNT = 6  # of the worst images, and again of evenly spaced ones
_EXAMPLE_SIZE = 256
_COLORS = {TRUE_POSITIVE: "#00e060", FALSE_POSITIVE: "#ff3030", FALSE_NEGATIVE: "#ffd000"}


class DetectionEvaluator(Evaluator):
    """Runs a detector. Each output has a row of four corners and a confidence for every box."""

    task = DETECTION
    network: DetectorNetwork

    @property
    def postprocessor(self) -> float:
        """The confidence threshold in effect."""
        return round(float(self.network.threshold), 7)

    def set_postprocessor(self, value: float) -> None:
        self.network.threshold.fill_(value)

    def calibrate(self, data: PreparedDataset, predict: Callable[[], Any]) -> Any:
        """Choose the first stage's threshold with the best validation AP."""
        by_gate = {}
        for gate in self.network.gate_candidates:
            self.network.gate.fill_(gate)
            by_gate[gate] = predict()
        best_gate = max(by_gate, key=lambda gate: self.task.compute_scores(by_gate[gate])["ap50"])
        self.network.gate.fill_(best_gate)
        return by_gate[best_gate]

    def forward(self, images: Tensor, features: Tensor | None = None) -> list[np.ndarray]:
        """Return the detections above the threshold in each of `images`."""
        self._check_has_model()
        arrays = images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).byte().cpu().numpy()
        return [self.network.detect(Image.fromarray(array)) for array in arrays]

    def predict_step(self, batch: Any, batch_idx: int = 0) -> list[np.ndarray]:
        """Return the detections above the threshold in each image of the batch."""
        return self._detect(batch, None)

    def _compute_sample_outputs(self, batch: Any) -> list[tuple[Any, float | None]]:
        return [(boxes, None) for boxes in self._detect(batch, MIN_CANDIDATE_CONFIDENCE)]

    def _detect(self, batch: Any, min_score: float | None) -> list[np.ndarray]:
        self._check_has_model()
        paths = batch.paths if batch.weights.any() else []
        with disable_tf32():
            return [self.network.detect(read_image(path), min_score) for path in paths]

    def create_gallery(self, data: PreparedDataset, split: str, predictions: Any) -> Gallery:
        samples = data.get_samples(split)
        boxes = [_apply_threshold(outcomes, self.postprocessor) for outcomes in predictions.outputs]
        error_counts = np.array([sum(box.kind != TRUE_POSITIVE for box in row) for row in boxes])
        worst = np.argsort(-error_counts, kind="stable")[:_EXAMPLE_COUNT]
        spaced = np.linspace(0, len(samples) - 1, _EXAMPLE_COUNT, dtype=int)
        figures = {
            f"{split}: {samples[index].id}": _draw_boxes(samples[index].path, boxes[index])
            for index in (*worst[error_counts[worst] > 0], *spaced)
        }
        return Gallery({}, figures)


def create_evaluator(model: Model) -> Evaluator:
    """Create a module that evaluates a model without the LightningModule that trained it.

    Args:
        model: The model.

    Returns:
        The evaluator for its task.
    """
    evaluator = DetectionEvaluator() if model.metadata.task == DETECTION.name else Evaluator()
    evaluator.set_model(model)
    return evaluator


def _apply_threshold(outcomes: list[Outcome], threshold: float) -> list[Outcome]:
    return [
        outcome if outcome.score >= threshold else outcome._replace(kind=FALSE_NEGATIVE)
        for outcome in outcomes
        if outcome.kind in (TRUE_POSITIVE, FALSE_NEGATIVE) or outcome.score >= threshold > 0
    ]


def _draw_boxes(path: Path, outcomes: list[Outcome]) -> str:
    width = (image := read_image(path)).width
    image.thumbnail((_EXAMPLE_SIZE, _EXAMPLE_SIZE))
    for kind, _, box in outcomes:
        corners = [value * image.width / width for value in box]
        ImageDraw.Draw(image).rectangle(corners, outline=_COLORS[kind], width=2)
    return encode_jpeg(np.asarray(image))
