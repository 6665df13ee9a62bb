"""Reading an exported model, which is an ONNX graph with mien's metadata. It needs no torch."""

import json
import zlib
from base64 import b64decode
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from mien.detection.face_detector import FaceDetector
from mien.detection.scanning import CANDIDATE_FINDERS
from mien.errors import MienError, describe_cause
from mien.features.specs import CLIP_EXTRACTORS, FeatureSpec
from mien.io.images import Preprocessing
from mien.io.onnx_session import InferenceSession
from mien.pretrained import BUNDLED_MODELS
from mien.serialization.backend import InferenceBackend
from mien.serialization.metadata import ModelMetadata
from mien.serialization.migrations import migrate_metadata
from mien.tasks import DETECTION

METADATA_KEY = "mien"  # keys that start with "mien/" hold more graphs and codebooks, in base64
CHECKSUM_KEY = "mien.checksum"
_MIN_FACE_SIZE = 8


def read_onnx(path: Path, device: str = "cpu") -> InferenceBackend | FaceDetector:
    """Load a file that `mien export` wrote, in any format.

    Args:
        path: The ONNX file.
        device: Where its graphs run.

    Returns:
        The classifier or the detector.

    Raises:
        MienError: If the file is damaged, refers to other files, or has no metadata of mien's.
    """
    return parse_onnx(path.read_bytes(), path, device)


def parse_onnx(content: bytes, path: Path, device: str = "cpu") -> InferenceBackend | FaceDetector:
    """Like `read_onnx`, for a file's `content`. Error messages name `path`."""
    onnxruntime.disable_telemetry_events()  # in case the process imported it before mien
    try:
        return _parse_model(content, path, device)
    except Exception as error:  # whatever ONNX Runtime or the metadata raises, the file is invalid
        if str(error).startswith(f"{path}: "):
            raise
        cause = describe_cause(error)
        raise MienError(f"{path}: damaged, truncated, or not a mien model ({cause})") from error


def load_bundled_detector() -> FaceDetector:
    """Load the bundled `faces` detector.

    Returns:
        The detector, which runs in ONNX Runtime.
    """
    detector = read_onnx(BUNDLED_MODELS["faces"].with_suffix(".onnx"))
    assert isinstance(detector, FaceDetector)
    return detector


def compute_checksum(content: bytes, stored_checksum: str) -> str:
    """Return the CRC-32 of `content` without `stored_checksum`. ONNX itself has no checksum.

    Args:
        content: The serialized model.
        stored_checksum: The checksum text in `content`, whose last occurrence is skipped.

    Returns:
        `crc32:` and eight hexadecimal digits.
    """
    start, view = content.rindex(stored_checksum.encode()), memoryview(content)
    return f"crc32:{zlib.crc32(view[start + len(stored_checksum) :], zlib.crc32(view[:start])):08x}"


def _parse_model(content: bytes, path: Path, device: str) -> InferenceBackend | FaceDetector:
    graph = InferenceSession(content, path, device)
    properties = graph.session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in properties:
        raise MienError(f"{path}: an ONNX file, but not one that `mien export` wrote")
    stored = migrate_metadata(json.loads(properties[METADATA_KEY]), path, is_onnx=True)
    if properties.get(CHECKSUM_KEY) != compute_checksum(content, properties.get(CHECKSUM_KEY, "")):
        raise ValueError("its checksum does not match")
    blobs = {key: b64decode(text) for key, text in properties.items() if key.startswith("mien/")}
    metadata = ModelMetadata.from_dict(stored)
    detector = _parse_detector(stored["detector"], graph, blobs) if stored["detector"] else None
    if detector and metadata.task == DETECTION.name:
        return detector
    specs = [
        _parse_feature_spec(spec, blobs.get(f"mien/centres/{index}"))
        for index, spec in enumerate(stored["features"])
    ]
    feature_shapes = [[sum(spec.length for spec in specs)]] if specs else []
    expected = [list(metadata.preprocessing.shape), *feature_shapes, [len(metadata.classes)]]
    nodes = (*graph.session.get_inputs(), *graph.session.get_outputs())
    if (shapes := [node.shape[1:] for node in nodes]) != expected:
        raise MienError(
            f"{path}: its network's inputs and output have shapes {shapes}, "
            f"but its metadata expects {expected}"
        )
    return InferenceBackend(graph, metadata, specs, detector, device)


def _parse_detector(config: Any, graph: InferenceSession, blobs: dict[str, bytes]) -> FaceDetector:
    min_size = min(config["smallest"], config.get("largest", _MIN_FACE_SIZE))
    if config["model"] not in CANDIDATE_FINDERS or min_size < _MIN_FACE_SIZE:
        raise ValueError(f"its detector has an unknown type or a face size below {_MIN_FACE_SIZE}")
    graphs = {"scan": graph} | {
        key.removeprefix("mien/detector/"): InferenceSession(blob, graph.path, graph.device)
        for key, blob in blobs.items()
        if key.startswith("mien/detector/")
    }
    return FaceDetector(Preprocessing(**config.pop("preprocessing")), config, graphs)


def _parse_feature_spec(stored: dict[str, Any], centers: bytes | None) -> FeatureSpec:
    if stored["kind"] not in (CLIP_EXTRACTORS if centers is None else ["sift"]):
        raise ValueError(f"unknown feature kind {stored['kind']!r}")
    codebook = None if centers is None else np.frombuffer(centers, "<f4").reshape(-1, 128)
    return FeatureSpec(stored["kind"], stored["length"], codebook)
