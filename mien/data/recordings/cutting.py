"""Cutting labeled time spans out of recordings, into clips with one manifest."""

import csv
import io
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from mien.data.recordings.spans import Span, read_spans
from mien.errors import MienError
from mien.io.csv_files import escape_cell
from mien.io.files import create_directory_atomic, write_text
from mien.io.video import VideoReader, open_video
from mien.io.video_writer import write_video

MAX_GAP_SECONDS = 1  # a motion-triggered camera leaves longer gaps between frames
_END_TOLERANCE_SECONDS = 0.5  # players round the duration of a recording


def cut_clips(csv_path: Path, output_directory: Path) -> int:
    """Write one MP4 clip per distinct span, and a `manifest.csv` with a row per span and rater.

    All spans are validated first, and the output directory is created atomically.

    Args:
        csv_path: The file of spans. Its video paths are relative to its directory.
        output_directory: The directory to create.

    Returns:
        The number of clips.

    Raises:
        MienError: If a span is invalid, exceeds its video or has a gap between frames.
    """
    spans, names = read_spans(csv_path), dict[object, str]()
    spans_by_video: dict[Path, list[Span]] = {}
    for span in sorted(spans, key=lambda span: span.start):
        if span.clip_key not in names:
            names[span.clip_key] = f"{span.line:05}_{span.video.stem[:60]}_{span.start:.0f}s.mp4"
            spans_by_video.setdefault(span.video, []).append(span)
    with create_directory_atomic(output_directory) as directory:
        for path, video_spans in spans_by_video.items():
            with open_video(path) as video:
                _check_bounds(csv_path, video, video_spans)
        with tqdm(desc="Cutting", total=len(names), leave=False, disable=None) as progress:
            for path, video_spans in spans_by_video.items():
                with open_video(path) as video:
                    for span in video_spans:
                        _write_clip(csv_path, video, span, directory / names[span.clip_key])
                        progress.update()
        write_text(directory / "manifest.csv", _format_manifest(spans, names))
    return len(names)


def _check_bounds(csv_path: Path, video: VideoReader, spans: list[Span]) -> None:
    duration = video.duration
    for span in spans:
        location = f"{csv_path}, line {span.line}"
        if span.end > duration + _END_TOLERANCE_SECONDS or span.start >= duration:
            video_end = f"{video.path} at {duration:.1f} s"
            raise MienError(f"{location}: the span ends at {span.end:g} s, but {video_end}")
        if span.box:
            span.box.check_within(video.size, location)


def _write_clip(csv_path: Path, video: VideoReader, span: Span, path: Path) -> None:
    times = []

    def read_frames() -> Iterator[tuple[float, Image.Image]]:
        for frame in video.read_interval(span.start, span.end):
            times.append(frame.time)
            yield frame.time - span.start, frame.to_image()

    write_video(path, read_frames(), video.frame_rate)
    location = f"{csv_path}, line {span.line}: {video.path}"
    if not times:
        raise MienError(f"{location} has no frame in this span")
    for start, end in pairwise([span.start, *times, span.end]):
        if end - start > MAX_GAP_SECONDS + 1 / video.frame_rate:
            raise MienError(f"{location} has no frames from {start:.1f} s to {end:.1f} s")


def _format_manifest(spans: list[Span], names: dict[object, str]) -> str:
    columns = {
        "path": [names[span.clip_key] for span in spans],
        "label": [span.label for span in spans],
        "group": [span.group for span in spans],
        "split": [span.split for span in spans],
        "box": [" ".join(f"{value:g}" for value in span.box or ()) for span in spans],
        "rater": [span.rater for span in spans],
        "source": [str(span.video) for span in spans],
        "start": [str(span.start) for span in spans],
        "end": [str(span.end) for span in spans],
    }
    for header in spans[0].other_cells:
        name = f"spans_{header}" if header in columns else header
        columns[name] = [span.other_cells[header] for span in spans]
    used_columns = [[header, *cells] for header, cells in columns.items() if any(cells)]
    rows = (map(escape_cell, row) for row in zip(*used_columns, strict=True))
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()
