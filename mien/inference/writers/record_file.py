"""The JSON Lines or CSV output of `predict`: writing it, and reading it back for `--resume`.

Records are written unbuffered and one at a time, so an interrupted job keeps them.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mien.errors import MienError
from mien.inference.records import (
    BOX_COLUMNS,
    Face,
    Record,
    create_face,
    flatten_record,
    list_columns,
)
from mien.io.csv_files import escape_cell, unescape_cell
from mien.io.files import attach_error_path
from mien.io.video import TIME_TOLERANCE, FrameRange
from mien.serialization.metadata import ModelMetadata
from mien.tasks import TASKS


def is_csv(path: Path) -> bool:
    """Return whether the suffix of `path` selects CSV instead of JSON Lines."""
    return path.suffix.lower() == ".csv"


def encode_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    """Serialize CSV rows.

    Args:
        rows: The cells of each row. Strings are escaped with `escape_cell`.

    Returns:
        UTF-8 lines that end in LF.
    """
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    for row in rows:
        writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in row)
    return _encode_text(buffer.getvalue())


class RecordWriter:
    """Writes records as JSON Lines or CSV, with a CSV header at the start of the file.

    Args:
        file: An unbuffered file.
        path: Its name, which selects the format.
        metadata: The model's metadata.
        resume_offset: Continue an existing file from this byte offset. Records that it already
            has from there on are verified instead of written.
        is_live: Whether the records have a `clock`.

    Attributes:
        is_verifying: Whether every record so far was already in the resumed file.
    """

    def __init__(
        self,
        file: BinaryIO,
        path: Path,
        metadata: ModelMetadata,
        resume_offset: int | None = None,
        is_live: bool = False,
    ) -> None:
        self._file, self._path, self._metadata = file, path, metadata
        self._columns = list_columns(metadata, is_live=is_live)
        self.is_verifying = resume_offset is not None
        if resume_offset:
            file.seek(resume_offset)
        elif is_csv(path):
            self._write_bytes(encode_csv([self._columns]))

    def write_record(self, record: Record) -> None:
        """Write or verify one record. A failed write is rolled back.

        Args:
            record: The next record.

        Raises:
            MienError: If it differs from the record that a resumed file has at this position.
        """
        if is_csv(self._path):
            rows = flatten_record(record, self._metadata)
            self._write_bytes(encode_csv(map(row.get, self._columns) for row in rows))
        else:
            self._write_bytes(_encode_text(json.dumps(record) + "\n"))

    def check_complete(self) -> None:
        """Check that a resumed file has no further records.

        Raises:
            MienError: If it has more records than were predicted.
        """
        if self.is_verifying and self._file.read(1):
            raise _create_mismatch_error(self._path)

    def _write_bytes(self, content: bytes) -> None:
        with attach_error_path(self._path):
            existing = self._file.read(len(content)) if self.is_verifying else b""
            if not content.startswith(existing):
                raise _create_mismatch_error(self._path)
            self.is_verifying = existing == content
            byte_count = len(existing)
            try:
                while byte_count < len(content):
                    byte_count += self._file.write(content[byte_count:])
            except OSError:
                with suppress(OSError):  # a pipe cannot be truncated
                    self._file.truncate(self._file.tell() - byte_count)
                raise


class ResumePoint(NamedTuple):
    """The start of the last source in the file. It may be incomplete, so it is predicted again."""

    input_index: int = 0
    byte_offset: int = 0


class PreviousOutput:
    """An existing output file, validated against the current command.

    Args:
        path: The JSON Lines or CSV file.
        inputs: The current command's inputs, in order.
        metadata: The model's metadata.
        frame_range: The analyzed frames of each video.

    Raises:
        MienError: If the records in `path` do not match `metadata`, `frame_range` and a prefix of
            `inputs`.
    """

    def __init__(
        self, path: Path, inputs: Sequence[Path], metadata: ModelMetadata, frame_range: FrameRange
    ) -> None:
        self._path, self._inputs, self._metadata = path, inputs, metadata
        self._task, self._columns = TASKS[metadata.task], list_columns(metadata)
        self.resume_point, previous = ResumePoint(), None
        for record, point in self._match_inputs():
            if (frame := record.get("frame")) is not None:
                step = 0 if previous is None or point != self.resume_point else frame - previous
                time = record["time"] or 0
                is_in_range = frame_range.start - TIME_TOLERANCE <= time < frame_range.end
                if not is_in_range or (step > 0 and step != frame_range.every):
                    raise _create_mismatch_error(path)
            self.resume_point, previous = point, frame

    def read_records(self) -> Iterator[tuple[Record, bool]]:
        """Read the file's current contents.

        Yields:
            Each record, and whether it precedes the resume point.
        """
        for record, point in self._match_inputs():
            yield record, point < self.resume_point

    def _match_inputs(self) -> Iterator[tuple[Record, ResumePoint]]:
        """Yield each record with the start of its source. A repeated input is one source."""
        sources = groupby(enumerate(map(str, self._inputs)), key=lambda pair: pair[1])
        for name, records in groupby(self._parse_records(), key=lambda pair: pair[0]["source"]):
            source, indexed_inputs = next(sources, (None, None))
            if indexed_inputs is None or name != self._encode_source(str(source)):
                mismatch = f"has records of {name}, expected {source or 'no more'}"
                raise MienError(f"{self._path}: {mismatch}; --resume needs the same inputs")
            point = None
            for record, byte_offset in records:
                point = point or ResumePoint(next(indexed_inputs)[0], byte_offset)
                yield record | {"source": source}, point

    def _encode_source(self, source: str) -> str:
        return _encode_text(escape_cell(source)).decode() if is_csv(self._path) else source

    def _parse_records(self) -> Iterator[tuple[Any, int]]:
        """Yield each record with its byte offset."""
        try:
            with self._path.open("rb") as file:
                yield from self._read_csv(file) if is_csv(self._path) else self._read_json(file)
        except (ValueError, KeyError, TypeError, csv.Error) as error:
            reason = f"it is not this model's output ({error})"
            raise MienError(f"{self._path}: cannot be resumed, as {reason}") from error

    def _read_json(self, file: BinaryIO) -> Iterator[tuple[Any, int]]:
        expected_columns = self._columns[self._columns.index("track") + 1 : -1]
        for line in _read_complete_lines(file):
            record = json.loads(line)
            if not isinstance(record["source"], str):
                raise ValueError("a record has no source")
            for face in record.get("faces", ()):
                if list(self._task.flatten_prediction(face)) != expected_columns:
                    raise ValueError(f"expected the classes {', '.join(self._metadata.classes)}")
            yield record, file.tell() - len(line)

    def _read_csv(self, file: BinaryIO) -> Iterator[tuple[Any, int]]:
        indexed_rows = self._read_csv_rows(file)
        for _, group in groupby(indexed_rows, lambda pair: (pair[0]["source"], pair[0]["frame"])):
            rows, byte_offsets = zip(*group, strict=True)
            yield self._parse_rows(rows), byte_offsets[0]

    def _read_csv_rows(self, file: BinaryIO) -> Iterator[tuple[dict[str, str], int]]:
        reader = csv.reader(line.decode() for line in _read_complete_lines(file))
        header = self._columns
        if next(reader, header) != header:  # an empty file is valid
            raise ValueError(f"expected the columns {', '.join(header)}")
        byte_offset = file.tell()
        for row in reader:
            if len(row) < len(header) and not file.read(1):  # truncated inside a quoted cell
                return
            yield dict(zip(header, row, strict=True)), byte_offset
            byte_offset = file.tell()

    def _parse_rows(self, rows: Sequence[dict[str, str]]) -> Record:
        """Invert `flatten_record`."""
        first = rows[0]
        if first["error"]:
            return {"source": first["source"], "error": unescape_cell(first["error"])}
        faces = [self._parse_face(row) for row in rows if row["score"]]
        frame = int(first["frame"]) if first["frame"] else None
        time = float(first["time"]) if first["frame"] else None
        return {"source": first["source"], "frame": frame, "time": time, "faces": faces}

    def _parse_face(self, row: dict[str, str]) -> Face:
        box = np.array([row[column] for column in (*BOX_COLUMNS, "score")], float)
        prefix, track = self._task.output_prefix, int(row["track"]) if row["track"] else None
        output = np.array([row.get(prefix + name, 0) for name in self._metadata.classes], float)
        return create_face(self._metadata, track, box, output)


def _read_complete_lines(file: BinaryIO) -> Iterator[bytes]:
    return (line for line in file if line.endswith(b"\n"))


def _encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, escaping the surrogates of undecodable file names."""
    return text.encode(errors="backslashreplace")


def _create_mismatch_error(path: Path) -> MienError:
    advice = "--resume needs the same model, options and files as before"
    return MienError(f"{path}: its records differ from this command's; {advice}")
