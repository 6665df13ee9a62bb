"""Uniform frame sampling from a clip, which is a short video or a directory of frames."""

import re
from collections.abc import Callable
from itertools import filterfalse, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from mien.errors import MienError
from mien.io.containers import is_video
from mien.io.directories import list_children
from mien.io.images import is_image, read_image
from mien.io.video import ALL_FRAMES, TIME_TOLERANCE, FrameRange, open_video

MAX_CLIP_SECONDS = 120
_MAX_BLANK_RANGE = 4  # intensity levels between a blank frame's darkest and brightest pixels


class Clip(NamedTuple):
    """The frames sampled from a clip.

    Attributes:
        frames: The sampled frames, in display order.
        middle: The frame at the clip's midpoint, which does not depend on the frame count.
        seconds: The time from the first frame to the last, or 0 if it is unknown.
    """

    frames: list[Image.Image]
    middle_frame: Image.Image | None = None
    duration: float = 0.0


def is_clip(path: Path) -> bool:
    """Return whether `path` is a video, or a directory of images with no video or subdirectory."""
    if not path.is_dir():
        return is_video(path)
    children = list_children(path)
    has_images = any(map(is_image, children))
    return has_images and not any(child.is_dir() or is_video(child) for child in children)


def list_frame_files(directory: Path) -> list[Path]:
    """List the images in `directory` in natural order, so that 10.jpg follows 9.jpg."""

    def get_sort_key(path: Path) -> list[str | int]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.stem)]

    return sorted(filter(is_image, list_children(directory)), key=get_sort_key)


def select_frame_indices(times: np.ndarray, frame_count: int) -> list[int]:
    """Select the frames that are displayed at evenly spaced times.

    Args:
        times: The start time of each frame, in ascending order.
        frame_count: The number of frames to select.

    Returns:
        Indices into `times`. Some repeat if the clip has too few frames.
    """
    sample_times = np.linspace(times[0], times[-1], frame_count)
    return (np.searchsorted(times, sample_times + TIME_TOLERANCE, side="right") - 1).tolist()


def read_clip(path: Path, frame_count: int, frame_range: FrameRange = ALL_FRAMES) -> Clip:
    """Sample a clip uniformly, without the blank frames that video editors leave at either end.

    Args:
        path: A video, or a directory of frames.
        frame_count: The number of frames to sample.
        frame_range: The part of a video to read. It is ignored for a directory.

    Returns:
        The sampled frames.

    Raises:
        MienError: If the clip is empty, unreadable or longer than `MAX_CLIP_SECONDS`.
    """
    if path.is_dir():
        if not (files := list_frame_files(path)):
            raise MienError(f"{path}: contains no frames")
        first, last = _trim_blank_frames(len(files), lambda i: _is_blank(read_image(files[i])))
        indices = _sample_indices(np.arange(first, last + 1), first, frame_count)
        images = {index: read_image(files[index]) for index in set(indices)}
        return Clip([images[index] for index in indices[:-1]], images[indices[-1]])
    with open_video(path) as video:
        duration = min(video.duration, frame_range.end) - frame_range.start
        if duration > MAX_CLIP_SECONDS + 1:
            reason = f"duration is {duration:.0f} s, expected at most {MAX_CLIP_SECONDS} s"
            raise MienError(f"{path}: {reason}; cut it with `mien clips`")
        # Only decoding gives exact times. Two passes avoid holding every frame in memory.
        frames = video.read_indexed_frames(frame_range)
        summaries = [(frame.time, _is_blank(frame.subsample_luma())) for _, frame in frames]
        first, last = _trim_blank_frames(len(summaries), lambda index: summaries[index][1])
        times = np.sort([time for time, _ in summaries])[first : last + 1]
        indices = _sample_indices(times, first, frame_count)
        second_pass = enumerate(islice(video.read_indexed_frames(frame_range), last + 1))
        images = {index: frame.to_image() for index, (_, frame) in second_pass if index in indices}
    *sampled_images, middle_image = (images[index] for index in indices)
    return Clip(sampled_images, middle_image, float(times[-1] - times[0]))


def _sample_indices(times: np.ndarray, offset: int, frame_count: int) -> list[int]:
    """Return the indices of `frame_count` sampled frames, followed by that of the middle frame."""
    middle_index = select_frame_indices(times, 3)[1]
    return [offset + index for index in (*select_frame_indices(times, frame_count), middle_index)]


def _is_blank(image: Image.Image | np.ndarray) -> bool:
    return bool(np.ptp(np.asarray(image), axis=(0, 1)).max() <= _MAX_BLANK_RANGE)


def _trim_blank_frames(frame_count: int, is_blank: Callable[[int], bool]) -> tuple[int, int]:
    """Return the first and last non-blank indices, or the full range if every frame is blank."""
    first = next(filterfalse(is_blank, range(frame_count)), 0)
    return first, next(filterfalse(is_blank, reversed(range(frame_count))), frame_count - 1)
