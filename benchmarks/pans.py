"""Videos with ground-truth boxes, made of panning shots across images with Pascal VOC files."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from mien.io.images import read_image
from mien.io.video_writer import open_video_writer
from mien.metrics.detection import DetectionPredictions, match_detections
from mien.metrics.predictions import ScoredSample
from mien.ops.boxes import compute_areas
from mien.tasks import DETECTION

SHOT_FRAME_COUNT = 10
MIN_BOX_SIZE, _MIN_VISIBLE_FRACTION = 24, 0.6  # a box below either is ignored as difficult
_MAX_PAN_FRACTION = 0.08  # of the frame size, per shot

AnnotatedImage = tuple[Path, np.ndarray]


def write_panning_video(
    path: Path, images: Sequence[AnnotatedImage], size: tuple[int, int], frame_count: int
) -> list[np.ndarray]:
    """Return the boxes of every frame. `images` are scaled to fit `size`, and cycled."""
    true_boxes: list[np.ndarray] = []
    with open_video_writer(path, Fraction(25)) as write_frame:
        for frame, boxes in islice(_generate_frames(images, size), frame_count):
            write_frame(len(true_boxes) / 25, frame)
            true_boxes.append(boxes)
    return true_boxes


def _generate_frames(
    images: Sequence[AnnotatedImage], size: tuple[int, int]
) -> Iterator[tuple[Image.Image, np.ndarray]]:
    rng = np.random.default_rng(0)
    for path, boxes in cycle(images):
        image = read_image(path)
        scale = min(np.divide(size, image.size))
        image = image.resize((round(image.width * scale), round(image.height * scale)))
        offset, direction = np.subtract(image.size, size) / 2, rng.uniform(-1, 1, 2) * size
        for fraction in np.linspace(-0.5, 0.5, SHOT_FRAME_COUNT):
            x, y = (offset + fraction * _MAX_PAN_FRACTION * direction).round().astype(int).tolist()
            shifted = boxes[:, :4] * scale - [x, y, x, y]
            clipped = shifted.clip(0, size * 2)
            is_truncated = compute_areas(clipped) < _MIN_VISIBLE_FRACTION * compute_areas(shifted)
            is_difficult = (boxes[:, 4] > 0) | is_truncated
            yield image.crop((x, y, x + size[0], y + size[1])), np.c_[clipped, is_difficult]


def format_detection_metrics(
    detections: Sequence[np.ndarray],
    true_boxes: Sequence[np.ndarray],
    group_size: int,
    min_iou: float = 0.4,
) -> str:
    """Return recall and precision, with 95% intervals from resampling `group_size` frame blocks."""
    samples, outcomes = [], []
    for index, (predicted, expected) in enumerate(zip(detections, true_boxes, strict=True)):
        expected = expected.copy()
        is_small = (expected[:, 2:4] - expected[:, :2]).min(axis=1) < MIN_BOX_SIZE
        expected[is_small, 4] = 1
        samples.append(ScoredSample(str(index), str(index // group_size), ""))
        outcomes.append(match_detections(predicted, expected, min_iou))
    predictions = DetectionPredictions(["face"], samples, np.fromiter(outcomes, object))
    metrics = DETECTION.compute_metrics(predictions)
    return ", ".join(
        "{} {:.3f} ({:.3f}-{:.3f})".format(name, metrics[name], *metrics["intervals"][name])
        for name in ("recall", "precision")
    )
