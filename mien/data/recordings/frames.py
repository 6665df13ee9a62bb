"""Extraction of diverse frames from recordings, for bounding box annotation."""

import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mien.errors import MienError
from mien.io.containers import is_video
from mien.io.directories import log_skipped_files, walk_directory
from mien.io.files import create_directory_atomic
from mien.io.images import Preprocessing
from mien.io.video import open_video
from mien.io.video_frame import DecodedFrame

Interval = tuple[float, float]  # center and duration, in seconds

_CANDIDATES_PER_FRAME = 4
_THUMBNAIL = Preprocessing(32, grey=True)
_DUPLICATE_DISTANCE = 0.02  # the RMS distance between thumbnails that differ only by noise
_BLANK_STD = 3  # in gray levels; a frame with no more standard deviation than this is blank

log = logging.getLogger(__name__)


def extract_frames(sources: Sequence[Path], output_directory: Path, count: int) -> int:
    """Write diverse frames of some videos as JPEG files, skipping duplicate and blank frames.

    Args:
        sources: Video files, or directories to search for videos.
        output_directory: The directory to create.
        count: The maximum number of frames.

    Returns:
        The number of files written.

    Raises:
        MienError: If a source is missing or contains no videos, or all sampled frames are blank.
    """
    videos = find_videos(sources)
    with create_directory_atomic(output_directory) as directory:
        return len(write_frames(videos, directory, count))


def write_frames(videos: list[Path], directory: Path, count: int) -> list[Path]:
    """Write equally many frames of each video, or more of the others where one has few that differ.

    Returns:
        The files, each named after its video and its time.

    Raises:
        MienError: If all sampled frames are blank.
    """
    candidate_count = _CANDIDATES_PER_FRAME * -(-count // len(videos))
    progress = tqdm(videos, desc="Sampling", leave=False, disable=None)
    rankings = [
        _rank_frames(dict(_sample_frames(path, candidate_count)), count) for path in progress
    ]
    ranks = sorted((rank, i) for i, ranking in enumerate(rankings) for rank in range(len(ranking)))
    if not ranks:
        raise MienError(f"{videos[0]}: every sampled frame is blank")
    counts, targets = Counter(index for _, index in ranks[:count]), []
    for index, (path, stem) in enumerate(zip(videos, create_unique_stems(videos), strict=True)):
        for _, frame in _read_frames(path, sorted(rankings[index][: counts[index]])):
            minutes, seconds = divmod(round(max(0, frame.time), 3), 60)
            timestamp = f"{minutes // 60:02.0f}h{minutes % 60:02.0f}m{seconds:06.3f}s"
            name = f"{stem}_{timestamp}".replace(".", "-")  # some editors truncate at a dot
            frame.to_image().save(target := directory / f"{name}.jpg", quality=95)
            targets.append(target)
    return targets


def _rank_frames(candidates: dict[Interval, np.ndarray], count: int) -> list[Interval]:
    """Order at most `count` frames by farthest point sampling of their thumbnails."""
    intervals, thumbnails = list(candidates), np.array(list(candidates.values()))
    ranking, min_distances = list[Interval](), np.full(len(intervals), np.inf)
    while len(ranking) < count and min_distances.max(initial=0) > _DUPLICATE_DISTANCE:
        ranking.append(intervals[index := int(min_distances.argmax())])
        distances = np.sqrt(np.square(thumbnails - thumbnails[index]).mean(axis=1))
        min_distances = np.minimum(min_distances, distances)
    return ranking


def find_videos(sources: Sequence[Path]) -> list[Path]:
    """List the videos among `sources` and in those that are directories, each once."""
    videos: dict[Path, Path] = {}
    for source in sources:
        if not source.exists():
            raise MienError(f"{source}: no such file or directory")
        paths = [source]
        if source.is_dir():
            paths = list(filter(is_video, entries := walk_directory(source)[1:]))
            log_skipped_files(source, entries, paths, "video")
        if not paths:
            raise MienError(f"{source}: contains no videos")
        videos |= {path.resolve(): path for path in paths}
    return list(videos.values())


def create_unique_stems(videos: list[Path]) -> Iterator[str]:
    """Yield each video's stem, numbered if it is not unique: cameras often reuse file names."""
    stems = [path.stem.replace(".", "-") for path in videos]
    counts = Counter(stem.casefold() for stem in stems)
    for number, stem in enumerate(stems, 1):
        yield f"{stem}~{number}" if counts[stem.casefold()] > 1 else stem


def _read_frames(path: Path, intervals: list[Interval]) -> Iterator[tuple[Interval, DecodedFrame]]:
    """Yield one frame per interval, skipping the corrupt parts that long recordings often have."""
    pending, errors = deque(intervals), []
    while pending:
        try:
            with open_video(path) as video:
                while pending:
                    if frame := video.read_nearby_frame(*pending[0]):
                        yield pending[0], frame
                    pending.popleft()
        except MienError as error:
            errors.append(error)
            pending.popleft()
    if errors:
        log.warning("%s; skipping %d positions", errors[0], len(errors))


def _sample_frames(path: Path, count: int) -> Iterator[tuple[Interval, np.ndarray]]:
    """Yield the intervals and thumbnails of `count` evenly spaced frames, except blank ones."""
    with open_video(path) as video:
        step = video.duration / count
    for interval, frame in _read_frames(path, [((i + 0.5) * step, step) for i in range(count)]):
        pixels = _THUMBNAIL(frame.to_image()).ravel().astype(np.float32)
        if pixels.std() > _BLANK_STD:  # standardized, to be invariant to lighting
            yield interval, (pixels - pixels.mean()) / pixels.std()
