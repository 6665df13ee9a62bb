"""Reading labeled time spans: `video,start,end,label[,group][,split][,box][,rater]`, or BORIS's."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mien.data.readers import manifest
from mien.data.readers.columns import RATER_HEADER, resolve_columns
from mien.data.readers.layout import Layout
from mien.data.recordings.boris import read_boris_spans
from mien.data.table import Box
from mien.data.vocabulary import parse_split
from mien.errors import MienError
from mien.io.clips import MAX_CLIP_SECONDS
from mien.io.csv_files import MissingHeaderError, read_records, unescape_cell
from mien.io.video import TIME_TOLERANCE, parse_seconds
from mien.ops.boxes import find_duplicate_boxes

MIN_CLIP_SECONDS = 0.1
_REQUIRED_COLUMNS = ("video", "start", "end", "label")

log = logging.getLogger(__name__)


class Span(NamedTuple):
    """One rater's label for one time span, with `start` and `end` in seconds."""

    line: int
    video: Path
    start: float
    end: float
    label: str
    group: str
    split: str
    box: Box | None
    rater: str
    other_cells: dict[str, str]

    @property
    def clip_key(self) -> tuple[Path, float, float, Box | None]:
        """What determines its clip, which several raters may share."""
        return self.video.resolve(), self.start, self.end, self.box


def read_spans(csv_path: Path) -> list[Span]:
    """Read and validate the spans in a CSV file, whose video paths are relative to its directory.

    Raises:
        MienError: If a span is invalid or repeated, or one rater's labels contradict each other.
    """
    if not csv_path.is_file():
        raise MienError(f"{csv_path}: no such file")
    rows, rater_header = _read_rows(csv_path)
    if not rows:
        raise MienError(f"{csv_path}: has no spans below its header")
    first_row = rows[0][1]
    headers = {name: name for name in _REQUIRED_COLUMNS} | manifest.find_box_columns(first_row)
    if rater_header := next(filter(RATER_HEADER.fullmatch, first_row), rater_header):
        headers["rater"] = rater_header
    # Training on clips rejects a manifest without subjects, so a missed column is reported there.
    columns = resolve_columns(
        csv_path, [row for _, row in rows], headers, Layout(needs_groups=False)
    )
    other_headers = [name for name in first_row if name and name not in columns.values()]
    spellings: dict[tuple[str, str], str] = {}
    spans: dict[object, Span] = {}
    for line, cells in rows:
        location = f"{csv_path}, line {line}"
        row = manifest.select_cells(cells, columns, _REQUIRED_COLUMNS, location)
        if not (video := csv_path.parent / row["video"].replace("\\", "/")).is_file():
            raise MienError(f"{location}: there is no file {video}")
        start, end = parse_seconds(row["start"], location), parse_seconds(row["end"], location)
        if not MIN_CLIP_SECONDS <= round(end - start, 3) <= MAX_CLIP_SECONDS:
            expected = f"a span must last from {MIN_CLIP_SECONDS} to {MAX_CLIP_SECONDS} s"
            raise MienError(f"{location}: {expected}, but this one lasts {end - start:g} s")
        label, group, rater = (
            manifest.normalize_name(role, row.get(role, ""), spellings, location)
            for role in ("label", "group", "rater")
        )
        split = parse_split(row["split"], location) if row.get("split") else ""
        others = {name: unescape_cell(cells[name]) for name in other_headers}
        box = manifest.parse_box(row, location)
        span = Span(line, video, start, end, label, group, split, box, rater, others)
        if (first := spans.setdefault((span.clip_key, rater), span)) is not span:
            hint = "if it is about another animal, give each a box"
            raise MienError(f"{location}: this span is already on line {first.line}; {hint}")
    manifest.check_optional_columns(csv_path, {span.line: span for span in spans.values()})
    _check_consistent(csv_path, list(spans.values()))
    if not span.group:
        log.warning("%s: has no group column, so the splits cannot be subject-disjoint", csv_path)
    return list(spans.values())


def _read_rows(csv_path: Path) -> tuple[list[tuple[int, dict[str, str]]], str | None]:
    """Return the rows, and the column that stands for the rater if none is named so."""
    try:
        return list(read_records(csv_path, _REQUIRED_COLUMNS)), None
    except MissingHeaderError as error:
        try:  # in BORIS, each rater codes a video in an observation of their own
            return list(read_boris_spans(csv_path, MIN_CLIP_SECONDS)), "observation id"
        except MissingHeaderError:
            error.add_note("it is not BORIS's aggregated events either")
            raise error from None


def _check_consistent(csv_path: Path, spans: list[Span]) -> None:
    """Refuse different labels that one rater gives one animal at one time."""
    by_animal: dict[object, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        active = by_animal[span.clip_key[0], span.rater, span.group]
        active[:] = [other for other in active if other.end > span.start + TIME_TOLERANCE]
        for other in active:
            if other.label != span.label and not _are_boxes_apart(other.box, span.box):
                raise MienError(
                    f"{csv_path}, line {span.line}: '{span.label}' overlaps '{other.label}' on "
                    f"line {other.line}, for the same rater and animal; correct one, keep one "
                    "behavioral category, or add a rater, group or box column"
                )
        active.append(span)


def _are_boxes_apart(first: Box | None, second: Box | None) -> bool:
    return bool(
        first and second and not find_duplicate_boxes(np.array([first]), np.array([second]))
    )
