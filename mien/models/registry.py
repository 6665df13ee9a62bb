"""The networks that a model file can name. A file holds a registry name, never an import path."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mien.errors import MienError
from mien.io.images import Preprocessing
from mien.models.architectures import (
    cnn_sift,
    dbn,
    dense,
    elrcn,
    googlenet,
    ic_gan,
    ma_lstm,
    pretrained,
    residual,
    smtcnn,
    stc_nlstm,
    svm,
)
from mien.models.architectures.ensemble import Ensemble
from mien.models.network import Network, is_plain_value
from mien.models.output_heads import parse_output_head

BUILTIN_NETWORKS: dict[str, Callable[..., Network]] = {
    network.name: network
    for network in (
        *(cnn_sift.CnnSiftNetwork, pretrained.PretrainedNetwork, residual.ResidualNetwork),
        *(ma_lstm.MaLstmNetwork, svm.TopSvm, elrcn.Elrcn, stc_nlstm.StcNlstm),
        *(ic_gan.IcGanNetwork, ic_gan.EncoderNetwork, dbn.Dbn, googlenet.GoogLeNet),
        *(smtcnn.Smtcnn, dense.DenseDetector),
    )
}
USER_NETWORKS: dict[str, Callable[..., nn.Module]] = {}


class NetworkAdapter(Network):
    """Wraps a module that maps images to logits.

    The module receives floats from 0 to 1, shaped (batch, channels, height, width), or
    (batch, channels, frames, height, width) for clips.

    Args:
        module: The user's module.
        class_count: The number of logits that it must return.
    """

    def __init__(self, module: nn.Module, class_count: int) -> None:
        super().__init__()
        self.module = module
        self.class_layers = tuple(
            f"module.{name}".rstrip(".")
            for name, layer in module.named_modules()
            if getattr(layer, "out_features", getattr(layer, "out_channels", 0)) == class_count
        )[-1:]

    def to_channels_last(self) -> "NetworkAdapter":
        return self  # the user's code may call `view`, which needs the default memory format

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        if images.shape[2] > images.shape[3]:
            images = images.unflatten(2, (-1, images.shape[3]))
        return self.module(images.clone(memory_format=torch.contiguous_format) / 255)


def register_network[F: Callable[..., nn.Module]](factory: F, name: str | None = None) -> F:
    """Let `model.network` and model files name a network of yours. It also works as a decorator.

    Args:
        factory: An `nn.Module` subclass, or a function that returns a module. It receives its
            `init_args`, and whichever of `class_count` or `num_classes`, `in_channels` or
            `in_chans`, and `preprocessing` its signature has.
        name: The registry name; by default `factory.__name__`.

    Returns:
        `factory`.

    Raises:
        MienError: If a built-in network has that name.
    """
    name = name or factory.__name__
    if name in (*BUILTIN_NETWORKS, Ensemble.name):
        raise MienError(f"register_network: '{name}' is a built-in network; choose another name")
    USER_NETWORKS[name] = factory
    return factory


def create_network(spec: dict[str, Any], class_count: int, preprocessing: Preprocessing) -> Network:
    """Invert `Network.spec`.

    Args:
        spec: The network's registry name, constructor arguments and test view.
        class_count: The number of outputs.
        preprocessing: The size and channels of its input.

    Returns:
        The network, with newly initialized weights.

    Raises:
        MienError: If the name is not registered.
    """
    name, arguments = spec["model"], spec["arguments"]
    network: Network
    if name == Ensemble.name:
        members = arguments["members"]
        network = Ensemble([create_network(item, class_count, preprocessing) for item in members])
    elif name in BUILTIN_NETWORKS:
        network = BUILTIN_NETWORKS[name](class_count, preprocessing, **arguments)
    elif name in USER_NETWORKS:
        network = _create_user_network(name, arguments, class_count, preprocessing)
    else:
        raise MienError(
            f"no network called {name!r} is registered; if it is yours, pass its class to "
            f"mien.register_network, or add --allow_import YOUR_MODULE.{name}"
        )
    network.test_view = spec.get("test_view", "plain")
    network.output_head = parse_output_head(spec.get("output_head"))
    return network


def _create_user_network(
    name: str, arguments: dict[str, Any], class_count: int, preprocessing: Preprocessing
) -> Network:
    factory, channel_count = USER_NETWORKS[name], preprocessing.shape[2]
    parameters = inspect.signature(factory).parameters
    offered: dict[str, Any] = {"class_count": class_count, "num_classes": class_count}
    accepted, kinds = set(parameters), {parameter.kind for parameter in parameters.values()}
    if inspect.Parameter.VAR_KEYWORD in kinds and accepted.isdisjoint(offered):
        accepted.add("num_classes")  # as torchvision and timm take it
    offered.update(in_channels=channel_count, in_chans=channel_count, preprocessing=preprocessing)
    inputs = {key: value for key, value in offered.items() if key in accepted}
    # Defaults are stored too, so that editing one in the source cannot change a saved model.
    defaults = {key: value.default for key, value in parameters.items() if key not in inputs}
    arguments = {key: value for key, value in defaults.items() if is_plain_value(value)} | arguments
    try:
        with torch.device("cpu"):  # not "meta", since a checkpoint lacks non-persistent buffers
            module = factory(**inputs | arguments)
    except (TypeError, AttributeError) as error:
        raise MienError(f"{name} cannot be created from {arguments}: {error}") from error
    network = module if isinstance(module, Network) else NetworkAdapter(module, class_count)
    network.name, network.arguments = name, arguments
    materialize_lazy_layers(network, preprocessing)
    return network


@torch.no_grad()
def materialize_lazy_layers(network: Network, preprocessing: Preprocessing) -> None:
    """Run one forward pass if a layer infers its shape from its input.

    Args:
        network: A new network.
        preprocessing: The size and channels of its input.
    """
    if any(map(nn.parameter.is_lazy, network.parameters())):
        with torch.device("cpu"):
            images = torch.zeros(2, *preprocessing.shape).permute(0, 3, 1, 2)
            network.eval()(images, torch.zeros(2, network.feature_count))
