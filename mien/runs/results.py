"""results.json and the files that go with it, all computed from a run's predictions."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from platform import python_version
from typing import Any, Self

import numpy as np

from mien import __version__
from mien.errors import MienError, check_option
from mien.metrics.intervals import convert_to_json
from mien.metrics.predictions import DUPLICATE_GROUP_PREFIX, RATINGS_COLUMN
from mien.runs.directory import EVALUATED_SPLITS, RunDirectory
from mien.runs.report import write_page
from mien.serialization.gallery import Gallery
from mien.serialization.json_file import write_json
from mien.serialization.migrations import RUN_FORMAT
from mien.tasks import TASKS, Task
from mien.tasks.ratings import summarize_ratings

_LIBRARIES = ("torch", "pytorch-lightning", "numpy", "scikit-learn", "opencv-python-headless")
_MAX_ERROR_COUNT, _MAX_VALUE_COUNT = 24, 200


@dataclass(frozen=True)
class RunSummary:
    """What a report shows of one run.

    Args:
        results: The content of results.json, to which the constructor adds each split's metrics.
        predictions: The predictions by split.
        curves: The epochs of each fold.
        gallery: The report's images.
    """

    results: dict[str, Any]
    predictions: dict[str, Any]
    curves: list[list[dict[str, str]]]
    gallery: Gallery

    def __post_init__(self) -> None:
        for split, predictions in self.predictions.items():
            metrics = self.task.compute_metrics(predictions) | {"rows": predictions.checksum}
            metrics["baseline"] = self._score_baseline(predictions)
            ratings = self.task.predict_ratings(predictions)
            if raters := summarize_ratings(self.task, predictions.samples, ratings):
                metrics["raters"] = raters
            self.results["classes"] = predictions.classes
            self.results[split] = self.results.pop(split) | metrics

    def _score_baseline(self, predictions: Any) -> dict[str, float | None]:
        scores = self.task.compute_scores(self.task.create_baseline(predictions))
        return {name: convert_to_json(value) for name, value in scores.items()}

    def score_by(self, column: str, split: str) -> dict[str, dict[str, Any]]:
        """Break the metrics down by a column of predictions.csv.

        Args:
            column: `group`, `fold`, `source`, or a column from the manifest.
            split: An evaluated split.

        Returns:
            The metrics of each value, sorted by value.

        Raises:
            MienError: If there is no such column, or it has too many values.
        """
        columns = [name for name in self.results.get("columns", ()) if name != RATINGS_COLUMN]
        choices, name = ["group", "fold", "source", *columns], column.lower()
        name = f"manifest_{name}" if f"manifest_{name}" in columns else name
        check_option(name in choices, "--by", f"one of {', '.join(choices)}", column)
        count = len(np.unique(self.predictions[split].get_column(name)))
        expected = f"a column with at most {_MAX_VALUE_COUNT} values"
        check_option(count <= _MAX_VALUE_COUNT, "--by", expected, f"{column}, with {count}")
        return {
            value or "(empty)": self.task.compute_metrics(part)
            for value, part in sorted(self.predictions[split].group_by(name).items())
        }

    @classmethod
    def read(cls, run: RunDirectory) -> Self:
        """Recompute the metrics of a finished run, or raise MienError if it has no predictions.

        Args:
            run: The run to read.

        Returns:
            Its summary.

        Raises:
            MienError: If the run is unfinished, or its predictions.csv is missing or damaged.
        """
        results = run.read_finished_results()
        if not (by_split := run.read_predictions()):
            raise MienError(f"{run.predictions}: missing; score the run again")
        return cls(results, by_split, run.read_curves(), Gallery.read(run.gallery))

    @property
    def task(self) -> Task[Any]:
        """The run's task."""
        return TASKS[self.results["task"]]

    def compute_accuracy_by(self, column: str, split: str) -> list[tuple[str, int, float]]:
        """Return each group's or fold's name, size and accuracy, lowest accuracy first.

        Args:
            column: `group` or `fold`.
            split: An evaluated split.

        Returns:
            A row per value; none if a sample has no known subject or fold.
        """
        predictions = self.predictions[split]
        values, _, inverse, sizes = np.unique_all(predictions.get_column(column))
        names = list(map(str, values))
        if not all(name and not name.startswith(DUPLICATE_GROUP_PREFIX) for name in names):
            return []
        accuracies = np.bincount(inverse, predictions.y_pred == predictions.y_true) / sizes
        return sorted(zip(names, sizes, accuracies, strict=True), key=lambda row: row[2])

    def list_errors(self, split: str) -> list[dict[str, Any]]:
        """Return the most confident misclassifications.

        Args:
            split: An evaluated split.

        Returns:
            Each sample's fields, with `predicted` and `confidence`.
        """
        predictions = self.predictions[split]
        errors: dict[str, dict[str, Any]] = {}  # by id, since repeated folds score a sample again
        for index in predictions.rank_errors():
            sample, output = predictions.samples[index], predictions.outputs[index]
            fields = {"predicted": predictions.classes[output.argmax()], "confidence": output.max()}
            errors.setdefault(sample.id, sample._asdict() | fields)
            if len(errors) == _MAX_ERROR_COUNT:
                break
        return list(errors.values())

    def write_report(self, run: RunDirectory, breakdown: Any = None) -> None:
        """Write the report.html of `run`.

        Args:
            run: The directory to write into.
            breakdown: A column's name, and the result of `score_by` for each split.
        """
        write_page(run.report, "run.html", title=run.title, run=self, breakdown=breakdown)


def add_results(
    run: RunDirectory, run_metadata: dict[str, Any], by_split: Mapping[str, Any], gallery: Gallery
) -> dict[str, Any]:
    """Store predictions beside those of other splits, and rewrite all that depends on them.

    Args:
        run: The locked run.
        run_metadata: Fields for results.json. Those under a split's name go beside its metrics.
        by_split: The new predictions.
        gallery: The new images for the report.

    Returns:
        The content of results.json.
    """
    results = {"format": 0, "versions": _get_versions(), **run.read_results(), **run_metadata}
    gallery = Gallery.merge([Gallery.read(run.gallery), gallery])
    known = {**run.read_predictions(), **by_split}
    ordered = {split: known[split] for split in EVALUATED_SPLITS if split in known}
    samples = [sample for part in ordered.values() for sample in part.samples]
    results["columns"] = list({name: None for sample in samples for name, _ in sample.metadata})
    summary = RunSummary(results | {"format": RUN_FORMAT}, ordered, run.read_curves(), gallery)
    run.write_predictions(summary.task, ordered)
    summary.write_report(run)
    write_json(run.gallery, asdict(gallery))
    write_json(run.results, summary.results)  # last, because it marks the run as finished
    return summary.results


@cache
def _get_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"mien": __version__, "python": python_version(), **libraries}
