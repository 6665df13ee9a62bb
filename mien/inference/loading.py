"""Opening a model for prediction. Exported models, and bundled ones on a CPU, need no torch."""

import re
from pathlib import Path

import numpy as np

from mien.detection.face_detector import FaceDetector
from mien.errors import MienError, check_option
from mien.io.images import Preprocessing
from mien.pretrained import BUNDLED_MODELS
from mien.serialization.backend import InferenceBackend
from mien.serialization.metadata import ModelMetadata
from mien.serialization.onnx_file import read_onnx
from mien.serialization.paths import resolve_checkpoint
from mien.tasks import DETECTION

_CHECKPOINT_SIGNATURE = b"PK"
_THUMBNAIL_SIZE = 64  # of the crops whose sharpness `mien clips` measures


def load_backend(name: str | Path, device: str = "cpu") -> InferenceBackend:
    """Load a classifier from a run, a checkpoint, an exported file or a bundled model's name.

    Args:
        name: The model.
        device: `cpu`, `cuda` or `cuda:N`.

    Raises:
        MienError: If there is no such model or device, or the model is a detector.
    """
    if not isinstance(model := load_model(name, device), InferenceBackend):
        raise MienError(f"{name}: is a detector, and names no expression; give it as the detector")
    return model


def load_face_detector(name: str | Path, device: str = "cpu") -> FaceDetector:
    """Load a detector from the same kinds of name as `load_backend`.

    Raises:
        MienError: If there is no such model, or it is a classifier.
    """
    if not isinstance(model := load_model(name, device), FaceDetector):
        raise MienError(f"{name}: is not a detector; give it as the model")
    return model


def create_detection_backend(detector: FaceDetector) -> InferenceBackend:
    """Return a backend with no network, so that prediction gives only the boxes of `detector`."""
    preprocessing = Preprocessing(_THUMBNAIL_SIZE, detector.preprocessing.grey)
    metadata = ModelMetadata(DETECTION.name, ["face"], preprocessing)
    return InferenceBackend(lambda pixels: np.ones((len(pixels), 1)), metadata, [], detector)


def load_model(name: str | Path, device: str = "cpu") -> InferenceBackend | FaceDetector:
    """Load a classifier or a detector. The arguments are as for `load_backend`."""
    is_valid = isinstance(device, str) and bool(re.fullmatch(r"cpu|cuda(:[0-9]+)?", device))
    check_option(is_valid, "device", "cpu, cuda or cuda:N", device)
    path = resolve_checkpoint(Path(name).expanduser())
    if path in BUNDLED_MODELS.values() and device == "cpu":
        path = path.with_suffix(".onnx")
    if not path.is_file():
        bundled_names = " or ".join(BUNDLED_MODELS)
        raise MienError(f"{path}: no such model; name a run, a file, or {bundled_names}")
    with path.open("rb") as file:
        if file.read(len(_CHECKPOINT_SIGNATURE)) != _CHECKPOINT_SIGNATURE:
            return read_onnx(path, device)
    from mien.serialization.torch_inference import convert_for_inference, load_for_prediction

    return convert_for_inference(load_for_prediction(path), device)
