"""Tolerant parsing of hand-written and spreadsheet-exported CSV files, and formula escaping."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from mien.errors import MienError
from mien.io.files import check_file_size
from mien.io.workbooks import read_worksheet

type NumberedRows = Iterator[tuple[int, list[str]]]
type Records = Iterator[tuple[int, dict[str, str]]]

_DELIMITERS = ",;\t"
_MAX_HEADER_ROW = 20  # a title or notes may precede the header
_MAX_MEGABYTES, _MAX_LINE_COUNT, _MAX_LINE_BYTES = 2000, 2_000_000, 10**6
_FORMULA_PATTERN = re.compile(r"(?!-?\d+(\.\d+)?\Z)'*[=+\-@\t\r]")


class MissingHeaderError(MienError):
    """No row has the required column names."""


def read_rows(path: Path, delimiter: str = ",", errors: str = "strict") -> NumberedRows:
    """Read the non-blank rows of a CSV file.

    Args:
        path: A UTF-8 file, with or without a byte order mark, or an .xlsx workbook.
        delimiter: The cell separator.
        errors: The handler for decoding errors, as in `open`.

    Yields:
        Each row's line number and its cells, stripped of whitespace.

    Raises:
        MienError: If the file exceeds a size limit, or is not valid UTF-8 or CSV.
    """
    if path.suffix.lower() == ".xlsx":
        yield from read_worksheet(path)
        return
    _check_size_limits(path)
    with path.open(encoding="utf-8-sig", errors=errors, newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except UnicodeDecodeError as error:
            raise MienError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from error
        except csv.Error as error:
            raise MienError(f"{path}, line {reader.line_num}: {error}") from error


def read_records(path: Path, required_columns: Collection[str], errors: str = "strict") -> Records:
    """Read the rows below the header of a CSV file, detecting the delimiter.

    Args:
        path: A UTF-8 file.
        required_columns: The lowercase column names that identify the header row.
        errors: The handler for decoding errors, as in `open`.

    Yields:
        Each row's line number and its cells by lowercase column name. Missing cells are empty.

    Raises:
        MissingHeaderError: If no header row is found.
        MienError: If a column name repeats, a row has too many cells, or `read_rows` fails.
    """
    header, rows = _find_header(path, required_columns, errors)
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise MienError(f"{path}, line {line}: more cells than the header's {len(header)}")
        yield line, dict(zip(header, cells + [""] * len(header), strict=False))


def read_headerless_rows(path: Path) -> NumberedRows:
    """Like `read_rows`, with the delimiter that splits the first row into the most cells."""
    first_rows = {delimiter: next(read_rows(path, delimiter), (0, [])) for delimiter in _DELIMITERS}
    return read_rows(path, max(first_rows, key=lambda delimiter: len(first_rows[delimiter][1])))


def parse_index(text: str, upper_bound: int) -> int | None:
    """Parse an integer in any numeric notation, such as 3, 3.0 or 3.0e+00.

    Args:
        text: The content of a cell.
        upper_bound: The exclusive maximum.

    Returns:
        The integer, or None if `text` is not an integer in `range(upper_bound)`.
    """
    try:
        value = float(text)
    except ValueError:
        return None
    return int(value) if value.is_integer() and 0 <= value < upper_bound else None


def escape_cell(cell: str) -> str:
    """Prefix `cell` with a quote if a spreadsheet would evaluate it as a formula.

    A formula that already has leading quotes gets another, so that escaping is reversible.
    """
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Reverse `escape_cell`."""
    return cell.removeprefix("'") if _FORMULA_PATTERN.match(cell) else cell


def _check_size_limits(path: Path) -> None:
    """Check the raw bytes, because parsed rows use many times more memory."""
    check_file_size(path, _MAX_MEGABYTES)
    line_count = 0
    with path.open("rb") as file:
        while chunk := file.read(_MAX_LINE_BYTES):
            line_count += (newline_count := chunk.count(b"\n") or chunk.count(b"\r"))
            if not newline_count and len(chunk) == _MAX_LINE_BYTES:
                raise MienError(f"{path}: has a line of over 1 MB, the limit")
            if line_count > _MAX_LINE_COUNT:
                raise MienError(f"{path}: has over {_MAX_LINE_COUNT:,} lines, the limit")


def _find_header(path: Path, names: Collection[str], errors: str) -> tuple[list[str], NumberedRows]:
    """Return the first row that contains all of `names`, in lowercase, and the rows below it."""
    for delimiter in _DELIMITERS:
        rows = read_rows(path, delimiter, errors)
        for line, cells in islice(rows, _MAX_HEADER_ROW):
            header = [cell.lower() for cell in cells]
            if set(names) <= set(header):
                if duplicates := [name for name in header if name and header.count(name) > 1]:
                    raise MienError(f"{path}, line {line}: duplicate column '{duplicates[0]}'")
                return header, rows
    raise MissingHeaderError(f"{path}: found no header row with the columns {', '.join(names)}")
