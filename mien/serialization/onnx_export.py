"""Writing a model as one ONNX file, which `onnx_file` reads."""

import json
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from mien.data.synthetic import draw_face
from mien.detection.face_detector import FaceDetector
from mien.detection.scanning import pad_to_stride
from mien.errors import MienError, describe_cause
from mien.io.files import open_atomic
from mien.io.onnx_session import EXTERNAL_DATA_KEY
from mien.models.detector import DetectorNetwork, GraphSpec
from mien.serialization.backend import InferenceBackend
from mien.serialization.migrations import ONNX_FORMAT
from mien.serialization.model import Model
from mien.serialization.onnx_file import CHECKSUM_KEY, METADATA_KEY, compute_checksum, parse_onnx
from mien.serialization.onnx_graph import export_graph
from mien.serialization.torch_inference import convert_for_inference, load_for_prediction

_MAX_WEIGHT_BYTES = 2**31 - 2**26  # protobuf holds 2 GiB
_TOLERANCE = 1e-3
_PLACEHOLDER_CHECKSUM = "crc32:00000000"


def export_model(
    checkpoint_path: Path, output_path: Path, calibration_samples: Sequence[np.ndarray] = ()
) -> list[InferenceBackend | FaceDetector]:
    """Export a checkpoint. The file appears only after the fp32 outputs have matched its own.

    Args:
        checkpoint_path: The checkpoint to read.
        output_path: The ONNX file to write.
        calibration_samples: Preprocessed images. If there are any, the file is quantized to int8.

    Returns:
        The exported model in fp32, and then in int8 if it was quantized.

    Raises:
        MienError: If the network is too large or cannot be exported faithfully.
    """
    model = load_for_prediction(checkpoint_path)
    reference = convert_for_inference(model)
    if sum(value.nbytes for value in model.network.state_dict().values()) > _MAX_WEIGHT_BYTES:
        raise MienError(f"{checkpoint_path}: an ONNX file holds at most 2 GB; export one member")
    try:
        proto, properties = _create_proto(model, reference)
    except torch.onnx.OnnxExporterError as error:
        cause = describe_cause(error.__cause__ or error)
        raise MienError(f"{checkpoint_path}: torch cannot export it as ONNX ({cause})") from error
    content = _serialize_model(proto, properties)
    exported = [parse_onnx(content, output_path)]
    if not (difference := _measure_difference(reference, exported[0])) <= _TOLERANCE:
        raise MienError(
            f"{checkpoint_path}: the exported outputs differ by {difference:.2g}, expected at "
            f"most {_TOLERANCE}, so no file is written"
        )
    if len(calibration_samples):
        from mien.serialization.quantization import quantize_graph

        batches = (_create_inputs(reference, sample) for sample in calibration_samples)
        if (quantized := quantize_graph(proto, batches)) is None:
            raise MienError(f"{checkpoint_path}: none of its layers would gain from --int8")
        content = _serialize_model(quantized, properties)
        exported.append(parse_onnx(content, output_path))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(output_path) as file:
        file.write(content)
    return exported


def _serialize_model(proto: onnx.ModelProto, properties: dict[str, str]) -> bytes:
    onnx.helper.set_model_props(proto, properties | {CHECKSUM_KEY: _PLACEHOLDER_CHECKSUM})
    content = proto.SerializeToString()
    head, _, tail = content.rpartition(_PLACEHOLDER_CHECKSUM.encode())
    return b"".join([head, compute_checksum(content, _PLACEHOLDER_CHECKSUM).encode(), tail])


def _create_inputs(model: InferenceBackend | FaceDetector, pixels: np.ndarray) -> list[np.ndarray]:
    if isinstance(model, FaceDetector):
        return [pad_to_stride(pixels[None])]
    return model.create_inputs([pixels])


def _create_proto(
    model: Model, reference: InferenceBackend | FaceDetector
) -> tuple[onnx.ModelProto, dict[str, str]]:
    network = model.network
    stored = {"format": ONNX_FORMAT, "model": network.name, "test_view": network.test_view}
    stored |= model.metadata.to_dict() | {"detector": None}
    graphs, blobs = {}, {}
    if isinstance(detector := model.detector or network, DetectorNetwork):
        config = detector.create_face_detector().config
        stored["detector"] = {**config, "preprocessing": asdict(detector.preprocessing)}
        for name, graph_spec in detector.get_graph_specs().items():
            graphs[name] = export_graph(detector, graph_spec, "boxes")
    if isinstance(reference, InferenceBackend):
        specs = reference.feature_specs
        shapes: dict[str, Any] = {"pictures": ("batch", *model.metadata.preprocessing.shape)}
        if specs:
            shapes["features"] = ("batch", sum(spec.length for spec in specs))
        graph_spec = GraphSpec(model.predict_from_pixels, shapes)
        proto = export_graph(network, graph_spec, "probabilities", torch.uint8)
        stored["features"] = [{"kind": spec.kind, "length": spec.length} for spec in specs]
        for index, spec in enumerate(specs):
            if spec.codebook is not None:
                blobs[f"centres/{index}"] = spec.codebook.astype("<f4").tobytes()
    else:
        proto = graphs.pop("scan")
    blobs |= {f"detector/{name}": graph.SerializeToString() for name, graph in graphs.items()}
    properties = {f"{METADATA_KEY}/{key}": b64encode(blob).decode() for key, blob in blobs.items()}
    # A class name could contain the key that marks a reference to another file.
    text = json.dumps(stored).replace(EXTERNAL_DATA_KEY.decode(), "loc\\u0061tion")
    return proto, properties | {METADATA_KEY: text}


def _measure_difference(reference: InferenceBackend | FaceDetector, exported: Any) -> float:
    """Return the largest difference between the two models' outputs on a synthetic face."""
    models: tuple[Any, Any] = reference, exported
    if isinstance(reference, InferenceBackend):
        preprocessing = reference.metadata.preprocessing
        frames = (draw_face(0, "happiness", index, 128) for index in range(preprocessing.frames))
        pixels = np.concatenate(list(map(preprocessing, frames)))
        expected, actual = (model.run_batch([pixels])[0] for model in models)
    else:
        face = draw_face(0, "happiness", 0, 128)
        ungated = (model.replace_config(gate=0) for model in models)
        expected, actual = (model.detect(face, 0)[:, 4].max(initial=0) for model in ungated)
    return float((np.abs(expected - actual) / np.maximum(1, np.abs(expected))).max())
