"""A run directory: its files, and the lock on them."""

import csv
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from mien.errors import Interrupted, MienError
from mien.io.csv_files import read_records, unescape_cell
from mien.io.files import write_text
from mien.runs.tables import format_csv
from mien.serialization.config_file import Config, read_config
from mien.serialization.json_file import read_json
from mien.serialization.migrations import CONFIG_FORMAT, migrate_results
from mien.serialization.paths import BEST_CHECKPOINT_NAME
from mien.tasks import DETECTION, TASKS, Task

EVALUATED_SPLITS = ("val", "test")
_LOCK_NAME = ".lock"


@dataclass
class RunDirectory:
    """The directory at `path`, which need not exist yet. Its attributes are its files' paths."""

    path: Path

    def __post_init__(self) -> None:
        self.config = self.path / "config.yaml"
        self.best = self.path / BEST_CHECKPOINT_NAME
        self.last = self.path / "last.ckpt"
        self.metrics = self.path / "metrics.csv"
        self.predictions = self.path / "predictions.csv"
        self.splits = self.path / "splits.csv"
        self.results = self.path / "results.json"
        self.report = self.path / "report.html"
        self.gallery = self.path / "gallery.json"
        self.wandb = self.path / "wandb.json"

    @property
    def title(self) -> str:
        """The directory's name, with that of its experiment if it is a fold or a seed."""
        *parents, title = self.path.resolve().parts
        while parents and title.startswith(("fold_", "seed_")):
            title = f"{parents.pop()} / {title}"
        return title

    def get_fold(self, index: int) -> "RunDirectory":
        """Return the run of one cross-validation fold.

        Args:
            index: The fold's index, from 0.

        Returns:
            Its directory, which need not exist.
        """
        return RunDirectory(self.path / f"fold_{index}")

    def list_folds(self) -> list["RunDirectory"]:
        """Return the folds that have been started, in order.

        Returns:
            The directories, by ascending fold index.
        """
        suffixes = (path.name.removeprefix("fold_") for path in self.path.glob("fold_*"))
        return list(map(self.get_fold, sorted(map(int, filter(str.isdecimal, suffixes)))))

    def check_empty(self) -> None:
        """Raise MienError unless the directory is new or empty.

        Raises:
            MienError: If `path` is a file, or has entries other than the lock.
        """
        if self.path.is_file() or self._list_entries():
            problem = "already exists and is not empty; choose another --run_dir"
            raise MienError(f"{self.path}: {problem}")

    @contextmanager
    def lock(self, *, is_new: bool = False) -> Iterator[None]:
        """Create the directory if need be, and be its only writer.

        Args:
            is_new: Whether the directory must be empty.

        Yields:
            None, while the lock is held.

        Raises:
            MienError: If another process holds the lock, or `is_new` and it is not empty.
        """
        if is_new:
            self.check_empty()
        new_parents = [parent for parent in self.path.parents if not parent.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK_NAME).acquire(blocking=False)
        except Timeout as error:
            raise MienError(f"{self.path}: another mien command is writing to this run") from error
        with lock:
            try:
                if is_new:
                    self.check_empty()
                yield
            finally:
                with suppress(OSError):
                    (self.path / _LOCK_NAME).unlink()
                    for directory in (self.path, *new_parents):
                        directory.rmdir()  # succeeds only if the command wrote nothing

    @contextmanager
    def discard_failed_start(self) -> Iterator[None]:
        """Delete a new run's files if it fails before its first epoch ends. Needs a lock.

        Yields:
            None. An exception from the block is re-raised.
        """
        was_empty = not self._list_entries()
        try:
            yield
        except BaseException as error:
            # These errors advise --resume, which needs only config.yaml.
            is_resumable = isinstance(error, Interrupted | KeyboardInterrupt | OSError)
            has_progress = any(file.exists() for file in (self.metrics, self.best, self.last))
            if was_empty and not has_progress and not (is_resumable and self.config.exists()):
                for entry in self._list_entries():
                    (shutil.rmtree if entry.is_dir() else Path.unlink)(entry)
            raise

    def _list_entries(self) -> list[Path]:
        return [entry for entry in self.path.glob("*") if entry.name != _LOCK_NAME]

    def write_config(self, config: Config) -> None:
        """Write config.yaml, with its format number.

        Args:
            config: The run's complete settings.
        """
        config = {"format": CONFIG_FORMAT} | config
        write_text(self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def read_config(self) -> Config:
        """Return the settings in config.yaml; none if it is missing.

        Returns:
            The migrated settings.
        """
        return read_config(self.config) if self.config.is_file() else {}

    def write_metrics(self, epochs: list[dict[str, float]]) -> None:
        """Write metrics.csv, with a row for each of `epochs`.

        Args:
            epochs: The logged values of each epoch.
        """
        rows = [{name: f"{value:.6g}" for name, value in epoch.items()} for epoch in epochs]
        write_text(self.metrics, format_csv(rows, escape=str))  # -1e-05 is not a formula

    def read_metrics(self) -> list[dict[str, str]]:
        """Return the rows of metrics.csv; none if it is missing.

        Returns:
            The cells by column name, for each epoch.
        """
        records = read_records(self.metrics, ["epoch"]) if self.metrics.exists() else ()
        return [epoch for _, epoch in records if epoch["epoch"].isdecimal()]

    def read_curves(self) -> list[list[dict[str, str]]]:
        """Return the epochs of each fold, or of the run itself.

        Returns:
            The result of `read_metrics` for each.
        """
        return [run.read_metrics() for run in self.list_folds() or [self]]

    def read_results(self) -> dict[str, Any]:
        """Return results.json in the current format; an empty dict if it is missing.

        Returns:
            The migrated results.
        """
        return migrate_results(read_json(self.results), self.results)

    def read_finished_results(self) -> dict[str, Any]:
        """Return results.json, or raise MienError if this is a study or an unfinished run.

        Returns:
            The migrated results.

        Raises:
            MienError: If the results have no fingerprint.
        """
        if "fingerprint" not in (results := self.read_results()):
            study_reason = "it is a study; name its models' directories"
            reason = study_reason if results else "it has no results.json"
            raise MienError(f"{self.path}: not a finished run, as {reason}")
        return results

    def write_predictions(self, task: Task[Any], by_split: Mapping[str, Any]) -> None:
        """Write predictions.csv, with text escaped for spreadsheets.

        Args:
            task: The task, which defines the columns.
            by_split: The predictions of each split.
        """
        rows = []
        for split, part in by_split.items():
            metadata = {sample.id: dict(sample.metadata) for sample in part.samples}
            rows += [row | metadata[row["id"]] for row in task.format_rows(part, split)]
        write_text(self.predictions, format_csv(rows))

    def read_predictions(self) -> dict[str, Any]:
        """Read predictions.csv.

        Returns:
            The predictions by split; none if that file or results.json is missing.

        Raises:
            MienError: If the file is malformed, or does not match results.json.
        """
        if not ((results := self.read_results()) and self.predictions.exists()):
            return {}
        rows: dict[str, list[dict[str, str]]] = {}
        try:
            with self.predictions.open(encoding="utf-8-sig", newline="") as file:
                header = list(map(unescape_cell, next(reader := csv.reader(file))))
                for cells in reader:
                    row = dict(zip(header, map(unescape_cell, cells), strict=True))
                    rows.setdefault(row["split"], []).append(row)
            splits = [split for split in rows if split in EVALUATED_SPLITS and split in results]
            return {split: _parse_predictions(rows[split], results, split) for split in splits}
        except (ValueError, KeyError, StopIteration, csv.Error) as error:
            problem = f"damaged, edited or sorted ({error}); delete it and score the run again"
            raise MienError(f"{self.predictions}: {problem}") from error

    def has_results(self, splits: Sequence[str]) -> bool:
        """Return whether all of `splits` have been evaluated.

        Args:
            splits: The split names.

        Returns:
            True if both results.json and predictions.csv have them.
        """
        return self.read_predictions().keys() >= set(splits)

    def is_newer_than(self, members: Sequence["RunDirectory"]) -> bool:
        """Return whether its results were written after those of all `members`.

        Args:
            members: The finished runs that this run combines.

        Returns:
            False if any results.json of theirs has a later modification time.
        """
        mtime = self.results.stat().st_mtime
        return all(member.results.stat().st_mtime <= mtime for member in members)

    def delete_results(self) -> None:
        """Delete all that describes best.ckpt. Call this before replacing that file."""
        for file in (self.results, self.predictions, self.report, self.gallery):
            file.unlink(missing_ok=True)


def _parse_predictions(rows: list[dict[str, str]], results: dict[str, Any], split: str) -> Any:
    """Parse the `rows` of `split`, and raise ValueError unless `results` describes them."""
    task, stored = TASKS[results["task"]], results[split]
    name = task.postprocessor_name
    postprocessors = results.get(f"fold_{name}s") or {"": results.get(name, 1.0)}
    predictions = replace(task.parse_rows(rows), postprocessors=postprocessors)
    if columns := results.get("columns"):
        pairs = zip(predictions.samples, rows, strict=True)
        samples = [s._replace(metadata=tuple((k, row[k]) for k in columns)) for s, row in pairs]
        predictions = replace(predictions, samples=samples)
    if (count := len(predictions.samples)) != stored["n"]:
        raise ValueError(f"it has {count} {split} samples, expected {stored['n']}")
    if stored.get("rows") not in (None, predictions.checksum):
        raise ValueError(f"the checksum of its {split} rows does not match")
    if task is DETECTION and "rows" not in stored:  # below format 4, a detector has no checksum
        for metric, value in task.compute_scores(predictions).items():
            if not abs(value - stored[metric]) <= 1e-6:
                raise ValueError(f"its {split} {metric} is {value:.6f}, expected {stored[metric]}")
    return predictions


def create_run_path(name: str) -> Path:
    """Return `checkpoints/<name>-<time>`, to the microsecond so that concurrent runs differ.

    Args:
        name: The prefix of the directory's name.

    Returns:
        A relative path. No directory is created.
    """
    return Path("checkpoints", f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}")
