"""`mien clips VIDEO --detector`: unlabelled clips along tracks, for the scoring page."""

import csv
import io
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from mien.data.recordings.cutting import MAX_GAP_SECONDS
from mien.data.recordings.frames import create_unique_stems, find_videos
from mien.errors import MienError
from mien.inference.predictor import Predictor
from mien.inference.sources import SourceFrame
from mien.inference.track_classification import TrackedDetection
from mien.io.csv_files import escape_cell
from mien.io.files import create_directory_atomic, write_text
from mien.io.video import ALL_FRAMES, TIME_TOLERANCE, FrameRange, VideoReader, open_video
from mien.io.video_writer import write_video
from mien.ops.boxes import compute_sizes
from mien.runtime.threads import open_thread_pool
from mien.tasks import DETECTION, REGRESSION, TASKS

_WINDOWS_PER_CLIP = 3  # that are analyzed, so that the time does not grow with a recording's length
_ANALYSIS_RATE = 6  # frames per second
_CONTEXT_MARGIN = 0.5  # on each side of the face's path, in face sizes
_MIN_RELATIVE_QUALITY = 0.25  # of the median among a recording's candidates
_MANIFEST_HEADER = ("path", "group", "source", "start", "end", "track", "box", "source_box")

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Candidate:
    """One track in one time window of a recording.

    Attributes:
        boxes: Its box in each analyzed frame.
        quality: The product of its lowest size, sharpness and confidence.
        priority: Its rank in the recording, from 0 to 1, by quality or by the uncertainty.
    """

    video: Path
    track: int
    start: float
    end: float
    boxes: np.ndarray
    quality: float
    priority: float


class _WindowSource:
    """The frames of evenly spaced windows, as one sequence, so that subjects keep their tracks."""

    is_causal, frame_rate = False, float(_ANALYSIS_RATE)

    def __init__(self, video: VideoReader, seconds: float, max_count: int) -> None:
        self._video, self._seconds, self.name = video, seconds, str(video.path)
        count = int((duration := video.duration) / seconds + 0.01)
        step = max(seconds, duration / max_count)
        self.starts = [round(index * step, 3) for index in range(min(count, max_count))]
        self.window_indices: list[int] = []  # by frame number

    def read_frames(self, frame_range: FrameRange) -> Iterator[SourceFrame]:
        for index, start in enumerate(self.starts):
            next_time = start
            for frame in self._video.read_interval(start, start + self._seconds):
                if frame.time >= next_time - TIME_TOLERANCE:
                    self.window_indices.append(index)
                    yield SourceFrame(len(self.window_indices) - 1, frame.time, frame.to_array)
                    next_time += 1 / _ANALYSIS_RATE


def cut_track_clips(
    sources: Sequence[Path],
    output_directory: Path,
    predictor: Predictor,
    count: int,
    seconds: float,
) -> int:
    """Write clips in which a face is visible throughout, and a `manifest.csv` that lists them.

    Args:
        sources: Videos, or directories of them.
        output_directory: The directory to create, atomically.
        predictor: Has the detector. If it has a model too, uncertain clips are preferred.
        count: The maximum number of clips.
        seconds: The length of each.

    Returns:
        The number of clips.

    Raises:
        MienError: If a video is unreadable, or no face is visible for long enough.
    """
    videos = find_videos(sources)
    if not predictor.analyzer.detector:
        raise MienError("clips along tracks need a --detector")
    if predictor.metadata.task == REGRESSION.name:
        raise MienError("--model: a regression model is equally uncertain of every clip")
    stems = dict(zip(videos, create_unique_stems(videos), strict=True))
    with create_directory_atomic(output_directory) as directory:
        window_count, candidates = _WINDOWS_PER_CLIP * -(-count // len(videos)), []
        for path in tqdm(videos, desc="Tracking", leave=False, disable=None):
            candidates += _find_candidates(path, predictor, seconds, window_count)
        if not (selected := select_candidates(candidates, count)):
            raise MienError(
                f"{sources[0]}: no face is detected for {seconds:g} consecutive seconds"
            )
        selected.sort(key=lambda clip: (videos.index(clip.video), clip.start, clip.track))
        rows = []
        for number, clip in enumerate(tqdm(selected, desc="Cutting", leave=False, disable=None), 1):
            name = f"{number:05}_{stems[clip.video][:60]}_{clip.start:.0f}s.mp4"
            origin, box = _write_clip(clip, directory / name), clip.boxes[0, :4].round()
            boxes = (" ".join(f"{n:g}" for n in corners) for corners in (box - origin * 2, box))
            texts = map(escape_cell, (stems[clip.video], str(clip.video)))
            rows.append([name, *texts, clip.start, clip.end, clip.track, *boxes])
        csv.writer(buffer := io.StringIO()).writerows([_MANIFEST_HEADER, *rows])
        write_text(directory / "manifest.csv", buffer.getvalue())
    return len(rows)


def select_candidates(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Select round-robin over recordings and tracks, by priority and distance in time."""
    remaining: dict[Path, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        remaining[candidate.video].append(candidate)
    selected, track_counts = list[Candidate](), Counter[tuple[Path, int]]()
    gaps = dict.fromkeys(candidates, np.inf)  # to the nearest selected clip of the same track

    def compute_rank(clip: Candidate) -> tuple[int, float]:
        spacing = min(1, gaps[clip] / (clip.end - clip.start) / _WINDOWS_PER_CLIP)
        return -track_counts[clip.video, clip.track], clip.priority + spacing / 2

    while len(selected) < min(count, len(candidates)):
        for clips in list(filter(None, remaining.values()))[: count - len(selected)]:
            clips.remove(best := max(clips, key=compute_rank))
            selected.append(best)
            track_counts[best.video, best.track] += 1
            for clip in (clip for clip in clips if clip.track == best.track):
                gaps[clip] = min(gaps[clip], abs(clip.start - best.start))
    return selected


def _find_candidates(
    path: Path, predictor: Predictor, seconds: float, window_count: int
) -> list[Candidate]:
    candidates, task = [], TASKS[predictor.metadata.task]
    with open_video(path, skip_unreadable=True) as video, open_thread_pool() as pool:
        source = _WindowSource(video, seconds, window_count)
        frames = predictor.analyzer.analyze_frames(source, ALL_FRAMES, pool)
        for index, window in groupby(frames, lambda frame: source.window_indices[frame.number]):
            by_track, times = defaultdict[int, list[TrackedDetection]](list), []
            for frame in window:
                times.append(frame.time)
                for detection in frame.detections:
                    by_track[detection.track].append(detection)
            limits = source.starts[index], round(source.starts[index] + seconds, 3)
            if np.diff([limits[0], *times, limits[1]]).max() > MAX_GAP_SECONDS:
                continue
            for track, detections in by_track.items():
                boxes = np.array([detection.box for detection in detections])
                is_inside = (boxes[:, :2] > 0).all() and (boxes[:, 2:4] < video.size).all()
                if len(detections) == len(times) and is_inside:
                    sharpness = min(
                        _measure_sharpness(detection.pixels) for detection in detections
                    )
                    quality = compute_sizes(boxes).min() * sharpness * boxes[:, 4].min()
                    outputs = np.mean([detection.probabilities for detection in detections], axis=0)
                    uncertainty = float((outputs * (1 - outputs)).mean() * 4)
                    candidates.append(Candidate(path, track, *limits, boxes, quality, uncertainty))
    if not candidates:
        log.warning("%s: no face is detected for %g consecutive seconds", path, seconds)
        return []
    min_quality = _MIN_RELATIVE_QUALITY * np.median([clip.quality for clip in candidates])
    candidates = [clip for clip in candidates if clip.quality >= min_quality]
    candidates.sort(key=lambda clip: clip.quality if task is DETECTION else clip.priority)
    for rank, clip in enumerate(candidates, 1):
        clip.priority = rank / len(candidates)
    return candidates


def _measure_sharpness(pixels: np.ndarray) -> float:
    """Return the gradient energy of a crop, relative to its contrast."""
    luma = pixels.mean(axis=2)
    return float(sum(np.diff(luma, axis=axis).std() for axis in (0, 1)) / (luma.std() + 1))


def _write_clip(clip: Candidate, path: Path) -> list[int]:
    """Write a fixed window around the face's path, and return its left and top."""
    margin = _CONTEXT_MARGIN * compute_sizes(clip.boxes).max()
    with open_video(clip.video, skip_unreadable=True) as video:
        origin = np.maximum(0, clip.boxes[:, :2].min(axis=0) - margin).astype(int)
        size = np.minimum(video.size, clip.boxes[:, 2:4].max(axis=0) + margin).astype(int) - origin
        window = (*origin.tolist(), *(origin + size // 2 * 2).tolist())  # even, for browsers

        def read_frames() -> Iterator[tuple[float, Image.Image]]:
            for frame in video.read_interval(clip.start, clip.end):
                yield frame.time - clip.start, frame.to_image().crop(window)

        write_video(path, read_frames(), video.frame_rate)
    return origin.tolist()
