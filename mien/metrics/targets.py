"""Metrics for numeric targets, with each group left out. A NaN target is missing, and masked."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mien.metrics.intervals import Interval, Jackknife
from mien.metrics.predictions import Predictions

Scores = dict[str, np.ndarray]

LEVEL_SEPARATOR = "="  # stored; an ordinal model's outputs are named ITEM=LEVEL
DEFAULT_THRESHOLD = 0.5
_MAX_BLOCK_COUNT = 200
_MIN_PROBABILITY = np.finfo(np.float32).tiny


def parse_levels(output_names: Sequence[str]) -> dict[str, list[int]]:
    """Group an ordinal model's outputs by item.

    Args:
        output_names: Names such as `ear=0`, with each item's levels adjacent and ascending.

    Returns:
        The levels of each item.
    """
    levels: dict[str, list[int]] = {}
    for name in output_names:
        item, _, level = name.rpartition(LEVEL_SEPARATOR)
        levels.setdefault(item, []).append(int(level))
    return levels


def split_by_item(outputs: np.ndarray, levels: dict[str, list[int]]) -> list[np.ndarray]:
    """Split the last axis of an ordinal model's outputs.

    Args:
        outputs: An array whose last axis has one entry per level of each item.
        levels: The result of `parse_levels`.

    Returns:
        One array per item.
    """
    return np.split(outputs, np.cumsum(list(map(len, levels.values())))[:-1], axis=-1)


def select_levels(outputs: np.ndarray, levels: dict[str, list[int]]) -> np.ndarray:
    """Round each item's expected level, which minimizes the expected squared error.

    Args:
        outputs: Probabilities, with one entry per level of each item on the last axis.
        levels: The result of `parse_levels`.

    Returns:
        The predicted levels, with one entry per item on the last axis.
    """
    pairs = zip(split_by_item(outputs, levels), levels.values(), strict=True)
    return np.stack([part @ values for part, values in pairs], axis=-1).round() + 0.0  # not -0


class TargetPredictions(Predictions):
    """Predictions whose labels are the samples' targets, as numbers separated by spaces."""

    @property
    def target_names(self) -> list[str]:
        """The name of each column of `y_true`."""
        return self.classes

    @cached_property
    def y_true(self) -> np.ndarray:
        """The targets, shaped (samples, targets)."""
        return np.array([sample.label.split() for sample in self.samples], float)

    @cached_property
    def y_pred(self) -> np.ndarray:
        """The point predictions, shaped like `y_true`."""
        return self.outputs.astype(float)

    def get_target_parameters(self, default: float) -> np.ndarray:
        """Return the postprocessor's value for each sample and target.

        Args:
            default: The value where the sample's fold has none.

        Returns:
            An array shaped like `y_true`.
        """
        unset = [None] * len(self.classes)
        rows = [self.postprocessors.get(sample.fold) or unset for sample in self.samples]
        return np.nan_to_num(np.array(rows, float), nan=default)

    def rank_errors(self) -> np.ndarray:
        """Return the indices of the samples that have an error, largest first.

        Returns:
            An integer array.
        """
        errors = np.nan_to_num(np.abs(self.y_pred - self.y_true))
        totals = (errors / errors.mean(axis=0).clip(min=1e-12)).sum(axis=1)
        return np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]

    def list_errors(self, index: int) -> list[tuple[str, float, float]]:
        """Describe the three largest errors of one sample.

        Args:
            index: The sample's row.

        Returns:
            Each target's name, true value and prediction.
        """
        rows = zip(self.target_names, self.y_true[index], self.y_pred[index], strict=True)
        errors = [row for row in rows if abs(row[1] - row[2]) > 0]
        return sorted(errors, key=lambda row: -abs(row[1] - row[2]))[:3]


class OrdinalPredictions(TargetPredictions):
    """Predictions whose `outputs` are the probability of each level of each item."""

    @property
    def target_names(self) -> list[str]:
        return list(parse_levels(self.classes))

    @cached_property
    def y_pred(self) -> np.ndarray:
        return select_levels(self.outputs, parse_levels(self.classes))


class MultilabelPredictions(TargetPredictions):
    """Predictions whose `outputs` are independent probabilities."""

    @cached_property
    def y_pred(self) -> np.ndarray:
        return (self.outputs >= self.get_target_parameters(DEFAULT_THRESHOLD)).astype(float)


class TargetJackknife(Jackknife[TargetPredictions]):
    """A metric is the mean over the targets that define it. `METRIC/INDEX` is one target's."""

    @abstractmethod
    def score_target(self, predictions: TargetPredictions, index: int) -> Scores:
        """Compute the metrics of one target.

        Args:
            predictions: The predictions of one seed.
            index: The target's column.

        Returns:
            As `compute_values`.
        """

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_values(self, predictions: TargetPredictions) -> Scores:
        indices, values = range(len(predictions.target_names)), {}
        scores = [self.score_target(predictions, index) for index in indices]
        for name in scores[0]:
            rows = np.stack([target[name] for target in scores])
            is_defined = np.isfinite(rows[:, 0])
            values[name] = rows[is_defined].sum(axis=0) / is_defined.sum()
            values |= {f"{name}/{index}": row for index, row in enumerate(rows)}
        return values

    def compute_means(self, mask: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
        """Average columns over all samples, and then without each group.

        Args:
            mask: The samples to include.
            columns: A value per sample.

        Returns:
            The sample count, followed by the mean of each column.
        """
        masked = (np.where(mask, column, 0) for column in (mask, *columns))
        by_group = [np.bincount(self.group_ids, column) for column in masked]
        count, *sums = (np.r_[total.sum(), total.sum() - total] for total in by_group)
        return [count, *(total / count for total in sums)]

    def score_values(self, y_true: np.ndarray, y_pred: np.ndarray) -> Scores:
        """Compute the metrics of agreement between two numeric columns.

        Args:
            y_true: The targets, with NaN where they are missing.
            y_pred: The predictions.

        Returns:
            `ccc`, `pearson`, `mae`, `rmse`, and `icc`, which is ICC(2,1).
        """
        mask = ~np.isnan(y_true)
        center = y_true[mask].sum() / mask.sum()  # subtracted for numerical stability
        x, y = y_true - center, y_pred - center
        columns = x, y, x * x, y * y, x * y, np.abs(x - y), (x - y) ** 2
        count, mean_x, mean_y, xx, yy, xy, mae, mse = self.compute_means(mask, *columns)
        variance_x, variance_y = (
            np.where(square - mean**2 > 1e-12 * square, square - mean**2, 0)
            for square, mean in ((xx, mean_x), (yy, mean_y))
        )
        covariance = (xy - mean_x * mean_y) * (variance_x * variance_y > 0)
        covariance[count < 2] = np.nan
        variances, squared_bias = variance_x + variance_y, (mean_x - mean_y) ** 2
        bias_term = (squared_bias * (count - 1) - (variances - 2 * covariance)) / count
        return {
            "ccc": 2 * covariance / (variances + squared_bias),
            "pearson": covariance / np.sqrt(variance_x * variance_y),
            "mae": mae,
            "rmse": np.sqrt(mse.clip(min=0)),
            "icc": 2 * covariance / (variances + bias_term),
        }

    def compute_interval(self, metric: str) -> Interval:
        """Use Fisher's transformation for a correlation, and the logarithm for an error."""
        name = metric.partition("/")[0]
        if name in ("f1", "ap", "top1_agreement", "coverage"):
            return super().compute_interval(metric)
        value, radius = self.compute_radius(metric)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            offsets = np.array([-radius, radius])
            if name in ("mae", "rmse", "kl_divergence"):
                bounds = value * np.exp(offsets / value)
            else:
                bounds = np.tanh(np.arctanh(value) + offsets / (1 - value**2))
        return Interval(value, *np.where(np.isfinite(bounds), bounds, np.nan))


class RegressionJackknife(TargetJackknife):
    """CCC, Pearson's r, MAE and RMSE, and the coverage of the prediction intervals."""

    def score_target(self, predictions: TargetPredictions, index: int) -> Scores:
        y_true, y_pred = predictions.y_true[:, index], predictions.y_pred[:, index]
        slack = predictions.get_target_parameters(np.nan)[:, index] - np.abs(y_true - y_pred)
        _, coverage = self.compute_means(~np.isnan(slack), slack >= 0)
        return self.score_values(y_true, y_pred) | {"coverage": coverage}


class OrdinalJackknife(TargetJackknife):
    """Quadratic weighted kappa, which is the CCC of the levels, MAE and ICC."""

    def score_target(self, predictions: TargetPredictions, index: int) -> Scores:
        return self._score_levels(predictions.y_true[:, index], predictions.y_pred[:, index])

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_values(self, predictions: TargetPredictions) -> Scores:
        scores = self._score_levels(predictions.y_true.sum(axis=1), predictions.y_pred.sum(axis=1))
        return super().compute_values(predictions) | {f"{k}/sum": v for k, v in scores.items()}

    def _score_levels(self, y_true: np.ndarray, y_pred: np.ndarray) -> Scores:
        scores = self.score_values(y_true, y_pred)
        return {"qwk": scores["ccc"], "mae": scores["mae"], "icc": scores["icc"]}


class MultilabelJackknife(TargetJackknife):
    """F1 and AP. Each AP is a pass over all samples, so many groups are left out in blocks."""

    def __init__(self, seeds: Sequence[TargetPredictions], group_ids: np.ndarray) -> None:
        super().__init__(seeds, group_ids % _MAX_BLOCK_COUNT)
        self.group_count = int(group_ids.max()) + 1

    def score_target(self, predictions: TargetPredictions, index: int) -> Scores:
        y_true, y_pred = predictions.y_true[:, index], predictions.y_pred[:, index]
        mask = ~np.isnan(y_true)
        _, hits, sizes = self.compute_means(mask, y_true * y_pred, y_true + y_pred)
        if not (y_true == 1).any():
            return dict.fromkeys(("f1", "ap"), np.full(len(hits), np.nan))
        ranks = np.unique(-predictions.outputs[mask, index], return_inverse=True)[1]
        y_true, block_ids, precisions = y_true[mask], self.group_ids[mask], []
        for block in range(-1, len(hits) - 1):
            is_kept = block_ids != block
            positives = np.bincount(ranks, y_true * is_kept)
            precision = positives.cumsum() / np.bincount(ranks, is_kept).cumsum().clip(min=1)
            precisions.append(precision @ positives / max(positives.sum(), 1))
        return {"f1": np.nan_to_num(2 * hits / sizes), "ap": np.array(precisions)}


class DistributionJackknife(TargetJackknife):
    """KL divergence from the votes in nats, and top-1 agreement, in which any tied class counts."""

    def score_target(self, predictions: TargetPredictions, index: int) -> Scores:
        """Score the entire distribution, which is a single target."""
        y_true, y_pred = predictions.y_true, predictions.y_pred
        ratios = y_true.clip(min=_MIN_PROBABILITY) / y_pred.clip(min=_MIN_PROBABILITY)
        divergences = (y_true * np.log(ratios)).sum(axis=1)
        is_top = y_true[np.arange(len(y_true)), y_pred.argmax(axis=1)] == y_true.max(axis=1)
        _, divergence, agreement = self.compute_means(np.isfinite(divergences), divergences, is_top)
        return {"kl_divergence": divergence, "top1_agreement": agreement}

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_values(self, predictions: TargetPredictions) -> Scores:
        return self.score_target(predictions, 0)
