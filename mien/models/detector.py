"""The base class of face detection networks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mien.detection.face_detector import FaceDetector
from mien.io.images import Preprocessing
from mien.models.layers import wrap_for_arrays
from mien.models.network import Network


class GraphSpec(NamedTuple):
    """An exportable network function, as `mien.detection.scanning` calls it.

    Attributes:
        run: The function, which takes the inputs in order.
        inputs: The input shapes by name. A string names a dynamic dimension.
    """

    function: Callable[..., Tensor]
    input_shapes: dict[str, tuple[int | str, ...]]


class DetectorNetwork(Network):
    """Base class of networks that predict face boxes.

    Images are downscaled to at most `preprocessing.size` pixels along their longer edge.

    Attributes:
        threshold: The minimum score of a detection.
        gate: The minimum score that passes an earlier stage of a cascade.
        gates: The candidate values of `gate`, selected on validation data.
    """

    class_layers = ()
    threshold: Tensor
    gate: Tensor
    gate_candidates: tuple[float, ...] = (0.0,)

    def __init__(self, preprocessing: Preprocessing, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.preprocessing = preprocessing
        self.register_buffer("threshold", torch.tensor(0.5))
        self.register_buffer("gate", torch.tensor(self.gate_candidates[0]))

    def get_graph_specs(self) -> dict[str, GraphSpec]:
        """Return the functions that detection calls, by name."""
        raise NotImplementedError

    def create_face_detector(self) -> FaceDetector:
        """Return a `FaceDetector` that runs this network with its current thresholds."""
        thresholds = {"threshold": float(self.threshold), "gate": float(self.gate)}
        config, specs = {"model": self.name, **self.arguments, **thresholds}, self.get_graph_specs()
        graphs = {name: wrap_for_arrays(spec.function, self.device) for name, spec in specs.items()}
        return FaceDetector(self.preprocessing, config, graphs)

    def detect(self, image: Image.Image, min_score: float | None = None) -> np.ndarray:
        """Detect faces in a single scan.

        Args:
            image: The image, at any size.
            min_score: The minimum score of a detection; `threshold` by default.

        Returns:
            Rows of (x1, y1, x2, y2, score), highest score first.
        """
        return self.create_face_detector().detect(image, min_score)


def center_pixels(images: Tensor) -> Tensor:
    """Map values from 0 to 255 to approximately -1 to 1."""
    return (images - 127.5) / 128


def compute_cell_positions(maps: Tensor, stride: int) -> Tensor:
    """Compute the image coordinates of each feature map cell.

    Args:
        maps: Feature maps of shape (batch, channels, height, width).
        stride: The distance between adjacent cells, in image pixels.

    Returns:
        (x, y) pairs of shape (height * width, 2), in row-major order.
    """
    y, x = (torch.arange(size, device=maps.device) for size in maps.shape[2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).flatten(0, 1).float() * stride
