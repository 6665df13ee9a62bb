"""Ordinal items, such as those of a grimace scale."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mien.metrics import calibration
from mien.metrics.targets import (
    LEVEL_SEPARATOR,
    OrdinalJackknife,
    OrdinalPredictions,
    TargetPredictions,
    parse_levels,
    select_levels,
    split_by_item,
)
from mien.tasks.base import CORRELATION_RANGE, ERROR_RANGE, Chart, Metric, Row, round_values
from mien.tasks.targets import TargetTask, create_agreement_charts

_MAX_LEVEL_COUNT = 21


class OrdinalTask(TargetTask):
    """Integer levels for each item. Outputs are each item's distribution over its levels."""

    name, postprocessor_name, default_postprocessor = "ordinal", "temperature", 1.0
    predictions_type, jackknife_type = OrdinalPredictions, OrdinalJackknife
    rating_scale, baseline_name = "ordinal", "the median level"
    expected_value = "an integer level"
    metrics: ClassVar = {
        "qwk": Metric("weighted kappa", True, CORRELATION_RANGE),
        "mae": Metric("MAE", False, ERROR_RANGE),
        "icc": Metric("ICC", True, CORRELATION_RANGE),
    }

    def is_valid_value(self, value: float) -> bool:
        return value.is_integer()

    def merge_ratings(self, values: Sequence[float]) -> float:
        """Return the median. Between two levels, the one that is nearer the mean, or even."""
        return float(round(np.median(values) + 1e-3 * (np.mean(values) - np.median(values))))

    def name_outputs(self, values_by_target: dict[str, list[float]]) -> list[str]:
        names = []
        for item, values in values_by_target.items():
            levels = range(int(min(values)), int(max(values)) + 1)
            if item == "sum" and len(values_by_target) > 1:
                raise ValueError("the target 'sum' is computed from the others, so omit it")
            if len(levels) > _MAX_LEVEL_COUNT:
                raise ValueError(
                    f"the target '{item}' runs from {levels[0]} to {levels[-1]}, expected at most "
                    f"{_MAX_LEVEL_COUNT} levels; write a missing value as NA, or use regression"
                )
            names += [f"{item}{LEVEL_SEPARATOR}{level}" for level in levels]
        return names

    def encode_targets(self, samples: Sequence[Any], classes: list[str]) -> np.ndarray:
        """Return each item's one-hot level."""
        levels = parse_levels(classes)
        return _encode_levels(super().encode_targets(samples, list(levels)), levels)

    def create_predictions(
        self, classes: list[str], samples: list[Any], outputs: Sequence[Any], targets: Any
    ) -> TargetPredictions:
        levels = select_levels(targets, parse_levels(classes))
        return super().create_predictions(classes, samples, outputs, levels)

    def fit_postprocessor(self, validation: TargetPredictions) -> float:
        levels = parse_levels(validation.classes)
        targets = np.nan_to_num(_encode_levels(validation.y_true, levels))
        parts = (split_by_item(array, levels) for array in (validation.outputs, targets))
        return calibration.fit_shared_temperature(list(zip(*parts, strict=True)))

    def apply_postprocessors(
        self, predictions: TargetPredictions, postprocessors: Mapping[str, Any]
    ) -> TargetPredictions:
        sizes = list(map(len, parse_levels(predictions.classes).values()))
        return calibration.replace_temperatures(predictions, postprocessors, sizes)

    def create_baseline(self, predictions: TargetPredictions) -> TargetPredictions:
        levels = parse_levels(predictions.classes)
        counts = np.nansum(_encode_levels(predictions.y_true, levels), axis=0)
        totals = (part.cumsum() for part in split_by_item(counts, levels))
        medians = [np.eye(len(total))[total.searchsorted(total[-1] / 2)] for total in totals]
        outputs = np.tile(np.concatenate(medians), (len(predictions.samples), 1))
        return replace(predictions, outputs=outputs)

    def compute_metrics(self, predictions: TargetPredictions) -> dict[str, Any]:
        metrics, levels = super().compute_metrics(predictions), parse_levels(predictions.classes)
        actual, predicted = (
            split_by_item(np.nan_to_num(_encode_levels(values, levels)), levels)
            for values in (predictions.y_true, predictions.y_pred)
        )
        for item, rows, columns in zip(levels, actual, predicted, strict=True):
            confusion = (rows.T @ columns).astype(int).tolist()
            metrics["per_target"][item] |= {"levels": levels[item], "confusion": confusion}
        return metrics

    def list_prediction_columns(self, predictions: TargetPredictions) -> dict[str, np.ndarray]:
        total = {"predicted_sum": predictions.y_pred.sum(axis=1)}
        columns = super().list_prediction_columns(predictions)
        return columns | total if len(predictions.target_names) > 1 else columns

    def create_charts(self, predictions: TargetPredictions) -> list[Chart]:
        totals = (values.sum(axis=1) for values in (predictions.y_true, predictions.y_pred))
        return create_agreement_charts(" + ".join(predictions.target_names), *totals)

    def format_prediction(
        self, output: np.ndarray, classes: list[str], postprocessor: Any = None
    ) -> Row:
        levels = parse_levels(classes)
        values = dict(zip(levels, map(int, select_levels(output, levels)), strict=True))
        parts = zip(levels.items(), split_by_item(output, levels), strict=True)
        probabilities = {
            item: round_values(list(map(str, names)), part) for (item, names), part in parts
        }
        total = {"sum": sum(values.values())} if len(values) > 1 else {}
        return {"values": values | total, "probabilities": probabilities}

    def flatten_prediction(self, prediction: Any) -> Row:
        row = {f"predicted_{item}": level for item, level in prediction["values"].items()}
        for item, probabilities in prediction["probabilities"].items():
            row |= {f"p_{item}{LEVEL_SEPARATOR}{k}": value for k, value in probabilities.items()}
        return row

    def list_labels(self, prediction: Any) -> dict[str, str]:
        items, levels = prediction["probabilities"], prediction["values"]
        return {item: f"{item}{LEVEL_SEPARATOR}{levels[item]}" for item in items}

    def format_caption(self, prediction: Any) -> str:
        return ", ".join(f"{item} {level}" for item, level in prediction["values"].items())


def _encode_levels(values: np.ndarray, levels: dict[str, list[int]]) -> np.ndarray:
    """Convert (samples, items) levels to one-hot rows. A missing item's entries are NaN."""
    columns = zip(values.T[..., None], levels.values(), strict=True)
    parts = [np.where(np.isnan(column), np.nan, column == names) for column, names in columns]
    return np.hstack(parts, dtype=np.float32)
