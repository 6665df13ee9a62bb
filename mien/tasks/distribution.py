"""Label distribution learning from vote counts."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from mien.metrics import calibration
from mien.metrics.targets import DistributionJackknife, TargetPredictions
from mien.tasks.base import ERROR_RANGE, Chart, Metric
from mien.tasks.targets import TargetTask


class DistributionTask(TargetTask):
    """Votes for each class. Targets and outputs are distributions over the classes."""

    name, postprocessor_name, default_postprocessor = "distribution", "temperature", 1.0
    predictions_type, jackknife_type = TargetPredictions, DistributionJackknife
    baseline_name, expected_value = "the mean distribution", "a count of at least 0"
    metrics: ClassVar = {
        "kl_divergence": Metric("KL divergence", False, ERROR_RANGE),
        "top1_agreement": Metric("top-1 agreement"),
    }

    def is_valid_value(self, value: float) -> bool:
        return value >= 0

    def merge_ratings(self, values: Sequence[float]) -> float:
        return float(sum(values))

    def name_outputs(self, values_by_target: dict[str, list[float]]) -> list[str]:
        if len(values_by_target) < 2:
            raise ValueError("a distribution needs at least two targets")
        return list(values_by_target)

    def encode_targets(self, samples: Sequence[Any], classes: list[str]) -> np.ndarray:
        """Return the vote fractions. A class that the data lacks has no votes."""
        counts = np.nan_to_num(super().encode_targets(samples, classes))
        return counts / counts.sum(axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)

    def fit_postprocessor(self, validation: TargetPredictions) -> float:
        return calibration.fit_shared_temperature([(validation.outputs, validation.y_true)])

    def apply_postprocessors(
        self, predictions: TargetPredictions, postprocessors: Mapping[str, Any]
    ) -> TargetPredictions:
        return calibration.replace_temperatures(predictions, postprocessors)

    def predict_ratings(self, predictions: TargetPredictions) -> dict[str, np.ndarray]:
        return {"label": np.array(predictions.classes)[predictions.outputs.argmax(axis=1)]}

    def list_prediction_columns(self, predictions: TargetPredictions) -> dict[str, np.ndarray]:
        columns = super().list_prediction_columns(predictions).items()
        return {name: values for name, values in columns if not name.startswith("predicted_")}

    def create_charts(self, predictions: TargetPredictions) -> list[Chart]:
        return super().create_charts(predictions)[::2]  # without the Bland-Altman plots
