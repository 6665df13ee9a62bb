"""The aggregated-events export of BORIS, as rows of a file of spans."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path, PureWindowsPath

import numpy as np

from mien.errors import MienError
from mien.io.clips import MAX_CLIP_SECONDS
from mien.io.csv_files import read_records
from mien.io.numbers import parse_numbers
from mien.io.video import open_video

type Cells = dict[str, str]

REQUIRED_COLUMNS = ("observation id", "subject", "behavior", "start (s)", "stop (s)")
_NO_SUBJECT = "no focal subject"
_TOLERANCE_SECONDS = 1.0  # between the stated and the actual length of an observation
_CONSUMED_COLUMNS = re.compile(
    r"subject|behavior( type)?|source|fps.*|total (length|duration)|media .*|image .*"
    r"|(start|stop|duration|time offset) \(s\)|observation (type|duration.*)"
)

log = logging.getLogger(__name__)


def read_boris_spans(path: Path, min_seconds: float) -> Iterator[tuple[int, Cells]]:
    """Convert the state events to spans within single media files.

    An event is divided where it crosses into the next file, or exceeds the longest clip.

    Args:
        path: The export. Its media files are at their stated paths, or beside it.
        min_seconds: The length below which a span is skipped, as point events are.

    Yields:
        Each span's line number, and its cells with `video`, `start`, `end`, `label` and `group`.

    Raises:
        MienError: If a time is invalid, a media file is missing, or its start is ambiguous.
    """
    rows = dict(read_records(path, REQUIRED_COLUMNS))
    observations: dict[str, dict[int, Cells]] = defaultdict(dict)
    for line, cells in rows.items():
        observations[cells["observation id"]][line] = cells
    has_subjects = any(cells["subject"].lower() not in ("", _NO_SUBJECT) for cells in rows.values())
    skipped_lines, known_media = defaultdict(list), dict[Path, str]()
    for events in observations.values():
        columns = ("start (s)", "stop (s)", "time offset (s)")
        starts, stops, offsets = (_parse_column(path, events, name) for name in columns)
        media = _list_media(path, events, dict(zip(events, starts, strict=True)), known_media)
        for (line, cells), *times, offset in zip(
            events.items(), starts, stops, offsets, strict=True
        ):
            subject = "" if cells["subject"].lower() == _NO_SUBJECT else cells["subject"]
            start, stop = np.subtract(times, 0 if math.isnan(offset) else offset)
            if cells.get("behavior type", "").upper() == "POINT" or stop - start < min_seconds:
                skipped_lines["point events, which have no duration"].append(line)
            elif has_subjects and not subject:  # they could show a subject of another split
                skipped_lines["events with no focal subject"].append(line)
            elif not -_TOLERANCE_SECONDS <= start < stop <= media[-1][2] + _TOLERANCE_SECONDS:
                problem = f"the event is not within its media's {media[-1][2]:.1f} s"
                raise MienError(f"{path}, line {line}: {problem}")
            else:
                span = {k: v for k, v in cells.items() if not _CONSUMED_COLUMNS.fullmatch(k)}
                span |= {"label": cells["behavior"], "group": subject}
                for part in _divide_event(start, stop, media, min_seconds):
                    yield line, span | part
    for description, lines in skipped_lines.items():
        log.warning("%s: skipping %d %s, as on line %d", path, len(lines), description, lines[0])


def _parse_column(path: Path, events: dict[int, Cells], name: str) -> list[float]:
    """Parse times. BORIS writes three decimals, so a separator is always a decimal one."""
    texts = {f"{path}, line {line}": cells.get(name, "") for line, cells in events.items()}
    texts = {key: re.sub(r"[.,](\d{3})$", r".\g<1>0", text) for key, text in texts.items()}
    return [math.nan if value is None else value for value in parse_numbers(name, texts)]


def _list_media(
    path: Path, events: dict[int, Cells], starts: dict[int, float], known: dict[Path, str]
) -> list[tuple[Path, float, float]]:
    """Return an observation's media files, each with its start and end on the running clock.

    `known` has the stated name of each file found so far, and is updated.
    """
    first_line, first = next(iter(events.items()))
    location = f"{path}, line {first_line}"
    if source := _select_first_player(first.get("source", "")):
        names = [name.strip() for name in source.split(";")]
    else:  # older versions name only the file of each event
        rows = (events[line] for line in sorted(events, key=starts.__getitem__))
        names = list({row.get("media file") or row.get("media file name", ""): 0 for row in rows})
    if {"", "na", "live"} & {name.lower() for name in names}:
        raise MienError(f"{location}: this observation has no media file")
    videos, durations = [_find_media(path, name, location) for name in names], []
    for video_path, name in zip(videos, names, strict=True):
        if (other := known.setdefault(video_path.resolve(), name)) != name:
            advice = "put each in a directory of its own name beside the export"
            raise MienError(f"{location}: {video_path} matches both {other} and {name}; {advice}")
        with open_video(video_path) as video:
            durations.append(video.duration)
    texts = first.get("media duration (s)") or first.get("total length", "")
    stated = [
        _parse_column(path, {first_line: {"duration": text.strip()}}, "duration")[0]
        for text in _select_first_player(texts).split(";")
    ]
    if abs(sum(stated) - sum(durations)) > _TOLERANCE_SECONDS * len(durations):
        raise MienError(
            f"{location}: the observation lasts {sum(stated):g} s, but the media files that the "
            f"export names last {sum(durations):.1f} s, so their start times are unknown; check "
            "those files, or export it again from BORIS 8 or later"
        )
    if math.isnan(sum(stated)) and not source:
        raise MienError(f"{location}: has no Source or Total length, so start times are unknown")
    durations = stated if len(stated) == len(durations) and np.isfinite(stated).all() else durations
    limits = pairwise(accumulate(durations, initial=0.0))
    return [(video_path, *pair) for video_path, pair in zip(videos, limits, strict=True)]


def _select_first_player(cell: str) -> str:
    return re.sub(r"(?i)^player #\d+:", "", cell.split("|")[0])


def _find_media(path: Path, name: str, location: str) -> Path:
    """Try the stated path, and then ever shorter ends of it beside the export."""
    parts = PureWindowsPath(name).parts
    suffixes = (path.parent.joinpath(*parts[index:]) for index in range(1, len(parts)))
    for candidate in (path.parent / name.replace("\\", "/"), *suffixes):
        if candidate.is_file():
            return candidate
    raise MienError(f"{location}: there is no file {name}, nor one of that name beside the export")


def _divide_event(
    start: float, stop: float, media: list[tuple[Path, float, float]], min_seconds: float
) -> Iterator[Cells]:
    for video, media_start, media_end in media:
        first, last = max(start, media_start) - media_start, min(stop, media_end) - media_start
        if last - first >= min_seconds:
            count = math.ceil((last - first) / MAX_CLIP_SECONDS)
            for low, high in pairwise(np.linspace(first, last, count + 1)):
                yield {"video": str(video.absolute()), "start": f"{low:.3f}", "end": f"{high:.3f}"}
