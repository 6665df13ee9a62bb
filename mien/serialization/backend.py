"""A loaded classifier in the torch-free form that prediction uses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mien.detection.face_detector import FaceDetector
from mien.detection.scanning import ArrayFunction
from mien.features.specs import FeatureSpec, extract_handcrafted_features
from mien.serialization.metadata import ModelMetadata

_GPU_BATCH_FRAMES = 32


@dataclass(frozen=True)
class InferenceBackend:
    """A classifier whose network runs in either torch or ONNX Runtime.

    Args:
        run_graph: Maps uint8 images, and any features, to calibrated probabilities.
        metadata: Its inputs and outputs.
        feature_specs: The handcrafted features that are computed outside the graph.
        detector: The detector that cropped its training images.
        device: Where the network runs.
    """

    run_graph: ArrayFunction
    metadata: ModelMetadata
    feature_specs: Sequence[FeatureSpec]
    detector: FaceDetector | None
    device: str = "cpu"

    @property
    def batch_size(self) -> int:
        """The size of every batch that the network gets. On a CPU, a larger one is no faster."""
        gpu_batch_size = max(1, _GPU_BATCH_FRAMES // self.metadata.preprocessing.frames)
        return 1 if self.device == "cpu" else gpu_batch_size

    def run_batch(self, samples: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Classify images or clips.

        Libraries choose their kernels by the batch size, which changes the rounding. A short batch
        is therefore padded, so that no result depends on the other samples.

        Args:
            samples: Any number of uint8 arrays of the shape in `metadata.preprocessing`.

        Returns:
            For each sample, the calibrated probability of each class.
        """
        outputs, batch_size = list[np.ndarray](), self.batch_size
        for start in range(0, len(samples), batch_size):
            batch = samples[start : start + batch_size]
            outputs.extend(self.run_graph(*self.create_inputs(batch))[: len(batch)])
        return outputs

    def create_inputs(self, samples: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the graph's inputs for at most `batch_size` `samples`, padded to that size."""
        inputs, specs = [list(samples)], self.feature_specs
        if specs:
            inputs.append([extract_handcrafted_features(specs, pixels) for pixels in samples])
        return [np.array(rows + rows[-1:] * (self.batch_size - len(rows))) for rows in inputs]
