"""Each task's activation and loss. A head has no weights, so any network can have any of them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mien.metrics.targets import parse_levels

_MIN_PROBABILITY = torch.finfo(torch.float32).tiny  # as in calibration
_GAIN_RANGE, _MIN_GAIN_SAMPLE_COUNT = (1, 1.5), 20  # a larger gain would mostly amplify noise


class OutputHead:
    """Softmax and cross-entropy, for classification and distributions.

    Args:
        arguments: The plain values that a model file stores.
    """

    name: ClassVar[str] = "softmax"

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments

    @property
    def is_softmax(self) -> bool:
        """Whether all outputs together are one distribution."""
        return type(self) is OutputHead

    def activate(self, logits: Tensor) -> Tensor:
        """Map a network's logits to the task's outputs.

        Args:
            logits: A tensor shaped (batch, outputs).

        Returns:
            Uncalibrated outputs of the same shape.
        """
        return logits.softmax(dim=1)

    def calibrate(self, outputs: Tensor, temperature: float) -> Tensor:
        """Apply temperature scaling, if the outputs are distributions.

        Args:
            outputs: The result of `activate`, or a mean of such results.
            temperature: The temperature.

        Returns:
            Outputs of the same shape.
        """
        return (outputs.clamp_min(_MIN_PROBABILITY).log() / temperature).softmax(dim=1)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss of each sample, to which a NaN target adds nothing.

        Args:
            logits: A tensor shaped (batch, outputs).
            targets: The task's encoded targets, of the same shape.

        Returns:
            A tensor shaped (batch,).
        """
        return functional.cross_entropy(logits, targets, reduction="none")

    def separate_targets(self, targets: np.ndarray) -> np.ndarray:
        """Give each logit a target of its own, for a model that is fitted one output at a time.

        Args:
            targets: The task's encoded targets.

        Returns:
            An array of the same shape, with NaN where a sample says nothing about a logit.
        """
        return np.eye(targets.shape[1])[targets.argmax(axis=1)]


class MultilabelHead(OutputHead):
    """A sigmoid and binary cross-entropy for each label."""

    name = "multilabel"

    def activate(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def calibrate(self, outputs: Tensor, temperature: float) -> Tensor:
        return outputs

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        mask = (~targets.isnan()).float()
        return functional.binary_cross_entropy_with_logits(
            logits, targets.nan_to_num(), mask, reduction="none"
        ).sum(dim=1)

    def separate_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets


class RegressionHead(OutputHead):
    """Logits are targets standardized by the training split's `mean` and `std`.

    Outputs are also multiplied by `gain` about that mean, which training ignores.
    """

    name = "regression"

    def activate(self, logits: Tensor) -> Tensor:
        mean, std = (logits.new_tensor(self.arguments[key]) for key in ("mean", "std"))
        return logits * std * logits.new_tensor(self.arguments.get("gain", 1.0)) + mean

    def match_variance(self, y_true: np.ndarray, y_pred: np.ndarray) -> None:
        """Set `gain`, to undo the shrinkage towards the mean that lowers a least-squares CCC.

        Args:
            y_true: The validation targets, with NaN where they are missing.
            y_pred: Their predictions without a gain.
        """
        gains = []
        for actual, predicted in zip(y_true.T, y_pred.T, strict=True):
            mask = ~np.isnan(actual)
            is_usable = mask.sum() >= _MIN_GAIN_SAMPLE_COUNT and predicted[mask].std() > 0
            ratio = actual[mask].std() / predicted[mask].std() if is_usable else 1
            gains.append(round(float(np.clip(ratio, *_GAIN_RANGE)), 4))
        self.arguments["gain"] = gains

    def calibrate(self, outputs: Tensor, temperature: float) -> Tensor:
        return outputs

    def separate_targets(self, targets: np.ndarray) -> np.ndarray:
        return self._standardize_targets(torch.tensor(targets)).numpy()

    def _standardize_targets(self, targets: Tensor) -> Tensor:
        mean, std = (targets.new_tensor(self.arguments[key]) for key in ("mean", "std"))
        return (targets - mean) / std

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        errors = logits - self._standardize_targets(targets).nan_to_num()
        return (errors.square() * ~targets.isnan()).sum(dim=1) / 2


class OrdinalHead(OutputHead):
    """Adjacent-category logits for items with `sizes` levels.

    A logit is the log odds of a level against the one below it, so one direction in feature space
    can order all levels. The loss is the mean binary cross-entropy of the cumulative
    probabilities, which grows with the distance from the true level.
    """

    name = "ordinal"

    def _split_by_item(self, values: Tensor) -> Sequence[Tensor]:
        return values.split(self.arguments["sizes"], dim=1)

    def activate(self, logits: Tensor) -> Tensor:
        parts = [part.cumsum(dim=1).softmax(dim=1) for part in self._split_by_item(logits)]
        return torch.cat(parts, dim=1)

    def calibrate(self, outputs: Tensor, temperature: float) -> Tensor:
        parts = self._split_by_item(outputs)
        return torch.cat([OutputHead.calibrate(self, part, temperature) for part in parts], dim=1)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = []
        for part, one_hot in zip(*map(self._split_by_item, (logits, targets)), strict=True):
            logs, one_hot = part.cumsum(dim=1).log_softmax(dim=1), one_hot.nan_to_num()
            at_most = logs.logcumsumexp(dim=1) * one_hot.cumsum(dim=1)
            at_least = logs.flip(1).logcumsumexp(dim=1) * one_hot.flip(1).cumsum(dim=1)
            losses.append(-(at_most + at_least)[:, :-1].mean(dim=1))
        return torch.stack(losses).sum(dim=0)

    def separate_targets(self, targets: np.ndarray) -> np.ndarray:
        """Ask of each level whether the sample reaches it."""
        parts = self._split_by_item(torch.tensor(targets))
        return torch.cat([part.flip(1).cumsum(dim=1).flip(1) for part in parts], dim=1).numpy()


_HEADS = {head.name: head for head in (MultilabelHead, RegressionHead, OrdinalHead)}


def create_output_head(task: str, classes: list[str], train_targets: np.ndarray) -> OutputHead:
    """Create the head for a task.

    Args:
        task: The task's name.
        classes: The names of the outputs.
        train_targets: The encoded targets of the training split.

    Returns:
        The head.
    """
    if task == RegressionHead.name:
        mean, std = (reduce(train_targets, 0, float) for reduce in (np.nanmean, np.nanstd))
        return RegressionHead(mean=mean.tolist(), std=np.where(std > 0, std, 1).tolist())
    if task == OrdinalHead.name:
        return OrdinalHead(sizes=list(map(len, parse_levels(classes).values())))
    return _HEADS.get(task, OutputHead)()


def parse_output_head(spec: dict[str, Any] | None) -> OutputHead:
    """Rebuild a head from a model file.

    Args:
        spec: Its `name` and `arguments`, or None for softmax.

    Returns:
        The head.
    """
    return _HEADS[spec["name"]](**spec["arguments"]) if spec else OutputHead()
