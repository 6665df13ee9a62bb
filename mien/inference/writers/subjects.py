"""The file of `predict --subjects`, which names animals by their track or by a region."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from mien.data.readers.manifest import normalize_name, parse_box
from mien.data.table import Box
from mien.errors import MienError
from mien.inference.live_source import is_url, redact_url
from mien.inference.records import Face
from mien.io.csv_files import parse_index, read_records, unescape_cell

_COLUMNS = ("subject", "source", "track", "region", *Box._fields, "clock", "note")

log = logging.getLogger(__name__)


class _Rule(NamedTuple):
    line: int
    subject: str
    track: int | None
    region: Box | None

    def matches_face(self, face: Face) -> bool:
        if self.region is None:
            return self.track in (None, face["track"])
        x1, y1, x2, y2 = face["box"]
        left, top, right, bottom = self.region
        is_inside = left <= (x1 + x2) / 2 < right and top <= (y1 + y2) / 2 < bottom
        return is_inside and self.track in (None, face["track"])


def parse_clock(text: str, location: str) -> datetime:
    """Parse a date and time in ISO 8601. An error names `location`."""
    try:
        clock = datetime.fromisoformat(re.sub(r"(?<=[ T])(?=\d:)", "0", text))
        if ":" in text and clock.year < 9999:
            return clock
    except ValueError:
        pass
    raise MienError(f"{location}: write the date and time like 2027-01-31 14:05:00, not '{text}'")


class SubjectNames:
    """Rows of `subject[,source][,track][,region][,clock]`.

    Args:
        path: The CSV file.
        inputs: The videos to predict on, or none for live input.

    Attributes:
        clocks: The start of each source that has one.

    Raises:
        MienError: If a row is invalid, a `source` is ambiguous, or no row is about `inputs`.
    """

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        self._path, self.clocks = path, dict[str, datetime]()
        self._rules: dict[str | None, list[_Rule]] = {}  # by source; None is for every source
        self._match_counts, self._conflict_count = Counter[int](), 0
        spellings: dict[tuple[str, str], str] = {}
        for line, cells in read_records(path, ["subject"]):
            location, cells = (
                f"{path}, line {line}",
                {k: unescape_cell(v) for k, v in cells.items()},
            )
            if unknown := [name for name in cells if name and name not in _COLUMNS]:
                expected = ", ".join(_COLUMNS)
                raise MienError(f"{path}: has the column '{unknown[0]}', expected only {expected}")
            source = cells.get("source", "").replace("\0", "") or None
            if source and not (source := self._find_source(source, inputs, location)):
                continue
            if text := cells.get("clock"):
                if not (source or len(inputs) == 1):
                    raise MienError(f"{location}: a row with a clock needs a source")
                clock = parse_clock(text, location)
                if self.clocks.setdefault(source or str(inputs[0]), clock) != clock:
                    raise MienError(f"{location}: an earlier row has another clock for this source")
            track = parse_index(cells["track"], 2**31) if cells.get("track") else None
            if cells.get("track") and not (track and (source or len(inputs) <= 1)):
                raise MienError(f"{location}: a track is a number from 1, and needs its source")
            region = parse_box(cells | {"box": cells.get("region", "")}, location)
            if subject := normalize_name("subject", cells["subject"], spellings, location):
                self._add_rule(source, _Rule(line, subject, track, region))
            elif track or region:
                raise MienError(f"{location}: the subject is empty")
        if not (self._rules or self.clocks):
            raise MienError(f"{path}: no row has a source among the inputs")

    def list_subjects(self, source: str) -> list[str]:
        """Return the subjects that may appear in `source`."""
        return list(dict.fromkeys(rule.subject for rule in self._get_rules(source)))

    def name_faces(self, source: str, faces: Sequence[Face]) -> list[str]:
        """Return the subject of each of a frame's `faces`, or "" if it is unknown or ambiguous."""
        names = []
        for face in faces:
            rules = [rule for rule in self._get_rules(source) if rule.matches_face(face)]
            rules = [rule for rule in rules if rule.track] or rules  # a track overrides a region
            self._match_counts.update(rule.line for rule in rules)
            subjects = {rule.subject for rule in rules}
            self._conflict_count += len(subjects) > 1
            names.append(subjects.pop() if len(subjects) == 1 else "")
        repeated = {name for name in names if name and names.count(name) > 1}
        self._conflict_count += sum(name in repeated for name in names)
        return ["" if name in repeated else name for name in names]

    def log_problems(self) -> None:
        """Warn of rows that matched nothing, and of faces that were left unnamed."""
        rules = (rule for rules in self._rules.values() for rule in rules)
        for rule in (rule for rule in rules if not self._match_counts[rule.line]):
            log.warning("mien: %s, line %d: matches no face", self._path, rule.line)
        if self._conflict_count:
            reason = "they match two subjects, or a subject matches two at once"
            log.warning(
                "mien: %s: %d faces stay unnamed, as %s", self._path, self._conflict_count, reason
            )

    def _get_rules(self, source: str) -> list[_Rule]:
        return self._rules.get(source, []) + self._rules.get(None, [])

    def _add_rule(self, source: str | None, rule: _Rule) -> None:
        rules = self._rules.setdefault(source, [])
        for other in rules:
            if other[2:] == rule[2:] and other.subject != rule.subject:
                problem = f"names the same faces as line {other.line}; add a track or region"
                raise MienError(f"{self._path}, line {rule.line}: {problem}")
        rules.append(rule)

    def _find_source(self, text: str, inputs: Sequence[Path], location: str) -> str | None:
        """Match the end of a path, since the file may be used from several directories."""
        if is_url(text) or not inputs:  # live input
            return redact_url(text) if is_url(text) else text
        stated_path = Path(text.replace("\\", "/"))
        resolved = {stated_path.resolve(), (self._path.parent / stated_path).resolve()}
        matches = [path for path in inputs if path.resolve() in resolved] or [
            path
            for path in inputs
            if path.absolute().parts[-len(stated_path.parts) :] == stated_path.parts
        ]
        if len(matches := list(dict.fromkeys(matches))) > 1:
            raise MienError(f"{location}: {text} could be {matches[0]} or {matches[1]}")
        if not matches:
            log.info("mien: %s: %s is not among the inputs", location, text)
        return str(matches[0]) if matches else None
