"""Running an ONNX graph that may come from an untrusted file."""

from pathlib import Path

import numpy as np
import onnxruntime

from mien.errors import MienError, describe_cause

EXTERNAL_DATA_KEY = b"location"  # ONNX's only key for external files, stored verbatim by protobuf
_CUDA_PROVIDER = "CUDAExecutionProvider"


class InferenceSession:
    """A single-threaded ONNX Runtime session, so that several calls can run in parallel.

    Args:
        content: The serialized graph.
        path: The file that error messages name.
        device: `cpu`, `cuda` or `cuda:N`.

    Raises:
        MienError: If the graph refers to external files, or fails when called.
    """

    def __init__(self, content: bytes, path: Path, device: str = "cpu") -> None:
        if EXTERNAL_DATA_KEY in content:
            raise MienError(f"{path}: refers to other files, which mien never reads")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # its errors are raised as well as logged
        options.enable_mem_pattern = False  # it would keep an allocation plan per input size
        self.path, self.device = path, device
        providers: list[object] = ["CPUExecutionProvider"]
        if device != "cpu" and _CUDA_PROVIDER in onnxruntime.get_available_providers():
            providers.insert(0, (_CUDA_PROVIDER, {"device_id": device.partition(":")[2] or "0"}))
        self.session = onnxruntime.InferenceSession(content, options, providers)
        if device != "cpu" and _CUDA_PROVIDER not in self.session.get_providers():
            advice = "install onnxruntime-gpu, or predict with the checkpoint"
            raise MienError(f"{path}: ONNX Runtime cannot use {device}; {advice}")
        self._is_unbatched = self.session.get_inputs()[0].shape[0] == 1
        self._input_names = [node.name for node in self.session.get_inputs()]

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        """Run the graph on `arrays`, one per input, and return its first output."""
        if self._is_unbatched and len(arrays[0]) > 1:  # detectors before export format 4
            return np.concatenate([self(image[None]) for image in arrays[0]])
        try:
            return self.session.run(None, dict(zip(self._input_names, arrays, strict=True)))[0]
        except Exception as error:  # ONNX Runtime's errors have no other common base class
            raise MienError(f"{self.path}: inference failed ({describe_cause(error)})") from error
