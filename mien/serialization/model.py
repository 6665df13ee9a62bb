"""A network with its metadata, as a checkpoint stores it."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mien.data.leakage import TrainingRecord
from mien.detection.cropping import FaceCropper
from mien.errors import MienError, describe_cause
from mien.features.descriptors import EMBEDDING_SIZE
from mien.io.images import Preprocessing
from mien.models.detector import DetectorNetwork
from mien.models.network import Network, Weights
from mien.models.parameter_limit import limit_parameter_count
from mien.models.registry import create_network
from mien.pretrained import BUNDLED_MODELS
from mien.serialization.checkpoint_file import read_checkpoint, write_checkpoint
from mien.serialization.metadata import ModelMetadata
from mien.serialization.migrations import CHECKPOINT_FORMAT, migrate_metadata
from mien.serialization.paths import (
    BEST_CHECKPOINT_NAME,
    FROZEN_CHECKPOINT_NAME,
    SHARED_BACKBONE_NAME,
)

_MALFORMED_ERRORS = (KeyError, TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError)
_DETECTOR_KEY = "detector"  # among the frozen weights
_PREFIX = "network."  # as in a LightningModule's state_dict, so that last.ckpt is a model file too


@dataclass(frozen=True)
class Model:
    """A trained or untrained model.

    Args:
        network: The torch module.
        metadata: Its inputs and outputs.
        training_record: The data and the weights that it has learned from.
        detector: The face detector that cropped its training images.
        hyperparameters: The plain constructor arguments of its LightningModule.
    """

    network: Network
    metadata: ModelMetadata
    training_record: TrainingRecord
    detector: DetectorNetwork | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def cropper(self) -> FaceCropper | None:
        """The cropping that its training images went through."""
        return FaceCropper(self.detector, self.metadata.margin or 0.0) if self.detector else None

    def replace_cropper(self, cropper: FaceCropper | None) -> Self:
        """Return this model with another face detector and margin, or with none.

        Args:
            cropper: The new cropper, or None to disable cropping.

        Returns:
            A copy that shares the network.
        """
        metadata = replace(self.metadata, margin=cropper.margin if cropper else None)
        return replace(self, metadata=metadata, detector=cropper.detector if cropper else None)

    def get_frozen_weights(self) -> dict[str, Weights]:
        """Return by name the weights that training does not change, including the detector's.

        Returns:
            A state_dict for each frozen module.
        """
        weights = self.network.get_frozen_weights()
        return weights | {_DETECTOR_KEY: self.detector.state_dict()} if self.detector else weights

    def predict_probabilities(self, images: Tensor, features: Tensor) -> Tensor:
        """Return calibrated probabilities for the inputs of `Network.forward`.

        Args:
            images: Float images, shaped (batch, channels, height, width).
            features: Handcrafted features, with a row per image.

        Returns:
            The probabilities, shaped (batch, classes).
        """
        uncalibrated = self.network.predict_probabilities(images, features)
        return self.network.output_head.calibrate(uncalibrated, self.metadata.temperature)

    def predict_from_pixels(self, pixels: Tensor, features: Tensor | None = None) -> Tensor:
        """Return calibrated probabilities for uint8 `pixels` (batch, height, width, channels).

        Args:
            pixels: The preprocessed images.
            features: Handcrafted features, if the network takes any.

        Returns:
            The probabilities, shaped (batch, classes).
        """
        images = pixels.permute(0, 3, 1, 2).float()
        if features is None:
            features = images.new_zeros(pixels.shape[0], 0)
        return self.predict_probabilities(images, features)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of its checkpoint, except for the weights.

        Returns:
            Tensors and plain values, by stored key.
        """
        record, cropping = self.training_record, None
        if self.detector:
            cropping = self.detector.spec | {"preprocessing": asdict(self.detector.preprocessing)}
        return {
            "format": CHECKPOINT_FORMAT,
            "pytorch-lightning_version": version("pytorch-lightning"),
            **self.network.spec,
            **self.metadata.to_dict(),
            "hyper_parameters": self.hyperparameters,
            "trained_on": torch.tensor(record.digests),
            "trained_embeddings": torch.tensor(record.embeddings),
            "fingerprint": record.fingerprint,
            "origin": list(record.weight_hashes),
            "cropping": cropping,
        }

    def save(self, path: Path, *, include_frozen: bool = True, is_fold: bool = False) -> None:
        """Write a checkpoint. Without `include_frozen`, it needs the file of `save_frozen`.

        Args:
            path: The file to write.
            include_frozen: Whether to store the frozen weights too.
            is_fold: Whether to omit a frozen backbone, which `save_frozen` has shared.
        """
        weights = {_PREFIX + name: value.cpu() for name, value in self.network.state_dict().items()}
        for name in [key.removesuffix("_orig") for key in weights if key.endswith("_orig")]:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")  # pruned
        frozen = self._select_own_weights(is_fold) if include_frozen else {}
        write_checkpoint({**self.to_dict(), "state_dict": weights, "frozen": frozen}, path)

    def _select_own_weights(self, is_fold: bool) -> dict[str, Weights]:
        items = self.get_frozen_weights().items()
        return {name: weights for name, weights in items if not is_fold or name == _DETECTOR_KEY}

    def save_frozen(self, directory: Path, *, is_fold: bool = False) -> None:
        """Write any frozen weights into `directory`, for the checkpoints of all epochs to share.

        Args:
            directory: The run directory.
            is_fold: Whether a backbone goes into the parent directory, for all folds to share.
        """
        for name, weights in self.network.get_frozen_weights().items() if is_fold else ():
            if not (path := directory.with_name(SHARED_BACKBONE_NAME.format(name))).exists():
                write_checkpoint({"format": CHECKPOINT_FORMAT, "frozen": {name: weights}}, path)
        if self.get_frozen_weights():
            checkpoint = {"format": CHECKPOINT_FORMAT, "frozen": self._select_own_weights(is_fold)}
            write_checkpoint(checkpoint, directory / FROZEN_CHECKPOINT_NAME)

    @classmethod
    def load(cls, path: Path, *, mmap: bool = False) -> Self:
        """Load the checkpoint at `path`. See `read_checkpoint` and `from_checkpoint`.

        Args:
            path: A checkpoint of any format.
            mmap: Whether to leave the tensors on disk.

        Returns:
            The model, in evaluation mode.
        """
        return cls.from_checkpoint(read_checkpoint(path, mmap=mmap), path)

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        """Rebuild a model, in evaluation mode.

        Args:
            checkpoint: The content of a checkpoint of any format.
            path: Its file, beside which any frozen weights are looked for.

        Returns:
            The model.

        Raises:
            MienError: If the weights and the metadata do not match, or the network is unknown.
        """
        try:
            return cls._parse(migrate_metadata(checkpoint, path, is_onnx=False), path)
        except MienError as error:
            raise MienError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error
        except _MALFORMED_ERRORS as error:
            raise MienError(f"{path}: invalid checkpoint ({describe_cause(error)})") from error

    @classmethod
    def _parse(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        metadata, detector = ModelMetadata.from_dict(checkpoint), None
        weights = {
            name.removeprefix(_PREFIX): value.float() if value.is_floating_point() else value
            for name, value in checkpoint["state_dict"].items()
            if name.startswith(_PREFIX)
        }
        network = _load_network(checkpoint, len(metadata.classes), weights)
        network.load_frozen_weights(lambda name: _find_frozen_weights(name, checkpoint, path))
        if spec := checkpoint["cropping"]:
            detector = _load_network(spec, 1, _find_frozen_weights(_DETECTOR_KEY, checkpoint, path))
            if not isinstance(detector, DetectorNetwork):
                raise TypeError(f"its cropping network {detector.name} is not a detector")
            detector.to_channels_last()
        digests, embeddings = checkpoint["trained_on"].numpy(), _read_embeddings(checkpoint, path)
        fingerprint, weight_hashes = checkpoint["fingerprint"], checkpoint["origin"]
        record = TrainingRecord(digests, embeddings, fingerprint, weight_hashes)
        return cls(network, metadata, record, detector, dict(checkpoint["hyper_parameters"]))


def load_detector(path: Path) -> DetectorNetwork:
    """Load the network of a detector's checkpoint.

    Args:
        path: The checkpoint.

    Returns:
        The network, in channels-last memory format.

    Raises:
        MienError: If `path` holds another kind of model.
    """
    if not isinstance(network := Model.load(path).network, DetectorNetwork):
        raise MienError(f"{path}: not a detector, but a {network.name} model")
    return network.to_channels_last()


def _read_embeddings(checkpoint: dict[str, Any], path: Path) -> np.ndarray:
    if checkpoint["trained_embeddings"] is not None:
        return checkpoint["trained_embeddings"].numpy().reshape(-1, EMBEDDING_SIZE)
    if path == BUNDLED_MODELS["ferplus"]:  # a separate file, since runs store the checkpoint's hash
        return np.load(path.with_suffix(".npy"))
    return np.zeros((0, EMBEDDING_SIZE), np.int8)


def _load_network(spec: dict[str, Any], class_count: int, weights: Weights) -> Any:
    # The meta device allocates nothing that the stored tensors will replace.
    with torch.device("meta"), limit_parameter_count(weights.values()):
        network = create_network(spec, class_count, Preprocessing(**spec["preprocessing"]))
    for key, tensor in network.state_dict().items():
        shape, expected = tuple(weights.get(key, tensor).shape), tuple(tensor.shape)
        if shape != expected:
            raise MienError(f"state_dict key '{key}' has shape {shape}, expected {expected}")
    network.load_state_dict(weights, assign=True)
    return network.eval()


def _find_frozen_weights(name: str, checkpoint: dict[str, Any], path: Path) -> Weights:
    """An epoch's checkpoint leaves them to frozen.ckpt during training, and then to best.ckpt.

    A fold leaves a backbone to a shared file during cross-validation, and then to the pooled model.
    """
    paths = [path.with_name(FROZEN_CHECKPOINT_NAME), path.with_name(BEST_CHECKPOINT_NAME)]
    if name != _DETECTOR_KEY and name.isalnum():  # a digest, which identifies the weights anywhere
        parent = path.resolve().parent.parent
        paths += [parent / SHARED_BACKBONE_NAME.format(name), parent / BEST_CHECKPOINT_NAME]
    sources = (read_checkpoint(file, mmap=True) for file in paths if file.is_file())
    for source in chain([checkpoint], sources):
        if name in source.get("frozen", {}):
            return {key: value.detach() for key, value in source["frozen"][name].items()}
    raise MienError(
        "its frozen backbone or detector is in another file of its run directory; use it from there"
    )
