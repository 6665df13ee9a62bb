"""Creating the model of a LightningModule for its training data."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mien.data.leakage import TrainingRecord, check_data_leakage
from mien.data.prepared import PreparedDataset
from mien.datamodules import ImageDataModule
from mien.detection.framing import FER2013_FACE_FRACTION, Framing, measure_face_fraction
from mien.errors import MienError, describe_cause
from mien.io.images import convert_to_image, read_upright_size
from mien.models.network import Network, is_plain_value
from mien.models.output_heads import create_output_head
from mien.models.registry import (
    BUILTIN_NETWORKS,
    NetworkAdapter,
    create_network,
    materialize_lazy_layers,
)
from mien.serialization.metadata import ModelMetadata
from mien.serialization.model import Model
from mien.serialization.onnx_file import load_bundled_detector
from mien.serialization.transfer import transfer_weights

if TYPE_CHECKING:
    from mien.lightning_modules.base import BaseModule

_FRAMING_SAMPLE_COUNT = 31


def create_model(
    module: "BaseModule", datamodule: ImageDataModule, source: Model | None, source_name: object
) -> Model:
    """Create and initialize the network of a module, for `BaseModule.build`.

    Args:
        module: The module.
        datamodule: The training data.
        source: A trained model to take the weights from.
        source_name: Its name in error messages.

    Returns:
        The model.

    Raises:
        MienError: If the network is invalid, or `source` does not suit it or would leak.
    """
    data = datamodule.data
    metadata = ModelMetadata(
        datamodule.task.name,
        data.table.classes,
        datamodule.source.preprocessing,
        scenes=datamodule.has_scenes,
        duration=data.median_duration,
        framing=measure_framing(datamodule),
    )
    record = TrainingRecord.from_dataset(data, has_embeddings=not metadata.takes_clips)
    if source:
        check_transfer_leakage(datamodule, data, source, source_name)
        module.configure_from_source(source, source_name)
    module.configure_from_datamodule(datamodule)
    stored = (item for item in module.hparams.items() if item[0] in module.stored_argument_names)
    hyperparameters = {name: value for name, value in stored if is_plain_value(value)}
    network: Any = module.create_network(len(metadata.classes), metadata.preprocessing)
    if type(network) not in BUILTIN_NETWORKS.values():
        network = _adapt_user_network(network, type(module).__name__, hyperparameters, metadata)
    module.task = datamodule.task
    train_targets = module.task.encode_targets(data.get_samples("train"), metadata.classes)
    network.output_head = create_output_head(metadata.task, metadata.classes, train_targets)
    if source:
        transfer_weights(network, metadata.classes, source, source_name)
        record = record.merge(source.training_record)
    else:
        module.initialize_network(network, data)
    model = Model(network, metadata, record, hyperparameters=hyperparameters)
    return model.replace_cropper(datamodule.source.cropper)


def check_transfer_leakage(
    datamodule: ImageDataModule, data: PreparedDataset, source: Model, source_name: object
) -> None:
    """Check a model that weights are transferred from for data leakage.

    Args:
        datamodule: The data's options.
        data: The dataset, split as for the new run.
        source: The trained model.
        source_name: Its name in error messages.

    Raises:
        MienError: If `source` was trained on the validation or test split of `data`.
    """
    record, match_altered = source.training_record, datamodule.source.finds_related_images
    for split in ("val", "test"):
        check_data_leakage(data, split, record, source_name, match_altered=match_altered)


def measure_framing(datamodule: ImageDataModule) -> Framing | None:
    """Measure the framing of some training images.

    Args:
        datamodule: The training data.

    Returns:
        The framing, or None if prediction ignores it.
    """
    if datamodule.source.cropper or datamodule.has_scenes or datamodule.modality != "images":
        return None
    data = datamodule.data
    indices = data.get_indices("train")
    indices = np.unique(indices[np.linspace(0, len(indices) - 1, _FRAMING_SAMPLE_COUNT, dtype=int)])
    sizes = {
        read_upright_size(image) if isinstance(image, Path) else image.shape[1::-1]
        for image in (data.table.samples[index].image for index in indices)
    }
    face_fraction = FER2013_FACE_FRACTION
    if data.table.framing != "tight":
        images = map(convert_to_image, data.decoded.pixels[indices])
        face_fraction = measure_face_fraction(images, load_bundled_detector())
    return Framing(face_fraction, sizes.pop() if len(sizes) == 1 else None)


def _adapt_user_network(
    network: Any, module_name: str, hyperparameters: dict[str, Any], metadata: ModelMetadata
) -> Network:
    """Check before training that a checkpoint will suffice to create the network again."""
    class_count, preprocessing = len(metadata.classes), metadata.preprocessing
    if not isinstance(network, Network):
        network = NetworkAdapter(network, class_count)
    materialize_lazy_layers(network, preprocessing)
    if "name" not in vars(network):  # not from the registry, so its module stands in as its factory
        network.name, network.arguments = module_name, hyperparameters
    with torch.random.fork_rng(devices=[]):
        is_plain = is_plain_value(network.arguments)
        copy = create_network(network.spec, class_count, preprocessing) if is_plain else None
        if not copy or repr(copy) != repr(network):
            raise MienError(
                f"network {network.name} cannot be created again from {network.arguments}; its "
                "options must be numbers, strings, or lists and dicts of those"
            )
        copy.load_state_dict(network.state_dict())
        images = 255 * torch.rand(2, *preprocessing.shape).permute(0, 3, 1, 2)
        logits = _compute_checked_logits(network, images, class_count)
        loaded_logits = _compute_checked_logits(copy, images, class_count)
    if not torch.allclose(logits, loaded_logits, atol=1e-5, equal_nan=True):
        raise MienError(
            f"network {network.name} gives other outputs once saved and loaded; register its "
            "tensors as parameters or buffers, and use no randomness in evaluation mode"
        )
    return network


@torch.no_grad()
def _compute_checked_logits(network: Network, images: Tensor, class_count: int) -> Tensor:
    """Run `network` in evaluation mode on two images.

    Raises:
        MienError: If it fails, or does not return one logit per class.
    """
    try:
        logits = network.eval()(images, torch.zeros(2, network.feature_count))
    except RuntimeError as error:
        raise MienError(
            f"network {network.name} fails on images of shape {tuple(images.shape)}; check "
            f"data.size and data.grey ({describe_cause(error)})"
        ) from error
    if not isinstance(logits, Tensor) or logits.shape != (2, class_count):
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
        raise MienError(
            f"network {network.name} returns {actual} for 2 images, expected "
            f"logits of shape {(2, class_count)}"
        )
    return logits
