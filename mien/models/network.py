"""The base class of all networks: the interface used by training, evaluation and serialization."""

from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from mien.features.specs import FeatureSpec
from mien.models.output_heads import OutputHead

TestView = Literal["plain", "mirror"]
Weights = dict[str, Tensor]


def is_plain_value(value: object) -> bool:
    """Return whether a checkpoint can store `value` without pickling an object.

    Args:
        value: Any object.

    Returns:
        True for None, numbers, strings, and built-in containers of them.
    """
    if type(value) is dict:
        return all(map(is_plain_value, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain_value, value))
    return value is None or type(value) in (bool, int, float, str)


class Network(nn.Module):
    """Base class of networks that map images and optional precomputed features to logits.

    A subclass needs a `name`, a constructor and `forward`. Every other method is a hook with a
    default that suits a plain image classifier.

    - The constructor is called as `cls(class_count, preprocessing, **arguments)`, also when a
      model file is loaded. It passes `arguments` on to `Network.__init__`.
    - `forward(images, features)` returns logits of shape (batch, class_count).
    - `images` is a float tensor of shape (batch, channels, height, width) with values from 0 to
      255, so the network does its own normalization. A clip is one tall image, with its frames
      stacked from top to bottom.
    - `features` has shape (batch, feature_count), and zero columns by default.
    - The output layer is named `head`, or is listed in `class_layers`.

    Hooks that take `images` as a NumPy array receive uint8 values of shape
    (samples, height, width, channels).

    Example:
        class LinearNetwork(Network):
            name = "linear"

            def __init__(self, class_count, preprocessing, *, dropout=0.1):
                super().__init__(dropout=dropout)
                self.dropout = nn.Dropout(dropout)
                self.head = nn.Linear(math.prod(preprocessing.shape), class_count)

            def forward(self, images, features):
                return self.head(self.dropout(images.flatten(1) / 255))

    Attributes:
        name: The key of the network in the registry and in model files.
        class_layers: The dotted names of the submodules or buffers whose first dimension is the
            class count. Weight transfer copies their rows by class name. A name that is absent
            from the `state_dict` is ignored.
        needs_images: False if `forward` reads only `features`.
        test_view: "mirror" averages the probabilities of each image and its horizontal flip.
        output_head: The task's activation and loss.
        arguments: The constructor's keyword arguments.
    """

    name: str
    class_layers: tuple[str, ...] = ("head",)
    needs_images = True
    test_view: TestView = "plain"
    output_head = OutputHead()

    def __init__(self, **arguments: Any) -> None:
        """Record the arguments that rebuild this network.

        Args:
            **arguments: The subclass's keyword arguments. They are stored in model files, so they
                must be plain values: numbers, strings, booleans, None, lists and dicts.
        """
        super().__init__()
        self.arguments = arguments

    @property
    def spec(self) -> dict[str, Any]:
        """The plain values from which the registry rebuilds this network."""
        spec = {"model": self.name, "arguments": self.arguments, "test_view": self.test_view}
        if not (head := self.output_head).is_softmax:
            spec["output_head"] = {"name": head.name, "arguments": head.arguments}
        return spec

    @property
    def feature_count(self) -> int:
        """The number of columns that `compute_features` returns; by default, that of the specs."""
        return sum(spec.length for spec in self.get_feature_specs())

    @property
    def backbone_name(self) -> str:
        """The pretrained architecture that it builds on, or else its own name."""
        encoder = self.arguments.get("encoder")
        arguments = encoder if isinstance(encoder, dict) else self.arguments
        return str(arguments.get("architecture", self.name))

    @property
    def device(self) -> torch.device:
        """The device of the first parameter."""
        return next(self.parameters()).device

    def to_channels_last(self) -> Self:
        """Convert the weights to channels-last memory format in place, and return the network."""
        return self.to(memory_format=torch.channels_last)

    def get_transfer_target(self, source: "Network") -> "Network":
        """Select the network that receives the weights of an `init_from` model.

        Args:
            source: The network whose weights are copied.

        Returns:
            This network by default, or a submodule that has the architecture of `source`.
        """
        return self

    def get_frozen_weights(self) -> dict[str, Weights]:
        """Return the constant weights outside `state_dict`, which are stored only once.

        Returns:
            State dicts, keyed by a name that identifies their content.
        """
        return {}

    def load_frozen_weights(self, load_weights: Callable[[str], Weights]) -> None:
        """Restore the weights that `get_frozen_weights` returned.

        Args:
            load_weights: Returns the state dict that is stored under a name.
        """

    def fit_features(self, images: np.ndarray, train_indices: np.ndarray) -> None:
        """Fit the state that `compute_features` needs, before training.

        Args:
            images: The images of all splits.
            train_indices: The indices of the training samples. Fit on these only.
        """

    def compute_features(self, images: np.ndarray) -> np.ndarray:
        """Compute the handcrafted or frozen-backbone features that `forward` receives.

        Args:
            images: The images, without augmentation.

        Returns:
            An array of shape (samples, feature_count).
        """
        return np.empty((len(images), 0), np.int16)

    def get_feature_specs(self) -> list[FeatureSpec]:
        """Return the specs from which inference recomputes the handcrafted features, in order."""
        return []

    def attach_frozen_backbone(self, encoders: dict[str, nn.Module]) -> None:
        """Register any frozen backbone as a submodule, for inference.

        Args:
            encoders: Backbone modules by the name of their weights. Updated in place, so that
                ensemble members share one module.
        """

    def fit_anomaly_range(self, images: np.ndarray, validation_indices: np.ndarray) -> None:
        """Fit the state that `score_anomalies` needs, after training.

        Args:
            images: The images of all splits.
            validation_indices: The indices of the validation samples.
        """

    def score_anomalies(self, images: Tensor) -> Tensor | None:
        """Score how much each image differs from the training distribution.

        Args:
            images: A batch as `forward` takes it.

        Returns:
            One score per image, or None if the network has no anomaly score.
        """
        return None

    def draw_figures(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Draw network-specific figures for the report.

        Args:
            images: A few of the evaluated images.

        Returns:
            uint8 arrays of shape (height, width, channels), keyed by title.
        """
        return {}

    def predict_probabilities(self, images: Tensor, features: Tensor) -> Tensor:
        """Compute uncalibrated probabilities, or regression values, averaged over the test views.

        Args:
            images: A batch as `forward` takes it.
            features: The batch's precomputed features.

        Returns:
            A tensor of shape (batch, class_count).
        """
        views = [images, images.flip(3)] if self.test_view == "mirror" else [images]
        outputs = [self.output_head.activate(self(view, features)) for view in views]
        return torch.stack(outputs).mean(dim=0)
