"""Scheduling the full-frame scans of a video, and running the tracker over its frames."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np

from mien.detection.appearance import compute_signatures
from mien.detection.face_detector import FaceDetector
from mien.detection.tracker import Tracker
from mien.detection.tracks import TrackedFrame, VideoFrame
from mien.runtime.threads import THREAD_COUNT, buffer_items

_SCAN_SECONDS, _MAX_SCAN_INTERVAL = 0.99, 12  # the interval is in analyzed frames
_CAUSAL_SCAN_SECONDS = 0.13  # without backfilling, a new face waits for the next scan
_SCENE_CUT_THRESHOLD = 0.6  # difference between thumbnails, as a fraction of their contrast
_THUMBNAIL_SIZE = 14
_MAX_QUEUED_PIXELS = 40e6  # in the frames that wait for a scan


class _ScheduledFrame(NamedTuple):
    frame: VideoFrame
    is_scene_cut: bool
    scan: Future[np.ndarray] | None


def track_faces(
    frames: Iterable[VideoFrame],
    detector: FaceDetector,
    min_face_size: int | None,
    pool: Executor,
    is_causal: bool,
) -> Iterator[tuple[VideoFrame, dict[int, np.ndarray]]]:
    """Detect and track the faces in a video.

    Args:
        frames: The frames to analyze, in order.
        detector: The face detector.
        min_face_size: As for `FaceDetector.find_faces`.
        pool: Runs the full-frame scans.
        is_causal: Whether to yield each frame before reading the next. Otherwise scans run ahead
            of the tracker, and a frame waits for the next scan, which may add faces to it.

    Yields:
        Each frame and its detections by track ID, which counts from 1.
    """

    def is_queue_full(queue: deque[_ScheduledFrame]) -> bool:
        max_length = min(_MAX_SCAN_INTERVAL * THREAD_COUNT, get_max_length(queue[0].frame))
        return is_causal or len(queue) > max_length

    def is_final(queue: deque[TrackedFrame]) -> bool:
        max_length = min(2 * _MAX_SCAN_INTERVAL, get_max_length(queue[0][0]))
        return is_causal or len(queue) > max_length

    def get_max_length(frame: VideoFrame) -> float:
        return max(1, _MAX_QUEUED_PIXELS / frame.luma.size)

    def run_tracker() -> Iterator[TrackedFrame]:
        for frame, is_scene_cut, scan in buffer_items(scheduled, is_queue_full):
            if is_scene_cut:
                tracker.end_tracks()
                history.clear()
            boxes = tracker.track_frame(frame, scan.result() if scan else None, history)
            history.append((frame, boxes))
            yield frame, boxes

    tracker, history = Tracker(detector), deque[TrackedFrame]()
    scan_seconds = _CAUSAL_SCAN_SECONDS if is_causal else _SCAN_SECONDS
    scheduled = _submit_scans(frames, detector, min_face_size, pool, scan_seconds)
    for frame, boxes in buffer_items(run_tracker(), is_final):
        if history and history[0][0] is frame:
            history.popleft()
        yield frame, {tracker.subjects.get_track_id(t.subject): box for t, box in boxes.items()}


def _submit_scans(
    frames: Iterable[VideoFrame],
    detector: FaceDetector,
    min_face_size: int | None,
    pool: Executor,
    interval_seconds: float,
) -> Iterator[_ScheduledFrame]:
    """Start a full-frame scan at regular intervals and at every scene cut."""
    scan_time, unscanned_count, previous = -np.inf, 0, None
    for frame in frames:
        full_box = np.array([[0, 0, *frame.image.size]])
        [thumbnail], scan = compute_signatures(frame.luma, full_box, _THUMBNAIL_SIZE), None
        is_scene_cut = previous is not None and _is_scene_cut(previous, thumbnail)
        previous, unscanned_count = thumbnail, unscanned_count + 1
        is_due = frame.time - scan_time >= interval_seconds or unscanned_count >= _MAX_SCAN_INTERVAL
        if is_scene_cut or is_due:
            scan = pool.submit(detector.find_faces, frame.image, min_face_size, is_frame=True)
            scan_time, unscanned_count = frame.time, 0
        yield _ScheduledFrame(frame, is_scene_cut, scan)


def _is_scene_cut(previous: np.ndarray, current: np.ndarray) -> bool:
    """Compare two zero-mean thumbnails."""
    contrast = (np.abs(previous).sum() + np.abs(current).sum()) / 2
    return bool(np.abs(previous - current).sum() > _SCENE_CUT_THRESHOLD * contrast + len(current))
