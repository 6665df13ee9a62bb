"""One row per track or subject and time bin, with its visible time and mean prediction."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from mien.errors import check_option
from mien.inference.records import TIME_RESOLUTION, Face, Record, create_face
from mien.inference.writers.durations import FrameAggregator
from mien.inference.writers.record_file import encode_csv, is_csv
from mien.inference.writers.subjects import SubjectNames
from mien.io.files import open_atomic
from mien.io.video import FrameRange
from mien.serialization.metadata import ModelMetadata
from mien.tasks import DETECTION, TASKS

_MIN_BIN_SECONDS = 0.1


class Summary(FrameAggregator):
    """Averages each track's unsmoothed predictions, weighted by the frames' durations.

    Args:
        path: The CSV file.
        bin_seconds: The length of a bin, or None for one bin per video.
        metadata: The model's metadata.
        frame_range: The analyzed frames of each video.
        names: Merges the tracks of each subject that it names.
        clocks: The start of each source for which it is known.

    Raises:
        MienError: If `path` is not a CSV file, or `bin_seconds` is too small.
    """

    def __init__(
        self,
        path: Path,
        bin_seconds: float | None,
        metadata: ModelMetadata,
        frame_range: FrameRange,
        names: SubjectNames | None = None,
        clocks: Mapping[str, datetime] | None = None,
    ) -> None:
        super().__init__(frame_range)
        check_option(is_csv(path), "--summary", "a file that ends in .csv", path)
        is_valid = bin_seconds is None or bin_seconds >= _MIN_BIN_SECONDS
        check_option(is_valid, "--bin", f"at least {_MIN_BIN_SECONDS} s", bin_seconds)
        self.path, self._bin_seconds = path, bin_seconds or math.inf
        self._task = TASKS[metadata.task]
        self._classes = [] if self._task is DETECTION else metadata.classes
        example = create_face(metadata, None, np.zeros(5), np.zeros(len(metadata.classes)))
        self._columns = list(self._list_values(example))
        self._names, self._clocks = names, dict(clocks or {})
        self._rows: list[dict[str, Any]] = []
        # By subject, or else by track, and then by bin index
        self._sums: dict[tuple[str, int, int], Any] = defaultdict(float)
        self._source, self._start, self._end = "", math.inf, 0.0

    def add_record(self, record: Record) -> None:
        if "clock" in record:
            start = datetime.fromisoformat(record["clock"]) - timedelta(seconds=record["time"] or 0)
            self._clocks.setdefault(str(record["source"]), start)
        super().add_record(record)

    def add_frame(self, source: str, start: float, end: float, faces: list[Face]) -> None:
        self._source, self._start, self._end = source, min(self._start, start), end
        subjects = self._names.name_faces(source, faces) if self._names else [""] * len(faces)
        for index, seconds in self._divide_into_bins(start, end):
            for face, subject in zip(faces, subjects, strict=True):
                values = np.array([1, *self._list_values(face).values()])
                self._sums[subject, 0 if subject else face["track"] or 0, index] += seconds * values

    def finish_source(self) -> None:
        for subject in self._names.list_subjects(self._source) if self._names else ():
            for index, _ in self._divide_into_bins(self._start, self._end):
                self._sums.setdefault((subject, 0, index), [0.0])  # a row, even if it was not seen
        for (subject, track, index), (seconds, *sums) in sorted(self._sums.items()):
            bin_start, bin_end = self._get_bin_limits(index)
            start, end = max(bin_start, self._start), min(bin_end, self._end)
            numbers = {"start": start, "end": end, "seconds_visible": seconds}
            numbers |= {
                name: total / seconds for name, total in zip(self._columns, sums, strict=False)
            }
            row = {"source": self._source, "subject": subject, "track": track or None}
            if clock := self._clocks.get(self._source):
                row["clock"] = (clock + timedelta(seconds=start)).isoformat(timespec="milliseconds")
            self._rows.append(row | {key: round(float(value), 6) for key, value in numbers.items()})
        self._sums.clear()
        self._start = math.inf

    def write_files(self) -> None:
        header = [
            "source",
            *["subject"] * bool(self._names),
            "track",
            *["clock"] * bool(self._clocks),
        ]
        header += ["start", "end", "seconds_visible", *self._columns]
        with open_atomic(self.path) as file:
            file.write(encode_csv([header, *(map(row.get, header) for row in self._rows)]))
        if self._names:
            self._names.log_problems()

    def _divide_into_bins(self, start: float, end: float) -> Iterator[tuple[int, float]]:
        """Yield the index of each bin that a time span overlaps, and the overlap in seconds."""
        for index in range(int(start / self._bin_seconds), int(end / self._bin_seconds) + 1):
            bin_start, bin_end = self._get_bin_limits(index)
            if (seconds := min(end, bin_end) - max(start, bin_start)) > TIME_RESOLUTION:
                yield index, seconds

    def _get_bin_limits(self, index: int) -> tuple[float, float]:
        return index * self._bin_seconds if index else 0.0, (index + 1) * self._bin_seconds

    def _list_values(self, face: Face) -> dict[str, float]:
        if "values" in face:
            return {f"mean_{name}": value for name, value in face["values"].items()}
        labels = self._task.list_labels(face).values()
        return {f"fraction_{name}": name in labels for name in self._classes}
