"""Tracing a torch function into a compact ONNX graph."""

import logging
import warnings
from collections.abc import Callable

import numpy as np
import onnx
import torch
import torchvision  # noqa: F401 - the exporter translates roi_align only if this is imported
from onnx import numpy_helper
from onnxscript import optimizer
from torch import Tensor, nn

from mien.models.detector import GraphSpec

_EXAMPLE_SIZES = {"batch": 2, "height": 160, "width": 192, "windows": 3}


class _FunctionModule(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.owner, self.function = owner, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def export_graph(
    owner: nn.Module, spec: GraphSpec, output_name: str, image_dtype: torch.dtype = torch.float32
) -> onnx.ModelProto:
    """Export one function of a network.

    Args:
        owner: The module that holds the function's weights.
        spec: The function and its input shapes.
        output_name: The name of the graph's output.
        image_dtype: The type of the first input.

    Returns:
        The graph, without stack traces or file paths.
    """
    function, shapes = spec
    images, *other_inputs = (
        torch.ones([_EXAMPLE_SIZES.get(str(size)) or int(size) for size in shape])
        for shape in shapes.values()
    )
    dynamic_axes = tuple(
        {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        for shape in shapes.values()
    )
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for layer in owner.modules():
        if isinstance(layer, nn.Conv3d) and layer.bias is None:  # the exporter's has a wrong shape
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _FunctionModule(owner.to(memory_format=torch.contiguous_format), function).eval(),
            (images.to(image_dtype), *other_inputs),
            input_names=list(shapes),
            output_names=[output_name],
            dynamic_shapes=(dynamic_axes,),
            optimize=False,  # folded batch norms would not fit in fp16; loading folds them
            verbose=False,
        )
    assert program is not None
    optimizer.inline(program.model)
    optimizer.fold_constants(program.model, input_size_limit=64)
    optimizer.remove_unused_nodes(program.model)
    remove_annotations((proto := program.model_proto).graph)
    _compress_weights(proto.graph)
    return proto


def remove_annotations(graph: onnx.GraphProto) -> None:
    """Delete the inferred shapes of `graph`, and its stack traces with their file paths."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del item.metadata_props[:]
    del graph.value_info[:]


def _compress_weights(graph: onnx.GraphProto) -> None:
    """Store in fp16 the weights that it represents exactly, as those of the bundled models."""
    for tensor in graph.initializer:
        if tensor.data_type == tensor.FLOAT and len(tensor.dims) > 1:
            values, name = numpy_helper.to_array(tensor), tensor.name
            with np.errstate(over="ignore"):
                half = values.astype(np.float16)
            if np.array_equal(half, values):
                tensor.CopyFrom(numpy_helper.from_array(half, f"{name}.half"))
                cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=tensor.FLOAT)
                graph.node.insert(0, cast)
