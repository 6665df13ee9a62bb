"""The append-only CSV file in which `mien label` stores each answer.

The latest row for a rater, path and item counts. An empty value withdraws the answer.
"""

import csv
import io
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from mien.errors import MienError
from mien.io.csv_files import escape_cell, read_records, unescape_cell
from mien.io.files import attach_error_path

ANSWERS_NAME = "answers.csv"
CANNOT_SCORE = "cannot score"  # a value of any item
ANIMAL_ITEM, BOX_ITEM, LABEL_ITEM = "animal", "box", "label"
ACCEPTED, REJECTED = "accepted", "rejected"  # the values of BOX_ITEM

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    """One row. `path` is relative to the file, and `time` is in ISO 8601."""

    rater: str
    path: str
    item: str
    value: str
    time: str


def is_answer_file(path: Path) -> bool:
    """Return whether `path` has the name and header of an answer file, in any CSV dialect."""
    return path.name == ANSWERS_NAME and path.is_file() and _read_dialect(path) is not None


def read_answers(path: Path) -> dict[int, Answer]:
    """Return the answers that count, by line number, in the order in which they were given."""
    rows = {}
    for line, cells in read_records(path, Answer._fields) if path.exists() else ():
        answer = Answer(*(unescape_cell(cells[name]) for name in Answer._fields))
        if answer.time:
            rows[line] = answer
        else:  # the last cell, which is missing if a power failure truncated the row
            log.warning("%s, line %d: has no time, so it is ignored", path, line)
    lines = list(rows)
    with suppress(ValueError, TypeError):  # a spreadsheet may sort the rows, or reformat the times
        lines = sorted(lines, key=lambda line: datetime.fromisoformat(rows[line].time))
    latest = {rows[line][:3]: line for line in lines}
    return {n: rows[n] for n in lines if rows[n].value and latest[rows[n][:3]] == n}


def append_answers(path: Path, answers: Iterable[Answer]) -> None:
    """Write `answers` through to the disk. Several threads and processes may do so at once."""
    with (
        FileLock(path.with_name(f".{path.name}.lock")),
        attach_error_path(path),
        path.open("a+b") as file,
    ):
        size, buffer = file.tell(), io.StringIO()
        if not (dialect := _read_dialect(path) if size else (",", list(Answer._fields))):
            raise MienError(f"{path}: expected the header {','.join(Answer._fields)} on line 1")
        file.seek(max(0, size - 1))
        buffer.write("" if file.read(1) in (b"", b"\n") else "\n")
        delimiter, header = dialect  # as a spreadsheet may have saved it
        writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
        writer.writerows([] if size else [header])
        for answer in map(Answer._asdict, answers):
            writer.writerow(escape_cell(answer.get(name, "")) for name in header)
        file.write(buffer.getvalue().encode())
        file.flush()
        os.fsync(file.fileno())


def _read_dialect(path: Path) -> tuple[str, list[str]] | None:
    """Return the delimiter and the header, or None if the first line is another header."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(1000).lower()
    for delimiter in ",;\t":
        header = [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]
        if set(Answer._fields) <= set(header):
            return delimiter, header
    return None
