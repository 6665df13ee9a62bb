"""95% confidence intervals and paired tests, by the jackknife over groups.

Samples of one subject are not independent, so entire groups are left out in turn. With Student's t
this keeps its level down to five groups, where a percentile bootstrap does not.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mien.metrics.predictions import Predictions

SIGNIFICANCE_LEVEL = 0.05


class Interval(NamedTuple):
    """An estimate and its 95% confidence interval. A bound that cannot be computed is NaN."""

    value: float
    low: float
    high: float


class Jackknife[P: Predictions](ABC):
    """A model's metrics with each group left out in turn.

    Args:
        seeds: The model's predictions for each training seed, on the same samples in one order.
        group_ids: Each sample's group, numbered from 0.
    """

    def __init__(self, seeds: Sequence[P], group_ids: np.ndarray) -> None:
        self.seeds, self.group_ids = seeds, group_ids
        self.group_count = int(group_ids.max()) + 1
        self.sample_count = len({sample.id for sample in seeds[0].samples})
        by_seed = list(map(self.compute_values, seeds))
        self.values = {name: np.stack([values[name] for values in by_seed]) for name in by_seed[0]}

    @abstractmethod
    def compute_values(self, predictions: P) -> dict[str, np.ndarray]:
        """Return each metric on all samples, then without group 0, without group 1, and so on.

        Args:
            predictions: The predictions of one seed.

        Returns:
            By metric, an array of 1 + `group_count` values.
        """

    @classmethod
    def find_differences(cls, terms: Sequence[tuple[float, Self]], metric: str) -> np.ndarray:
        """Return a mask of the samples on which the weighted models can differ in `metric`.

        Args:
            terms: A weight and a jackknife for each model.
            metric: The metric's name.

        Returns:
            A boolean per sample.
        """
        return np.ones(len(terms[0][1].group_ids), bool)

    def bound_variance(self, metric: str, variance: float) -> tuple[float, float]:
        """Return the variance to use, and the largest plausible effective sample size.

        Args:
            metric: The metric's name.
            variance: Its jackknife variance.

        Returns:
            The variance and the sample size.
        """
        return variance, self.sample_count

    def compute_radius(self, metric: str) -> tuple[float, float]:
        """Estimate a metric with Student's t, for an interval on any scale.

        Args:
            metric: The metric's name.

        Returns:
            The mean over seeds, and the half-width of its symmetric 95% interval.
        """
        value, variance, degrees_of_freedom = _estimate_sum([(1, self)], metric)
        return value, _compute_critical_value(degrees_of_freedom) * np.sqrt(variance)

    def compute_interval(self, metric: str) -> Interval:
        """Return Wilson's interval for `metric`, at the sample size that its variance implies.

        Args:
            metric: The metric's name.

        Returns:
            The mean over seeds, with its 95% interval.
        """
        value, variance, degrees_of_freedom = _estimate_sum([(1, self)], metric)
        if np.isnan(variance):
            return Interval(value, np.nan, np.nan)
        variance, max_size = self.bound_variance(metric, variance)
        unit_variance = value * (1 - value)
        if unit_variance < 1e-12:  # a score of 0 or 1 shows nothing of the variation among groups
            size, degrees_of_freedom = min(self.group_count, max_size), np.inf
        elif metric == "auc" and variance > 1e-12:  # a mean over pairs can vary less than a rate
            size = unit_variance / variance
        else:
            size = unit_variance / max(variance, unit_variance / self.sample_count)
        shrinkage = _compute_critical_value(degrees_of_freedom) ** 2 / size
        radius = np.sqrt(shrinkage * (unit_variance + shrinkage / 4))
        low, high = (value + shrinkage / 2 + np.array([-radius, radius])) / (1 + shrinkage)
        return Interval(value, np.clip(low, 0, value), np.clip(high, value, 1))


Terms = Sequence[tuple[float, Jackknife[Any]]]


def run_paired_test(terms: Terms, metric: str, metric_span: float = 1) -> tuple[Interval, float]:
    """Test whether a weighted sum of models' scores, such as B - A, is zero.

    Args:
        terms: A weight and a jackknife for each model.
        metric: The metric's name.
        metric_span: The width of the metric's range, which bounds the interval.

    Returns:
        The sum with its interval, and the two-sided p-value.
    """
    from scipy.special import stdtr

    value, variance, degrees_of_freedom = _estimate_sum(terms, metric)
    if np.isnan(variance):
        return Interval(value, np.nan, np.nan), np.nan
    standard_error = max(np.sqrt(variance), 1e-9)
    radius = _compute_critical_value(degrees_of_freedom) * standard_error
    p_value = 2 * stdtr(degrees_of_freedom, -abs(value) / standard_error)
    limit = metric_span * sum(abs(weight) for weight, _ in terms) / 2
    interval = Interval(value, max(value - radius, -limit), min(value + radius, limit))
    return interval, max(p_value, compute_min_p_value(terms, metric))


def compute_min_p_value(terms: Terms, metric: str) -> float:
    """Return the sign test's p-value if every group in which the models differ favours one.

    A smaller p-value would rest on a normal approximation, which a few groups cannot justify.

    Args:
        terms: A weight and a jackknife for each model.
        metric: The metric's name.

    Returns:
        The lower bound of the two-sided p-value.
    """
    model = terms[0][1]
    group_count = len(np.unique(model.group_ids[model.find_differences(terms, metric)]))
    return min(1.0, 2.0 ** (1 - group_count))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted to control the family-wise error rate.

    Args:
        p_values: The p-value of each test.

    Returns:
        The adjusted p-values, in the same order.
    """
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)


def convert_to_json(value: float) -> float | None:
    """Return `value` as a float, or None for NaN, which JSON lacks.

    Args:
        value: A Python or NumPy number.

    Returns:
        A value that strict JSON can hold.
    """
    return None if np.isnan(value) else float(value)


def _compute_critical_value(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # not part of the prediction-only install

    return stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2)


def _estimate_sum(terms: Terms, metric: str) -> tuple[float, float, float]:
    """Return the weighted sum, its variance over groups and seeds, and its degrees of freedom."""
    sums = np.sum([weight * model.values[metric].mean(axis=0) for weight, model in terms], axis=0)
    sizes = np.bincount(terms[0][1].group_ids)
    # Unequal groups are as informative as a smaller number of equal ones.
    effective_group_count = sizes.sum() ** 2 / (sizes**2).sum()
    components = [((len(sizes) - 1) * sums[1:].var(), max(effective_group_count - 1, 1))]
    for weight, model in terms:
        if (seed_count := len(model.seeds)) > 1:
            seed_variance = model.values[metric][:, 0].var(ddof=1)
            components.append((weight**2 * seed_variance / seed_count, seed_count - 1))
    variances, degrees = np.transpose(components)
    if not (variance := variances.sum()) > 1e-18:
        return sums[0], variance, degrees[0]
    return sums[0], variance, variance**2 / (variances**2 / degrees).sum()  # Welch-Satterthwaite
