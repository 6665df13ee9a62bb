"""Frame sources for video files and in-memory frames. `live_source` has cameras and streams."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from numbers import Real
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from mien.errors import MienError, check_option
from mien.io.images import convert_to_image
from mien.io.video import TIME_TOLERANCE, FrameRange, VideoReader


class SourceFrame(NamedTuple):
    """A frame whose pixels are converted on demand.

    Attributes:
        number: Its index in the source.
        time: Seconds since the first frame.
        to_array: Returns its pixels in RGB, or in grayscale if the argument is true.
    """

    number: int
    time: float
    to_array: Callable[[bool], np.ndarray]


class FrameSource(Protocol):
    """A sequence of frames of one size."""

    @property
    def name(self) -> str | None:
        """The `source` of its records."""

    @property
    def frame_rate(self) -> float:
        """The nominal number of frames per second."""

    @property
    def is_causal(self) -> bool:
        """Whether each frame's record is due before the next frame is read."""

    def read_frames(self, frame_range: FrameRange) -> Iterator[SourceFrame]:
        """Yield the frames that `frame_range` selects."""


class FileSource:
    """The frames of an open video file."""

    is_causal = False

    def __init__(self, video: VideoReader) -> None:
        self._video, self.name, self.frame_rate = video, str(video.path), float(video.frame_rate)

    def read_frames(self, frame_range: FrameRange) -> Iterator[SourceFrame]:
        for number, frame in self._video.read_indexed_frames(frame_range):
            yield SourceFrame(number, frame.time, frame.to_array)


@dataclass(frozen=True)
class MemorySource:
    """Arrays or PIL images at a constant frame rate. A frame that changes size is resized."""

    frames: Iterable[object]
    frame_rate: float
    name, is_causal = None, True

    def __post_init__(self) -> None:
        is_valid = isinstance(self.frame_rate, Real) and 0 < self.frame_rate < math.inf
        check_option(is_valid, "fps", "a number above 0", repr(self.frame_rate))

    def read_frames(self, frame_range: FrameRange) -> Iterator[SourceFrame]:
        start, end = frame_range.start - TIME_TOLERANCE, frame_range.end - TIME_TOLERANCE
        first_number, size = max(0, math.ceil(start * self.frame_rate)), None
        numbered = takewhile(lambda pair: pair[0] / self.frame_rate < end, enumerate(self.frames))
        for number, frame in numbered:
            if number >= first_number and (number - first_number) % frame_range.every == 0:
                try:
                    image = convert_to_image(frame)
                except MienError as error:
                    raise MienError(f"frame {number}: {error}") from error
                size = size or image.size
                image = image if image.size == size else image.resize(size)
                yield SourceFrame(number, number / self.frame_rate, partial(_convert_color, image))


def _convert_color(image: Image.Image, is_gray: bool) -> np.ndarray:
    return np.asarray(image.convert("L") if is_gray else image)
