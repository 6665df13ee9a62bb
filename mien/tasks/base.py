"""The interface through which training, results and prediction handle any kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mien.metrics.agreement import Scale
from mien.metrics.intervals import Jackknife, convert_to_json
from mien.metrics.predictions import Predictions, ScoredSample

Row = dict[str, Any]

CORRELATION_RANGE, ERROR_RANGE = (-1.0, 1.0), (0.0, np.inf)


class Metric(NamedTuple):
    """A metric's display name, direction and range."""

    label: str
    higher_is_better: bool = True
    value_range: tuple[float, float] = (0.0, 1.0)

    @property
    def is_rate(self) -> bool:
        """Whether it runs from 0 to 1, and so is shown in percent."""
        return self.value_range == (0.0, 1.0)

    def format_value(self, value: float | None, decimals: int = 1) -> str:
        """Format a score for display.

        Args:
            value: The score, or None if it is undefined.
            decimals: The decimal count of a percentage.

        Returns:
            Text such as `65.4%`, `0.823` or `n/a`.
        """
        if value is None:
            return "n/a"
        if self.is_rate:
            return f"{value:.{decimals}%}"
        return f"{value:z.3f}" if not 0 < value < 0.01 or self.higher_is_better else f"{value:.2g}"


class Line(NamedTuple):
    """A series of a chart. Lines with the same name share a color."""

    name: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    is_scatter: bool = False


class Chart(NamedTuple):
    """The data of a line chart. `markers` are x values to draw a vertical line at."""

    title: str
    x_label: str
    lines: list[Line]
    has_unit_axes: bool = False
    has_diagonal: bool = False
    markers: Sequence[float] = ()


class Task[P: Predictions](ABC):
    """A kind of target, with its metrics, its postprocessing and its output format.

    Attributes:
        name: The name that model files and results.json store.
        metrics: By key, with the primary metric first.
        detail_metrics: Further metrics that only a single target has.
        postprocessor_name: The key in results.json of the value that validation data determines.
        supports_ensembles: Whether several models' outputs can be averaged.
        default_postprocessor: The postprocessor of a model that has not been calibrated.
        baseline_name: What the trivial predictor always predicts.
        rating_scale: The level of measurement, for inter-rater agreement.
        output_prefix: What precedes an output's name in a CSV header.
        template_name: The report's template for one split.
        predictions_type: The container of the task's predictions.
        jackknife_type: The estimator of its metrics and their uncertainty.
    """

    name: ClassVar[str]
    metrics: ClassVar[dict[str, Metric]]
    detail_metrics: ClassVar[dict[str, Metric]] = {}
    postprocessor_name: ClassVar[str]
    supports_ensembles: ClassVar[bool] = False
    default_postprocessor: ClassVar[Any] = 1.0
    baseline_name: ClassVar[str]
    rating_scale: ClassVar[Scale] = "nominal"
    output_prefix: ClassVar[str] = "p_"
    template_name: ClassVar[str]
    predictions_type: type[P]
    jackknife_type: type[Jackknife[P]]

    @property
    def primary_metric(self) -> str:
        """The metric that ranks models by default."""
        return next(iter(self.metrics))

    @abstractmethod
    def encode_targets(self, samples: Sequence[Any], classes: list[str]) -> np.ndarray:
        """Return the training target of each of `samples`, which are rows of a sample table.

        Args:
            samples: The samples to encode.
            classes: The model's class names.

        Returns:
            An array with one entry per sample.
        """

    @abstractmethod
    def create_predictions(
        self, classes: list[str], samples: list[ScoredSample], outputs: Sequence[Any], targets: Any
    ) -> P:
        """Combine a network's per-sample `outputs` with `samples` and their encoded `targets`.

        Args:
            classes: The model's class names.
            samples: The evaluated samples.
            outputs: The network's output for each sample.
            targets: The result of `encode_targets`.

        Returns:
            The predictions, without postprocessors.
        """

    @abstractmethod
    def fit_postprocessor(self, validation: P) -> Any:
        """Return the postprocessor, such as a temperature, that suits `validation` best.

        Args:
            validation: Validation predictions without postprocessors.

        Returns:
            A value that JSON can hold.
        """

    def apply_postprocessors(self, predictions: P, postprocessors: Mapping[str, Any]) -> P:
        """Return `predictions` under other `postprocessors`, which are given by fold.

        Args:
            predictions: The predictions, with the postprocessors now in effect.
            postprocessors: Their replacements. An empty mapping removes them.

        Returns:
            A copy of `predictions`.
        """
        return replace(predictions, postprocessors=postprocessors)

    def merge_postprocessors(self, values: Sequence[Any]) -> Any:
        """Average the postprocessors of folds, since no sample is new to all of their models.

        Args:
            values: The postprocessor of each fold.

        Returns:
            The postprocessor of their ensemble.
        """
        return round(geometric_mean(values), 4)

    @abstractmethod
    def create_baseline(self, predictions: P) -> P:
        """Replace a model's outputs with the constant that suits these samples best.

        Args:
            predictions: The predictions of one split.

        Returns:
            The trivial predictor's predictions.
        """

    def predict_ratings(self, predictions: P) -> dict[str, np.ndarray]:
        """Express predictions as a rater would.

        Args:
            predictions: The predictions of one split.

        Returns:
            By target, the rating of each sample.
        """
        return {}

    def compute_scores(self, predictions: P) -> dict[str, float]:
        """Return the value of each of `metrics`, without intervals.

        Args:
            predictions: The predictions of one split.

        Returns:
            The values by metric key.
        """
        jackknife = self.jackknife_type([predictions], np.zeros(len(predictions.samples), int))
        return {name: float(jackknife.values[name][0, 0]) for name in self.metrics}

    def compute_metrics(self, predictions: P) -> dict[str, Any]:
        """Return what results.json holds for one split: each metric and its 95% interval.

        Args:
            predictions: The predictions of one split.

        Returns:
            The sample count, the metrics, the group count and the intervals.
        """
        jackknife = self.jackknife_type([predictions], predictions.group_ids)
        estimates = self.summarize_jackknife(jackknife, list(self.metrics))
        return {"n": len(predictions.samples), **estimates, "groups": jackknife.group_count}

    @staticmethod
    def summarize_jackknife(jackknife: Jackknife[Any], keys: list[str], suffix: str = "") -> Row:
        """Estimate some metrics, for results.json.

        Args:
            jackknife: The estimator.
            keys: The metrics' keys.
            suffix: What follows each key in `jackknife`, to select one target.

        Returns:
            The values by key, and their bounds under `intervals`.
        """
        values, intervals = dict[str, Any](), dict[str, Any]()
        for key in keys:
            estimate = jackknife.compute_interval(key + suffix)
            values[key], *intervals[key] = map(convert_to_json, estimate)
        return values | {"intervals": intervals}

    @abstractmethod
    def create_charts(self, predictions: P) -> list[Chart]:
        """Return the charts that the report shows for one split.

        Args:
            predictions: The predictions of one split.

        Returns:
            The charts, in display order.
        """

    def format_prediction(
        self, output: np.ndarray, classes: list[str], postprocessor: Any = None
    ) -> Row:
        """Return one output as the fields of a `predict` record; by default for a distribution.

        Args:
            output: The output for one face or box.
            classes: The model's class names.
            postprocessor: The model's postprocessor, if its network does not apply it.

        Returns:
            Values that JSON can hold, by field name.
        """
        return {"label": classes[output.argmax()], "probabilities": round_values(classes, output)}

    def flatten_prediction(self, prediction: Any) -> Row:
        """Convert the result of `format_prediction` to CSV cells.

        Args:
            prediction: A face of a record.

        Returns:
            The cells by column name.
        """
        probabilities = prediction["probabilities"].items()
        return {"label": prediction["label"]} | {f"p_{k}": value for k, value in probabilities}

    def list_labels(self, prediction: Any) -> dict[str, str]:
        """List the classes that a prediction asserts, for the timeline.

        Args:
            prediction: A face of a record.

        Returns:
            Each class, by the name of its timeline row. Simultaneous classes have separate rows.
        """
        return {"": prediction["label"]}

    def format_caption(self, prediction: Any) -> str:
        """Describe a prediction in an annotation.

        Args:
            prediction: A face of a record.

        Returns:
            One short line.
        """
        return f"{prediction['label']} {prediction['probabilities'][prediction['label']]:.0%}"

    @abstractmethod
    def format_rows(self, predictions: P, split: str) -> list[Row]:
        """Return the rows of predictions.csv for `split`.

        Args:
            predictions: The predictions of one split.
            split: That split's name.

        Returns:
            Unescaped cells by column name, for each row.
        """

    @abstractmethod
    def parse_rows(self, rows: Sequence[dict[str, str]]) -> P:
        """Invert `format_rows`.

        Args:
            rows: The unescaped rows of one split.

        Returns:
            The predictions, without postprocessors.

        Raises:
            ValueError: If a cell is malformed.
            KeyError: If a column is missing.
        """


def round_values(names: Sequence[str], values: np.ndarray) -> dict[str, float]:
    """Convert one output to the values of a `predict` record.

    Args:
        names: The name of each value.
        values: The numbers.

    Returns:
        The numbers by name, rounded to six decimals.
    """
    return {name: round(value, 6) for name, value in zip(names, values.tolist(), strict=True)}
