"""A CSV file with the columns `path,label[,group][,split]`. Paths are relative to its directory."""

import math
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from mien.data.readers.answers import read_answer_rows
from mien.data.readers.class_directories import CLIPS, IMAGES, SampleKind
from mien.data.readers.columns import RATER_HEADER, resolve_columns
from mien.data.readers.layout import DEFAULT_LAYOUT, Layout
from mien.data.readers.raters import merge_raters
from mien.data.table import Box, Sample, SampleTable
from mien.data.targets import TARGET_STRATUM, parse_label_targets, parse_targets
from mien.data.vocabulary import parse_split
from mien.errors import MienError
from mien.io.answers import ANSWERS_NAME, is_answer_file
from mien.io.csv_files import MissingHeaderError, read_records, unescape_cell
from mien.io.directories import find_file, find_path

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_RESERVED_HEADER = re.compile(
    "id|group|split|fold|label|predicted|source|anomaly|metadata|ratings"
    "|(p|true|predicted|low|high|manifest)_.*",
    re.DOTALL,
)
_BOX_ROLES = {name: name for name in ("box", *Box._fields)}
_BOX_ROLES |= {"xmin": "x1", "ymin": "y1", "xmax": "x2", "ymax": "y2"}


def read_manifest(
    root: Path, kind: SampleKind = IMAGES, layout: Layout = DEFAULT_LAYOUT
) -> SampleTable:
    """Read a user's dataset from a CSV manifest.

    Args:
        root: The manifest, or a directory that contains it.
        kind: The sample type. A manifest of clips may also have box columns.
        layout: The header of each column role, or whether to detect the roles.

    Returns:
        The samples, sorted by id, so that the row order changes neither split nor fingerprint.

    Raises:
        MienError: If the manifest is missing, its columns are ambiguous, or a row is invalid.
    """
    csv_path = root if root.is_file() else _find_manifest(root)
    base = root if root.is_dir() else root.parent
    rows, columns = _read_rows(csv_path, kind, layout)
    locations = {line: f"{csv_path}, line {line}" for line in rows}
    targets = _parse_targets(rows, locations, columns, layout)
    samples: dict[int, Sample] = {}
    lines_by_path: dict[str, dict[str, int]] = {}  # and then by rater
    spellings: dict[tuple[str, str], str] = {}
    roles = ("path", "rater") if layout.task else ("path", "label", "rater")
    required = [role for role in roles if role in columns]
    headers = filter(None, next(iter(rows.values()), ()))
    others = {header: _name_column(header) for header in headers if header not in columns.values()}
    for line, cells in rows.items():
        location = locations[line]
        row = select_cells(cells, columns, required, location)
        path = _resolve_path(csv_path, row["path"])
        if not (path.is_file() or (kind is CLIPS and path.is_dir())):
            raise MienError(f"{location}: there is no file {path}")
        label, group, rater = (
            normalize_name(role, unescape_cell(row.get(role, "")), spellings, location)
            for role in ("label", "group", "rater")
        )
        lines = lines_by_path.setdefault(os.path.abspath(path), {})  # noqa: PTH100, to collapse ..
        if (first_line := lines.setdefault(rater, line)) != line:
            advice = f", by {rater}" if rater else "; for several ratings, add a rater column"
            raise MienError(f"{location}: {row['path']} is already on line {first_line}{advice}")
        split = _parse_split(row["split"], columns["split"], location) if row.get("split") else ""
        sample_id, box = Path(os.path.relpath(path, base)).as_posix(), parse_box(row, location)
        metadata = tuple((name, unescape_cell(cells[header])) for header, name in others.items())
        sample = Sample(sample_id, label, path, group, split, subject_box=box, metadata=metadata)
        if layout.task:
            sample = sample._replace(label=TARGET_STRATUM, targets=targets[line])
        samples[line] = sample
    check_optional_columns(csv_path, samples)
    merged = list(samples.values())
    if any(len(lines) > 1 for lines in lines_by_path.values()):
        merged = []
        for lines in lines_by_path.values():
            by_rater = {rater: (samples[line], locations[line]) for rater, line in lines.items()}
            merged.append(merge_raters(by_rater, layout.task))
    return SampleTable(csv_path, sorted(merged, key=lambda item: item.id), has_user_classes=True)


def _read_rows(
    csv_path: Path, kind: SampleKind, layout: Layout
) -> tuple[dict[int, dict[str, str]], dict[str, str]]:
    """Return the cells by line number and header, and the header of each role."""
    roles = ("path",) if layout.targets else ("path", "label")
    headers = {role: (layout.columns.get(role) or role).lower() for role in roles}
    headers |= {f"target {name}": name.lower() for name in layout.targets}
    try:
        if is_answer_file(csv_path):
            items = [header for role, header in headers.items() if role != "path"]
            rows = read_answer_rows(csv_path, items, use_names="group" not in layout.columns)
        else:
            rows = dict(read_records(csv_path, list(headers.values())))
    except MissingHeaderError as error:
        options = "--data.targets" if layout.task else "--data.columns.label"
        error.add_note(f"name other headers with --data.columns.path and {options}")
        if not layout.task:
            error.add_note("numeric columns need --data.task and --data.targets")
        raise
    if not rows:
        return rows, {}
    first_row = rows[min(rows)]
    if kind is CLIPS:
        headers |= find_box_columns(first_row)
    paths = (_resolve_path(csv_path, cells[headers["path"]]) for cells in rows.values())
    by_path = dict(zip(map(os.path.abspath, paths), rows.values(), strict=True))
    rater_header = next(filter(RATER_HEADER.fullmatch, first_row), None)
    if rater_header and len(by_path) < len(rows) and "rater" not in layout.columns:
        headers["rater"] = rater_header
    return rows, resolve_columns(csv_path, list(by_path.values()), headers, layout)


def _resolve_path(csv_path: Path, cell: str) -> Path:
    return csv_path.parent / unescape_cell(cell).replace("\\", "/")


def _parse_targets(
    rows: dict[int, dict[str, str]],
    locations: dict[int, str],
    columns: dict[str, str],
    layout: Layout,
) -> dict[int, dict[str, float]]:
    """Return each line's targets, from the target columns or else from the label."""
    if not (layout.task and rows):
        return {}

    def read_column(header: str) -> dict[str, str]:
        return {locations[line]: unescape_cell(cells[header]) for line, cells in rows.items()}

    if layout.targets:
        texts = {name: read_column(name.lower()) for name in layout.targets}
        return dict(zip(rows, parse_targets(layout.task, texts), strict=True))
    labels = read_column(columns["label"])
    return dict(zip(rows, parse_label_targets(layout.task, labels), strict=True))


def _name_column(header: str) -> str:
    """Prefix a header that predictions.csv has a column of its own for."""
    return f"manifest_{header}" if _RESERVED_HEADER.fullmatch(header) else header


def select_cells(
    cells: Mapping[str, str], columns: Mapping[str, str], required: Collection[str], location: str
) -> dict[str, str]:
    """Select the cells of a row that have a role.

    Args:
        cells: The row's cells by header.
        columns: The header of each role.
        required: The roles whose cells must not be empty.
        location: The file and line, for the error message.

    Returns:
        The cells by role.

    Raises:
        MienError: If a required cell is empty.
    """
    if empty_roles := [role for role in required if not cells[columns[role]]]:
        raise MienError(f"{location}: the {empty_roles[0]} is empty")
    return {role: cells[header] for role, header in columns.items()}


def normalize_name(role: str, text: str, seen: dict[tuple[str, str], str], location: str) -> str:
    """Normalize a label or group name, and check it against the earlier rows for typos.

    Args:
        role: The column's role, `label` or `group`.
        text: The cell.
        seen: The first spelling of each name, by role and case-folded name. Updated in place.
        location: The file and line, for the error message.

    Returns:
        `text` in Unicode NFC, with whitespace collapsed.

    Raises:
        MienError: If an earlier row has the same name in another letter case or Unicode form.
    """
    text = " ".join(unicodedata.normalize("NFC", text.replace("\0", "")).split())
    key = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", text))).rstrip(".")
    if (first := seen.setdefault((role, key.casefold()), text)) != text:
        raise MienError(f"{location}: the {role} '{text}' is spelt '{first}' in an earlier row")
    return text


def check_optional_columns(csv_path: Path, rows: Mapping[int, object]) -> None:
    """Check that the group and the split are each set in all rows or in none.

    Args:
        csv_path: The CSV file, for the error message.
        rows: Objects with the attributes `group` and `split`, by line number.

    Raises:
        MienError: If either attribute is empty in only some of the rows.
    """
    for role in ("group", "split"):
        lines = [line for line, row in rows.items() if not getattr(row, role)]
        if 0 < len(lines) < len(rows):
            location = f"{csv_path}, line {lines[0]}"
            raise MienError(f"{location}: the {role} is empty, but other rows have one")


def find_box_columns(headers: Collection[str]) -> dict[str, str]:
    """Return the header of each box role (`box`, `x1`, `y1`, `x2`, `y2`) that is in `headers`."""
    return {role: header for header, role in _BOX_ROLES.items() if header in headers}


def parse_box(row: dict[str, str], location: str) -> Box | None:
    """Parse a bounding box from one cell of four numbers, or from four cells.

    Args:
        row: The row's cells by role.
        location: The file and line, for the error message.

    Returns:
        The box, or None if its cells are missing or empty.

    Raises:
        MienError: If the cells are not a finite, non-negative box of at least 2x2 pixels.
    """
    coordinates = (row.get(name, "").replace(",", ".") for name in Box._fields)
    if not (text := (row.get("box") or " ".join(coordinates)).strip("[]() ")):
        return None
    with suppress(ValueError, TypeError):
        box = Box(*map(float, re.split(r"[\s,;]+", text)))
        if 0 <= box.x1 <= box.x2 - 2 < math.inf and 0 <= box.y1 <= box.y2 - 2 < math.inf:
            return box
    raise MienError(f"{location}: a box is its left, top, right and bottom in pixels, not '{text}'")


def _find_manifest(root: Path) -> Path:
    if is_answer_file(root / ANSWERS_NAME):
        return root / ANSWERS_NAME
    path = find_file(root, "manifest.csv") or find_file(root, "manifest.xlsx")
    path = path or find_path(root, lambda path: path.suffix.lower() == ".csv")
    if path := path or find_path(root, lambda path: path.suffix.lower() == ".xlsx"):
        return path
    raise MienError(f"{root}: contains no CSV manifest")


def _parse_split(value: str, header: str, location: str) -> str:
    """Parse a split name, or a boolean in a column such as `is_train` or `is_test`."""
    header_splits = [split for split in ("train", "val", "test") if split in header]
    if len(header_splits) != 1 or value.lower() not in _BOOLEANS:
        return parse_split(value, location)
    other_split = "test" if header_splits == ["train"] else "train"
    return header_splits[0] if _BOOLEANS[value.lower()] else other_split
