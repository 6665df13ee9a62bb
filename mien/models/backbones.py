"""Pretrained image encoders: torchvision's AlexNet and all timm models."""

import re
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from mien.errors import MienError, describe_cause
from mien.io.cache import hash_content, hash_file, iterate_sorted_weights, load_cached_array
from mien.models.layers import convert_to_batch
from mien.models.parameter_limit import limit_parameter_count
from mien.runtime.hardware import disable_tf32

_ALEXNET_HEAD = "classifier.6."
_ALEXNET_CONFIG: dict[str, Any] = {
    "classifier": _ALEXNET_HEAD,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "input_size": (3, 227, 227),
}
_OPEN_CLIP_FILE = "open_clip_model.safetensors"
_REPOSITORY_NAME = re.compile(r"\w[\w.-]*/[\w.@-]+")
_BATCH_SIZE = 16


@dataclass(frozen=True)
class Backbone:
    """The immutable weights of a pretrained encoder, with its input normalization.

    Attributes:
        architecture: "alexnet", or a timm model name without its pretrained tag.
        mean: The per-channel mean of the pretraining images, on a scale from 0 to 1.
        std: The per-channel standard deviation, on the same scale.
        weights: The encoder's state dict, without the classifier.
    """

    architecture: str
    mean: list[float]
    std: list[float]
    weights: dict[str, Tensor]

    @property
    def arguments(self) -> dict[str, Any]:
        """All fields except `weights`, as keyword arguments for a network."""
        return {"architecture": self.architecture, "mean": self.mean, "std": self.std}

    @cached_property
    def digest(self) -> str:
        """The content hash of all fields."""
        return hash_content(*self.arguments.values(), *iterate_sorted_weights(self.weights))

    @cached_property
    def module(self) -> nn.Module:
        """The shared frozen encoder, in evaluation mode. Created on first use."""
        module = self.create_module().eval().requires_grad_(False)
        return module.to(memory_format=torch.channels_last)

    def create_module(self) -> nn.Module:
        """Create a trainable encoder that holds a copy of `weights`.

        Returns:
            A module on the CPU, in training mode. It maps the output of
            `normalize_images(images, self.mean, self.std)` to pooled features of shape
            (batch, width); `measure_width` returns that width.

        Raises:
            MienError: If `weights` does not match `architecture`.
        """
        with limit_parameter_count(self.weights.values()):
            module = create_encoder(self.architecture)
        try:
            module.load_state_dict(self.weights)
        except RuntimeError as error:
            message = f"backbone weights do not match {self.architecture} ({describe_cause(error)})"
            raise MienError(message) from error
        return module

    def encode_images(self, images: Tensor) -> Tensor:
        """Return the frozen encoder's pooled features for a batch with values from 0 to 255."""
        return self.module.to(images.device)(normalize_images(images, self.mean, self.std))

    def measure_width(self, size: int) -> int:
        """Measure the length of the pooled feature vector.

        Args:
            size: The height and width of the input images, in pixels.

        Returns:
            The number of features per image.

        Raises:
            MienError: If the architecture does not accept `size`.
        """

        def encode_blank() -> np.ndarray:
            return self.encode_images(torch.zeros(1, 3, size, size)).numpy()

        try:  # cached, so that a run on cached features never has to create the encoder
            key = hash_content(self.digest, size)
            return load_cached_array("width", key, encode_blank).shape[1]
        except (RuntimeError, AssertionError) as error:
            default_size = getattr(self.module, "default_cfg", _ALEXNET_CONFIG)["input_size"][-1]
            message = f"{self.architecture} does not accept data.size {size}; try {default_size}"
            raise MienError(message) from error

    def compute_features(self, images: np.ndarray, flip: bool, device: torch.device) -> np.ndarray:
        """Compute pooled features in fp32, cached on disk across epochs, folds and models.

        Args:
            images: uint8 images of shape (samples, height, width, channels).
            flip: Whether to flip the images horizontally.
            device: The device that runs the encoder.

        Returns:
            An array of shape (samples, width).
        """

        def encode_all() -> np.ndarray:
            features, starts = [], range(0, len(images), _BATCH_SIZE)
            for start in tqdm(starts, self.architecture, leave=False, disable=None):
                batch = convert_to_batch(images[start : start + _BATCH_SIZE], device)
                with disable_tf32():
                    features.append(self.encode_images(batch.flip(3) if flip else batch).cpu())
            return torch.cat(features).numpy()

        return load_cached_array("features", hash_content(self.digest, images, flip), encode_all)


class BackboneFeatureMaps(nn.Module):
    """A timm model that maps images from 0 to 255 to the feature maps of its last stages.

    The body stays in evaluation mode: a few similar images would corrupt the pretrained running
    statistics of its normalization layers.

    Args:
        architecture: As in `Backbone`.
        mean: As in `Backbone`.
        std: As in `Backbone`.
        widths: The channel count of each returned feature map.
    """

    def __init__(
        self, architecture: str, mean: list[float], std: list[float], widths: list[int]
    ) -> None:
        super().__init__()
        self.body: Any = create_encoder(architecture).eval()
        self.mean, self.std, self.widths = mean, std, widths

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.body.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        normalized = normalize_images(images, self.mean, self.std)
        return _compute_last_maps(self.body, normalized, len(self.widths))


def _compute_last_maps(body: Any, images: Tensor, count: int) -> list[Tensor]:
    return body.forward_intermediates(images, indices=count, norm=True, intermediates_only=True)


def describe_feature_maps(backbone: Backbone, size: int, count: int) -> dict[str, Any]:
    """Compute the constructor arguments of a `BackboneFeatureMaps`.

    Args:
        backbone: The pretrained encoder.
        size: The height and width of the input images, in pixels.
        count: The number of final stages to take feature maps from.

    Returns:
        `backbone.arguments` and the `widths` of the feature maps.

    Raises:
        MienError: If the backbone does not accept `size`, or lacks `count` distinct resolutions.
    """
    backbone.measure_width(size)  # validates the size
    prefix = f"model.backbone: {backbone.architecture}"
    if not hasattr(backbone.module, "forward_intermediates"):
        raise MienError(f"{prefix} does not expose its feature maps")
    maps = _compute_last_maps(backbone.module, torch.zeros(1, 3, size, size), count)
    if len({stage_map.shape[2] for stage_map in maps}) < count:
        raise MienError(f"{prefix} has fewer than {count} map sizes; choose a convolutional model")
    return backbone.arguments | {"widths": [stage_map.shape[1] for stage_map in maps]}


def normalize_images(images: Tensor, mean: list[float], std: list[float]) -> Tensor:
    """Normalize images for a pretrained encoder.

    Args:
        images: A batch with values from 0 to 255. Grayscale is broadcast to three channels.
        mean: As in `Backbone`.
        std: As in `Backbone`.

    Returns:
        The normalized batch, in channels-last memory format.
    """
    center, scale = (255 * images.new_tensor(values).view(3, 1, 1) for values in (mean, std))
    return ((images - center) / scale).contiguous(memory_format=torch.channels_last)


def create_encoder(architecture: str) -> nn.Module:
    """Create an encoder with random weights and no classifier.

    Args:
        architecture: "alexnet", or a name in `timm.list_models()`. Other names are rejected,
            because timm could resolve them to a file.

    Returns:
        The module, on the CPU.

    Raises:
        MienError: If `architecture` is unknown.
    """
    import timm
    from torchvision.models import alexnet

    # The RNG state of a run must not depend on whether an earlier run cached this encoder.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        if architecture == "alexnet":
            module = alexnet()
            module.classifier[-1] = nn.Identity()
            return module
        if architecture not in timm.list_models():
            raise MienError(f"timm has no model called {architecture!r}")
        return timm.create_model(architecture, num_classes=0)


def create_backbone(name: str, weights_path: str | Path | None = None) -> Backbone:
    """Load pretrained weights.

    Args:
        name: "alexnet", or a timm model name such as "resnet18.a1_in1k", or a Hugging Face Hub
            repository in timm's format, as "hf-hub:OWNER/NAME".
        weights_path: A state dict file to read instead of downloading the weights.

    Returns:
        The backbone. Call its `create_module` to use it in a network.

    Raises:
        MienError: If `name` is unknown, the download fails, or the file is missing or invalid.
    """
    path = Path(weights_path).expanduser() if weights_path else None
    if path and not path.is_file():
        raise MienError(f"{path}: no such file (model.weights)")
    name = select_activation_variant(strip_hub_prefix(name))
    return _load_backbone(name, path, path and hash_file(path))


def select_activation_variant(name: str) -> str:
    """Return the QuickGELU variant of a CLIP model whose weights were trained with QuickGELU."""
    import timm

    variant = name.replace("_clip_", "_clip_quickgelu_")
    return variant if variant in timm.list_pretrained() else name


def strip_hub_prefix(name: str) -> str:
    """Convert a Hugging Face Hub model name to the timm model name."""
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")


@lru_cache(maxsize=1)
def _load_backbone(name: str, path: Path | None, _file_hash: str | None) -> Backbone:
    """Cached for the next fold or variant; `_file_hash` is only part of the cache key."""
    architecture, config = _read_config(name)
    weights = _read_weights(architecture, path) if path else _download_weights(name)
    return Backbone(architecture, list(config["mean"]), list(config["std"]), weights)


def get_input_size(name: str) -> int:
    """Look up the image size that pretrained weights were trained at.

    Args:
        name: As for `create_backbone`.

    Returns:
        The width in pixels.

    Raises:
        MienError: If `name` is unknown.
    """
    return _read_config(select_activation_variant(strip_hub_prefix(name)))[1]["input_size"][-1]


def _read_config(name: str) -> tuple[str, dict[str, Any]]:
    """Return the architecture and timm's pretrained config, of a model or a Hub repository."""
    from timm.models import get_pretrained_cfg, load_model_config_from_hf

    if not _REPOSITORY_NAME.fullmatch(name):
        try:
            config = _ALEXNET_CONFIG if name == "alexnet" else vars(get_pretrained_cfg(name))
        except (RuntimeError, TypeError) as error:
            message = f"model.backbone: '{name}' is neither alexnet nor a timm model"
            raise MienError(message) from error
        return name.partition(".")[0], config
    prefix = f"model.backbone: hf-hub:{name}"
    try:
        config, architecture, model_arguments = load_model_config_from_hf(name)
    except Exception as error:  # hubs and HTTP libraries share no exception type
        raise MienError(f"{prefix} has no timm config ({describe_cause(error)})") from error
    if model_arguments:
        reason = f"modifies {architecture} by {', '.join(model_arguments)}"
        raise MienError(f"{prefix} {reason}; use it as a model.network instead")
    return architecture, config


def _download_weights(name: str) -> dict[str, Tensor]:
    from timm import create_model
    from torchvision.models import AlexNet_Weights

    # The repositories of OpenAI's weights lack the file that timm requests.
    overlay = {"hf_hub_filename": _OPEN_CLIP_FILE} if name.endswith(".openai") else {}
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
            if name == "alexnet":
                weights = AlexNet_Weights.IMAGENET1K_V1.get_state_dict(weights_only=True)
                return {key: weights[key] for key in weights if not key.startswith(_ALEXNET_HEAD)}
            source = f"hf-hub:{name}" if "/" in name else name
            module = create_model(source, True, num_classes=0, pretrained_cfg_overlay=overlay)
            return module.state_dict()
    except Exception as error:  # hubs, HTTP libraries and file readers share no exception type
        cause = describe_cause(error)
        if "/" not in name and (path := _find_corrupt_download(name, overlay)):
            message = f"{path}: cannot load these cached weights of {name} ({cause})"
            raise MienError(f"{message}; delete the file to download it again") from error
        message = f"the pretrained weights of {name} could not be downloaded ({cause})"
        raise MienError(f"{message}; pass a local file with --model.weights") from error


def _find_corrupt_download(name: str, overlay: dict[str, str]) -> Path | None:
    """Return the cached weights file of `name` if it exists and cannot be loaded."""
    import timm
    from huggingface_hub import try_to_load_from_cache
    from torchvision.models import AlexNet_Weights

    config: dict[str, Any] = {"url": AlexNet_Weights.IMAGENET1K_V1.url}
    if name != "alexnet":
        config = vars(timm.models.get_pretrained_cfg(name)) | overlay
    paths: list[Any] = []
    if repository := config.get("hf_hub_id"):
        file_names = filter(None, [config["hf_hub_filename"], "model.safetensors", _OPEN_CLIP_FILE])
        paths += [try_to_load_from_cache(repository, file_name) for file_name in file_names]
    if config.get("url"):
        paths.append(str(Path(torch.hub.get_dir(), "checkpoints", Path(config["url"]).name)))
    for path in [path for path in paths if isinstance(path, str) and Path(path).is_file()]:
        try:
            timm.models.load_state_dict(path, weights_only=True)
        except Exception:  # file readers share no exception type
            return Path(path).resolve()  # the hub would recreate a deleted symlink to the same file
    return None


def _read_weights(architecture: str, path: Path) -> dict[str, Tensor]:
    """Require an exact match; timm would leave missing weights random and drop unexpected ones."""
    import timm

    module = create_encoder(architecture)
    convert_keys = getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None)
    try:
        weights = timm.models.load_state_dict(str(path), weights_only=True)
        weights = convert_keys(weights, module) if convert_keys else weights
        missing_keys, extra_keys = module.load_state_dict(weights, strict=False)
    except Exception as error:  # any reader error means that the file is invalid
        message = f"{path}: corrupt, or not a state dict for {architecture}"
        raise MienError(f"{message} ({describe_cause(error)})") from error
    if missing_keys:
        raise MienError(f"{path}: not weights for {architecture}: missing key {missing_keys[0]}")
    heads = tuple(np.ravel(getattr(module, "default_cfg", _ALEXNET_CONFIG)["classifier"]).tolist())
    if extra_keys := [key for key in extra_keys if not key.startswith(heads)]:
        raise MienError(f"{path}: not weights for {architecture}: unexpected key {extra_keys[0]}")
    return module.state_dict()
