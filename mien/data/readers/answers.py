"""The answers of `mien label`, joined with the manifest beside them, as rows of a manifest."""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mien.data.readers.columns import RATER_HEADER
from mien.errors import MienError
from mien.io.answers import (
    ANIMAL_ITEM,
    CANNOT_SCORE,
    LABEL_ITEM,
    Answer,
    is_answer_file,
    read_answers,
)
from mien.io.csv_files import MissingHeaderError, escape_cell, read_records, unescape_cell
from mien.io.directories import list_children

type Cells = dict[str, str]

log = logging.getLogger(__name__)


def read_listed_samples(directory: Path) -> dict[str, Cells]:
    """Return the cells of the manifest in `directory` by path, or nothing if it has none."""
    tables = (path for path in list_children(directory) if path.suffix.lower() in (".csv", ".xlsx"))
    for path in sorted(tables, key=lambda path: (path.stem.lower() != "manifest", path)):
        with suppress(MissingHeaderError):
            if not is_answer_file(path):
                rows = (cells for _, cells in read_records(path, ["path"]))
                return {unescape_cell(cells["path"]).replace("\\", "/"): cells for cells in rows}
    return {}


class TrackPosition(NamedTuple):
    """The track of a sample, or else its own path, and its start in seconds."""

    track: tuple[str, ...]
    start: float


def get_track_position(path: str, cells: Mapping[str, str]) -> TrackPosition:
    """Locate the sample `path` by the `cells` of its manifest row."""
    with suppress(KeyError, ValueError):
        if cells["track"]:
            start = float(cells.get("start", "0").replace(",", "."))
            return TrackPosition((cells["source"], cells["track"]), start)
    return TrackPosition((path,), 0)


class AnimalNames:
    """Gives each clip the name of the nearest named clip on its track.

    A tracker can mistake one animal for another, so one track may have several names.
    """

    def __init__(self, names: Iterable[tuple[TrackPosition, str]]) -> None:
        self._by_track: dict[tuple[str, ...], dict[float, str]] = {}
        for (track, start), name in names:
            self._by_track.setdefault(track, {})[start] = name

    def list_names(self) -> list[str]:
        """Return the distinct names in alphabetical order."""
        return sorted({name for names in self._by_track.values() for name in names.values()})

    def get_name(self, position: TrackPosition) -> str:
        """Return the name at `position`, or "" if its track has none."""
        names = self._by_track.get(position.track, {0: ""})
        return names[min(names, key=lambda start: abs(start - position.start))]


def read_answer_rows(
    path: Path, required_items: Collection[str], *, use_names: bool
) -> dict[int, Cells]:
    """Create a row for each rater and scored sample.

    Args:
        path: The answer file.
        required_items: The lowercase items to train on.
        use_names: Whether the animals' names, if any are given, become the `group`.

    Returns:
        The cells by the line of each row's last answer. An item that cannot be scored is empty.

    Raises:
        MienError: If an item has no answers, or only some animals are named.
    """
    answers, listed = read_answers(path), read_listed_samples(path.parent)
    items = list(dict.fromkeys(a.item.lower() for a in answers.values() if a.item != ANIMAL_ITEM))
    if not items:
        raise MienError(f"{path}: has no scores yet")
    if missing := [item for item in required_items if item not in items]:
        advice = "leave out --data.targets"
        if items != [LABEL_ITEM]:
            advice = (
                f"add --data.task ordinal or regression, and --data.targets '[{','.join(items)}]'"
            )
        raise MienError(f"{path}: has no answers for '{missing[0]}'; {advice}")
    scores: dict[tuple[str, str], tuple[int, Cells]] = {}
    for line, (rater, sample_path, item, value, _) in answers.items():
        if item.lower() in required_items and value != CANNOT_SCORE:
            _, cells = scores.get((rater, sample_path), (0, dict.fromkeys(required_items, "")))
            scores[rater, sample_path] = line, cells | {item.lower(): escape_cell(value)}
    names = _collect_names(path, answers if use_names else {}, listed)
    rows, has_names = {}, bool(names.list_names())
    for (rater, sample_path), (line, cells) in scores.items():
        if listed and sample_path not in listed:  # it has been removed from the manifest
            continue
        known = listed.get(sample_path, {})
        row = {key: cell for key, cell in known.items() if not RATER_HEADER.fullmatch(key)} | cells
        rows[line] = row | {"path": escape_cell(sample_path), "rater": escape_cell(rater)}
        if has_names:
            rows[line]["group"] = escape_cell(names.get_name(get_track_position(sample_path, row)))
        if has_names and not rows[line]["group"]:
            # An unnamed animal could be one of the named ones, and so be in two splits.
            advice = "name it in `mien label`, or ignore all names with --data.columns.group"
            advice += " group" if "group" in row else " null"
            raise MienError(f"{path}: the animal in {sample_path} has no name; {advice}")
    log.info("%s: %d samples have scores", path, len({cells["path"] for cells in rows.values()}))
    if any(cells.get(item) for cells in listed.values() for item in required_items):
        advice = "to train on those, give the manifest itself as data.root"
        log.warning("%s: replaces the labels in the manifest beside it; %s", path, advice)
    return rows


def _collect_names(
    path: Path, answers: Mapping[int, Answer], listed: Mapping[str, Cells]
) -> AnimalNames:
    names: dict[str, str] = {}
    for line, answer in answers.items():
        if answer.item != ANIMAL_ITEM:
            continue
        if (
            name := names.setdefault(answer.path, answer.value)
        ).casefold() != answer.value.casefold():
            problem = (
                f"the animal in {answer.path} is '{answer.value}', but '{name}' for another rater"
            )
            raise MienError(f"{path}, line {line}: {problem}")
    return AnimalNames(
        (get_track_position(k, listed.get(k, {})), name) for k, name in names.items()
    )
