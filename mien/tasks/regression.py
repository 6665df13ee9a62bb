"""Regression, with split conformal prediction intervals."""

import math
from typing import Any, ClassVar

import numpy as np

from mien.metrics.targets import RegressionJackknife, TargetPredictions
from mien.tasks.base import CORRELATION_RANGE, ERROR_RANGE, Metric, Row, round_values
from mien.tasks.targets import TargetTask, name_columns

_COVERAGE_PERCENT = 90


class RegressionTask(TargetTask):
    """Continuous targets. Outputs are in the targets' own units."""

    name, postprocessor_name, output_prefix = "regression", "interval_half_width", "predicted_"
    predictions_type, jackknife_type = TargetPredictions, RegressionJackknife
    rating_scale, baseline_name = "interval", "the mean"
    metrics: ClassVar = {
        "ccc": Metric("CCC", True, CORRELATION_RANGE),
        "pearson": Metric("Pearson's r", True, CORRELATION_RANGE),
        "mae": Metric("MAE", False, ERROR_RANGE),
        "rmse": Metric("RMSE", False, ERROR_RANGE),
    }
    detail_metrics: ClassVar = {"coverage": Metric("coverage")}

    def fit_postprocessor(self, validation: TargetPredictions) -> list[float | None]:
        """Return each target's conformal quantile of absolute errors; None with under nine."""
        half_widths = []
        for errors in np.abs(validation.y_pred - validation.y_true).T:
            errors = np.sort(errors[~np.isnan(errors)])
            rank = math.ceil((len(errors) + 1) * _COVERAGE_PERCENT / 100)
            half_widths.append(float(errors[rank - 1]) if rank <= len(errors) else None)
        return half_widths

    def list_prediction_columns(self, predictions: TargetPredictions) -> dict[str, np.ndarray]:
        half_widths = predictions.get_target_parameters(np.nan)
        return (
            super().list_prediction_columns(predictions)
            | name_columns("low_", predictions.classes, predictions.y_pred - half_widths)
            | name_columns("high_", predictions.classes, predictions.y_pred + half_widths)
        )

    def format_prediction(
        self, output: np.ndarray, classes: list[str], postprocessor: Any = None
    ) -> Row:
        values = round_values(classes, output)
        intervals: Row = dict.fromkeys(classes)
        for (name, value), radius in zip(values.items(), postprocessor or (), strict=False):
            if radius is not None:
                intervals[name] = [round(value - radius, 6), round(value + radius, 6)]
        return {"values": values, "intervals": intervals}

    def flatten_prediction(self, prediction: Any) -> Row:
        row: Row = {}
        for name, value in prediction["values"].items():
            low, high = prediction["intervals"][name] or (None, None)
            row |= {f"predicted_{name}": value, f"low_{name}": low, f"high_{name}": high}
        return row

    def list_labels(self, prediction: Any) -> dict[str, str]:
        return {}

    def format_caption(self, prediction: Any) -> str:
        return ", ".join(f"{name} {value:.3g}" for name, value in prediction["values"].items())
