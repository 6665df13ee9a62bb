"""Transfer learning: initializing a model with another model's weights."""

from pathlib import Path
from typing import Any

from mien.data.vocabulary import match_class
from mien.errors import MienError
from mien.io.cache import hash_file
from mien.models.network import Network
from mien.serialization.model import Model
from mien.serialization.paths import resolve_checkpoint


def hash_weight_sources(config: dict[str, Any]) -> list[str]:
    """Return the hashes of the files that a run with this resolved `config` takes weights from.

    Args:
        config: A run's complete settings.

    Returns:
        The hashes of `init_from`, `model.weights` and `data.detector`, where they are files.
    """
    names = (config["init_from"], config["model"].get("weights"), config["data"].get("detector"))
    paths = (resolve_checkpoint(Path(name)) for name in names if name not in (None, "auto", "none"))
    return [hash_file(path) for path in paths if path.is_file()]


def transfer_weights(network: Network, classes: list[str], source: Model, path: object) -> None:
    """Copy the weights of `source` into `network`, matching per-class rows by class name.

    Args:
        network: The new network.
        classes: Its class names. The rows of classes that `source` lacks keep their values.
        source: The trained model.
        path: The file of `source`, for error messages.

    Raises:
        MienError: If the architectures differ.
    """
    target = network.get_transfer_target(source.network)
    if source.network.name == "ensemble":
        raise MienError(f"{path}: is an ensemble; start from one of its members or folds")
    if source.network.name != target.name:
        raise MienError(f"{path}: its model is {source.network.name}, not {network.name}")
    # A pretrained body comes with the new network, since only one of the two may be training it.
    target_weights, source_weights = (
        {key: value for key, value in module.state_dict().items() if not key.startswith("body.")}
        for module in (target, source.network)
    )
    source_classes = source.metadata.classes
    class_prefixes = tuple(f"{name}." for name in target.class_layers)
    for key in sorted(target_weights.keys() | source_weights.keys()):
        is_per_class = f"{key}.".startswith(class_prefixes)
        actual, expected = (
            tuple(weights[key].shape[1 if is_per_class else 0 :]) if key in weights else None
            for weights in (source_weights, target_weights)
        )
        if actual != expected:
            raise MienError(
                f"{path}: its network differs from this config's: state_dict key '{key}' has "
                f"shape {actual}, expected {expected}"
            )
        if not is_per_class:
            target_weights[key].copy_(source_weights[key])
            continue
        for index, name in enumerate(classes):
            if match := match_class(name, source_classes):
                target_weights[key][index] = source_weights[key][source_classes.index(match)]
