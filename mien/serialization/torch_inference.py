"""Loading a checkpoint for prediction or export."""

from dataclasses import replace
from pathlib import Path

import torch

from mien.detection.face_detector import FaceDetector
from mien.detection.framing import Framing, measure_face_fraction
from mien.errors import MienError
from mien.models.detector import DetectorNetwork
from mien.models.layers import wrap_for_arrays
from mien.serialization.backend import InferenceBackend
from mien.serialization.gallery import Gallery
from mien.serialization.model import Model
from mien.serialization.onnx_file import load_bundled_detector
from mien.tasks import DETECTION

_MIN_THUMBNAIL_COUNT = 3


def load_for_prediction(path: Path) -> Model:
    """Load a checkpoint. Below format 4, the run's thumbnails tell whether it takes face crops.

    Args:
        path: The checkpoint.

    Returns:
        The model, with any framing that the thumbnails imply.
    """
    model = Model.load(path)
    metadata = model.metadata
    if metadata.framing or metadata.scenes or model.detector or metadata.task == DETECTION.name:
        return model
    thumbnails = Gallery.read(path.with_name("gallery.json")).decode_thumbnails()
    if len(thumbnails) < _MIN_THUMBNAIL_COUNT:
        return model
    framing = Framing(measure_face_fraction(thumbnails.values(), load_bundled_detector()))
    metadata = replace(metadata, framing=None if framing.is_face_crop else framing)
    return replace(model, metadata=metadata)


def convert_for_inference(model: Model, device: str = "cpu") -> InferenceBackend | FaceDetector:
    """Wrap `model` for prediction on arrays. It cannot be saved afterwards.

    Args:
        model: The model, whose network is modified in place.
        device: Where its networks run.

    Returns:
        The classifier or the detector.

    Raises:
        MienError: If there is no such device.
    """
    if device != "cpu" and int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise MienError(f"device is {device}, but torch finds {torch.cuda.device_count()} GPUs")
    network = model.network
    network.attach_frozen_backbone({})
    network.to_channels_last().to(device)
    if isinstance(network, DetectorNetwork):
        return network.create_face_detector()
    run_graph = wrap_for_arrays(model.predict_from_pixels, network.device)
    detector = model.detector.to(device).create_face_detector() if model.detector else None
    return InferenceBackend(
        run_graph, model.metadata, network.get_feature_specs(), detector, device
    )
