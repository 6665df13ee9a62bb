"""Temperature scaling (Guo et al. 2017), which matches a model's confidence to its accuracy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mien.metrics.predictions import Predictions

_BIN_COUNT = 15
_TEMPERATURE_RANGE = (0.05, 20)


def fit_temperature(probabilities: np.ndarray, y_true: np.ndarray) -> float:
    """Find the most likely temperature under a standard normal prior on its logarithm.

    Without the prior, a few samples that are all correct would drive the temperature to zero.

    Args:
        probabilities: Uncalibrated validation probabilities, shaped (samples, classes).
        y_true: The index of each sample's class.

    Returns:
        The temperature, rounded to four decimals.
    """
    return fit_shared_temperature([(probabilities, np.eye(probabilities.shape[1])[y_true])])


def fit_shared_temperature(items: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """As `fit_temperature`, for soft targets and any number of distributions per sample.

    Args:
        items: The probabilities and the target distributions of each item. A missing target is a
            row of zeros.

    Returns:
        The temperature, rounded to four decimals.
    """
    from scipy.optimize import minimize_scalar

    def compute_loss(log_temperature: float) -> float:
        loss = log_temperature**2 / 2
        for probabilities, targets in items:
            logs = compute_log_probabilities(probabilities, np.exp(log_temperature))
            loss -= (logs * targets).sum(axis=1).sum()
        return loss

    solution = minimize_scalar(compute_loss, bounds=np.log(_TEMPERATURE_RANGE))
    return round(float(np.exp(solution.x)), 4)


def replace_temperatures[P: Predictions](
    predictions: P, temperatures: Mapping[str, Any], sizes: Sequence[int] = ()
) -> P:
    """Rescale probabilities from the temperatures in effect to others.

    Args:
        predictions: The predictions.
        temperatures: The new temperature of each fold. An empty mapping removes calibration.
        sizes: The length of each distribution, if a sample has several.

    Returns:
        A copy of `predictions`.
    """
    updated = replace(predictions, postprocessors=temperatures)
    ratios = updated.get_sample_postprocessors(1.0) / predictions.get_sample_postprocessors(1.0)
    parts = np.split(predictions.outputs, np.cumsum(sizes, dtype=int)[:-1], axis=1)
    logs = np.hstack([compute_log_probabilities(part, ratios[:, None]) for part in parts])
    return replace(updated, outputs=np.exp(logs).astype(np.float32))


def compute_log_probabilities(
    probabilities: np.ndarray, temperature: float | np.ndarray
) -> np.ndarray:
    """Return the logarithm of `probabilities` after scaling by `temperature`, in float64.

    Args:
        probabilities: An array shaped (samples, classes).
        temperature: A number, or a column with one per sample.

    Returns:
        Normalized log probabilities of the same shape.
    """
    logs = np.log(probabilities.clip(min=np.finfo(np.float32).tiny), dtype=float) / temperature
    return logs - np.logaddexp.reduce(logs, axis=1, keepdims=True)


def compute_reliability(probabilities: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return the mean confidence, accuracy and sample fraction of each non-empty confidence bin.

    Args:
        probabilities: An array shaped (samples, classes).
        y_true: The index of each sample's class.

    Returns:
        An array shaped (3, bins).
    """
    confidences = probabilities.max(axis=1)
    bins = (confidences * _BIN_COUNT).astype(int).clip(max=_BIN_COUNT - 1)
    _, _, bins, sizes = np.unique_all(bins)
    accuracies = np.bincount(bins, probabilities.argmax(axis=1) == y_true) / sizes
    return np.stack([np.bincount(bins, confidences) / sizes, accuracies, sizes / sizes.sum()])


def compute_calibration_error(probabilities: np.ndarray, y_true: np.ndarray) -> float:
    """Return the expected calibration error (ECE) over 15 equal-width bins.

    Args:
        probabilities: An array shaped (samples, classes).
        y_true: The index of each sample's class.

    Returns:
        The error, from 0 to 1.
    """
    confidences, accuracies, fractions = compute_reliability(probabilities, y_true)
    return float(fractions @ np.abs(confidences - accuracies))
