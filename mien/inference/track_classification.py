"""Classification of tracked faces: per frame, per sliding window, or per track."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mien.detection.tracker import MAX_GAP_SECONDS
from mien.errors import MienError
from mien.io.clips import select_frame_indices
from mien.runtime.threads import THREAD_COUNT, buffer_items
from mien.serialization.backend import InferenceBackend

type _Submit = Callable[[list[np.ndarray]], Future[list[np.ndarray]]]

_STRIDES_PER_WINDOW = 4
_MIN_TASK_SIZE = 8  # faces or frames per task of the thread pool, which amortizes its overhead


@dataclass
class TrackedDetection:
    """One face in one frame.

    Attributes:
        track: The track ID.
        time: The frame's time in seconds.
        box: x1, y1, x2, y2 and the confidence.
        pixels: The preprocessed crop.
        future: The outputs of its batch, once the classification has been submitted.
        batch_index: Its position in that batch.
    """

    track: int
    time: float
    box: np.ndarray
    pixels: np.ndarray
    future: Future[list[np.ndarray]] | None = None
    batch_index: int = 0

    @property
    def probabilities(self) -> np.ndarray:
        """The class probabilities. Blocks until they are computed."""
        assert self.future
        return self.future.result()[self.batch_index]


class FrameDetections(NamedTuple):
    """The detections of one frame, with its index in the video and its time in seconds."""

    number: int
    time: float
    detections: list[TrackedDetection]


def classify_frames(
    frames: Iterable[FrameDetections],
    backend: InferenceBackend,
    window_seconds: float,
    pool: Executor,
    is_causal: bool,
) -> Iterator[FrameDetections]:
    """Classify every detection in a thread pool.

    Args:
        frames: The detections of each analyzed frame, in order.
        backend: The classifier.
        window_seconds: The length of the sliding window. Used only by a clip model.
        pool: Runs the classifier.
        is_causal: Whether to yield each frame before reading the next.

    Returns:
        An iterator over the same frames, in which every detection has `probabilities`.
    """
    task_size = 1 if is_causal else max(_MIN_TASK_SIZE, backend.batch_size)

    def is_ready(queue: deque[FrameDetections]) -> bool:
        futures = [detection.future for detection in queue[0].detections]
        is_done = all(future and future.done() for future in futures)
        return is_causal or is_done or (all(futures) and len(queue) > 2 * task_size * THREAD_COUNT)

    def submit(samples: list[np.ndarray]) -> Future[list[np.ndarray]]:
        return pool.submit(backend.run_batch, samples)

    if backend.metadata.takes_clips:
        frame_count = backend.metadata.preprocessing.frames
        create_window = partial(_SlidingWindow, window_seconds, frame_count, is_causal, submit)
        return buffer_items(_submit_windows(frames, create_window), is_ready)
    return buffer_items(_submit_batches(frames, task_size, submit), is_ready)


def _submit_batches(
    frames: Iterable[FrameDetections], size: int, submit: _Submit
) -> Iterator[FrameDetections]:
    """Submit a batch once it has `size` faces or spans `size` frames."""
    batch, frame_count = list[TrackedDetection](), 0

    def flush_batch() -> None:
        future = submit([detection.pixels for detection in batch])
        for index, detection in enumerate(batch):
            detection.future, detection.batch_index = future, index
        batch.clear()

    try:
        for frame in frames:
            batch.extend(frame.detections)
            frame_count = frame_count + 1 if batch else 0
            if max(len(batch), frame_count) >= size:
                flush_batch()
                frame_count = 0
            yield frame
    except MienError:  # the frames before a decoding error are still classified
        flush_batch()
        raise
    flush_batch()


class _SlidingWindow(deque[TrackedDetection]):
    """The latest detections of one track. A result covers those since the previous result.

    A causal window cannot wait, so there a result covers the detections until the next one.
    """

    def __init__(self, seconds: float, frame_count: int, is_causal: bool, submit: _Submit) -> None:
        super().__init__()
        self._seconds, self._frame_count = seconds, frame_count
        self._is_causal, self._submit = is_causal, submit
        self._submitted_time: float | None = None

    def add_detection(self, detection: TrackedDetection) -> None:
        """Advance the window, and classify it after each stride."""
        previous_future = self[-1].future if self else None
        self.append(detection)
        while self[0].future and len(self) > 1 and detection.time - self[1].time >= self._seconds:
            self.popleft()
        if self._submitted_time is None:
            is_due = self._is_causal or detection.time - self[0].time >= self._seconds
        else:
            is_due = detection.time - self._submitted_time >= self._seconds / _STRIDES_PER_WINDOW
        if is_due:
            self.submit_clip()
        elif self._is_causal:
            detection.future = previous_future

    def submit_clip(self) -> None:
        """Classify the window, and assign the result to the detections that have none."""
        if self[-1].future:
            return
        times = np.array([detection.time for detection in self])
        indices = select_frame_indices(times, self._frame_count)
        future = self._submit([np.concatenate([self[index].pixels for index in indices])])
        for detection in self:
            detection.future = detection.future or future
        self._submitted_time = self[-1].time


def _submit_windows(
    frames: Iterable[FrameDetections], create_window: Callable[[], _SlidingWindow]
) -> Iterator[FrameDetections]:
    windows: dict[int, _SlidingWindow] = defaultdict(create_window)

    def flush_windows(cutoff_time: float) -> None:
        for track in [track for track, window in windows.items() if window[-1].time < cutoff_time]:
            windows.pop(track).submit_clip()

    try:
        for frame in frames:
            for detection in frame.detections:
                windows[detection.track].add_detection(detection)
            flush_windows(frame.time - MAX_GAP_SECONDS)
            yield frame
    except MienError:  # the frames before a decoding error are still classified
        flush_windows(np.inf)
        raise
    flush_windows(np.inf)


def aggregate_tracks(frames: Iterable[FrameDetections]) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """Reduce classified frames to one result per track.

    Args:
        frames: The output of `classify_frames`.

    Returns:
        Each track's ID, highest-confidence box and mean probabilities.
    """
    boxes: dict[int, np.ndarray] = {}
    sums: dict[int, np.ndarray] = {}
    counts: Counter[int] = Counter()
    for face in (detection for frame in frames for detection in frame.detections):
        boxes[face.track] = max(boxes.get(face.track, face.box), face.box, key=lambda box: box[4])
        sums[face.track] = sums.get(face.track, 0) + face.probabilities.astype(float)
        counts[face.track] += 1
    return [(track, boxes[track], total / counts[track]) for track, total in sums.items()]
