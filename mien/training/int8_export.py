"""`export --int8`: calibrate on training images, and measure the change on validation data."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mien.data.prepared import PreparedDataset
from mien.data.vocabulary import match_class
from mien.datamodules.evaluation import adapt_to_model
from mien.detection.face_detector import FaceDetector
from mien.detection.scanning import MIN_CANDIDATE_CONFIDENCE
from mien.errors import MienError
from mien.io.images import read_image
from mien.metrics.predictions import ScoredSample
from mien.serialization.backend import InferenceBackend
from mien.serialization.metadata import ModelMetadata
from mien.serialization.onnx_export import export_model
from mien.tasks import DETECTION, TASKS
from mien.training.config_parser import ConfigSource
from mien.training.evaluation import load_evaluation_setup
from mien.training.trainers import configure_process

_CALIBRATION_COUNT, _DETECTOR_CALIBRATION_COUNT = 256, 48  # images


class Measurement(NamedTuple):
    """An exported model's validation metrics, and its time per sample on one thread."""

    scores: dict[str, float]
    milliseconds: float


@configure_process()
def export_int8(
    checkpoint: Path,
    output_path: Path,
    arguments: list[str],
    allow_import: Sequence[str] = (),
    config: ConfigSource = (),
) -> tuple[int, Measurement, Measurement]:
    """Export a quantized model.

    Args:
        checkpoint: A run directory or a checkpoint.
        output_path: The ONNX file to write.
        arguments: Overrides of the run's data settings, as for `validate`.
        allow_import: Modules or classes of the user's that the run needs.
        config: Configs whose data settings replace the run's.

    Returns:
        The number of validation samples, and the measurements in fp32 and in int8.

    Raises:
        MienError: If the data is missing, the model was trained on its validation split, or the
            network cannot be quantized.
    """
    path, model, parser, split_path = load_evaluation_setup(
        checkpoint, arguments, config, allow_import
    )
    if model.network.name == "smtcnn":
        raise MienError(f"{path}: a cascade is too small to gain from --int8")
    data = adapt_to_model(parser.datamodule, model, "val", path, split_path).data
    is_detector = model.metadata.task == DETECTION.name
    indices = data.get_indices("train" if "train" in data.splits else "val")
    count = _DETECTOR_CALIBRATION_COUNT if is_detector else _CALIBRATION_COUNT
    indices = np.random.default_rng(0).permutation(indices)[:count]
    if is_detector:
        images = (read_image(data.table.samples[index].path) for index in indices)
        samples = list(map(model.metadata.preprocessing.fit_within_size, images))
    else:
        samples = list(data.decoded.pixels[indices])
    original, quantized = (
        _measure_model(exported, model.metadata, data)
        for exported in export_model(path, output_path, samples)
    )
    return len(data.get_indices("val")), original, quantized


def _measure_model(
    model: InferenceBackend | FaceDetector, metadata: ModelMetadata, data: PreparedDataset
) -> Measurement:
    task, classes, samples = TASKS[metadata.task], metadata.classes, data.get_samples("val")
    postprocessor: Any = metadata.postprocessor
    start_time = time.thread_time()
    if isinstance(model, FaceDetector):
        postprocessor = model.threshold
        outputs = [model.detect(read_image(s.path), MIN_CANDIDATE_CONFIDENCE) for s in samples]
    else:
        outputs = model.run_batch([data.decoded.pixels[i] for i in data.get_indices("val")])
    milliseconds = 1000 * (time.thread_time() - start_time) / len(samples)
    rows = [ScoredSample(s.id, s.id, match_class(s.label, classes) or s.label) for s in samples]
    targets = task.encode_targets(samples, classes)
    predictions = task.create_predictions(classes, rows, outputs, targets)
    scores = task.compute_scores(replace(predictions, postprocessors={"": postprocessor}))
    return Measurement(scores, milliseconds)
