"""Post-training int8 quantization of an exported graph."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxscript import optimizer

from mien.serialization.onnx_graph import remove_annotations

_MIN_CHANNELS = 8  # a stem is slower in int8, and a detector's output needs more precision
_MIN_MATRIX_SIZE = 2**15  # weights; a smaller matrix gains nothing
_FUSED_OPERATORS = ("Add", "MaxPool", "Relu", "Resize")  # kept in int8 between convolutions


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, names: list[str], batches: Iterable[list[np.ndarray]]) -> None:
        self._feeds = (dict(zip(names, batch, strict=True)) for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize_graph(
    proto: onnx.ModelProto, batches: Iterable[list[np.ndarray]]
) -> onnx.ModelProto | None:
    """Quantize convolutions with calibrated ranges, and large matrix products with dynamic ones.

    Weights get 7 bits per channel, since AVX2's 8-bit products would saturate with 8.

    Args:
        proto: The fp32 graph.
        batches: Typical values of its inputs.

    Returns:
        The quantized graph, or None if no layer is large enough.
    """
    proto = optimizer.optimize(proto, input_size_limit=2**31, output_size_limit=2**31)
    convolutions, products = _select_nodes(proto.graph)
    if not (convolutions or products):
        return None
    options = {"per_channel": True, "reduce_range": True}
    logging.disable(logging.WARNING)  # its advice goes to the root logger
    try:
        with tempfile.TemporaryDirectory() as directory:
            onnx.save(proto, path := Path(directory, "model.onnx"))
            if products:
                quantization.quantize_dynamic(path, path, nodes_to_quantize=products, **options)
            if convolutions:
                reader = _CalibrationReader([node.name for node in proto.graph.input], batches)
                options |= {"activation_type": quantization.QuantType.QUInt8}
                quantization.quantize_static(
                    path, path, reader, nodes_to_quantize=convolutions, **options
                )
            quantized = onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
    remove_annotations(quantized.graph)
    return quantized


def _select_nodes(graph: onnx.GraphProto) -> tuple[list[str], list[str]]:
    """Name the convolutions with the operators that follow them, and the large matrix products."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    convolutions, products, int8_values = [], [], set[str]()
    for node in graph.node:
        shape = shapes.get(node.input[1], []) if len(node.input) > 1 else []
        operands = node.input if node.op_type == "Add" else node.input[:1]
        is_convolution = (
            node.op_type == "Conv" and len(shape) == 4 and min(shape[:2]) >= _MIN_CHANNELS
        )
        if is_convolution or (node.op_type in _FUSED_OPERATORS and int8_values & {*operands}):
            convolutions.append(node.name)
            int8_values.update(node.output)
        elif node.op_type in ("Gemm", "MatMul") and np.prod(shape) >= _MIN_MATRIX_SIZE:
            products += [node.name, f"{node.name}_MatMul"]  # its name after Gemm is split
    return convolutions, products
