"""The state of a tracked face, and how it is followed into the next frame."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from mien.detection.appearance import compare_signatures, compute_signatures
from mien.detection.face_detector import DETECTION_WIDTH, FaceDetector
from mien.detection.subjects import Subject
from mien.ops.boxes import compute_duplicate_matrix, remove_duplicate_boxes

TRACKING_THRESHOLD_FACTOR = 0.7  # a tracked face needs less confidence than a new one
_MAX_SEARCH_FRAMES = 10  # in which a lost face is searched for at its predicted position
_MAX_VELOCITY_INTERVAL = 0.25  # seconds; the velocity is not estimated across a longer one
_MAX_FROZEN_DIFFERENCE = 1.0  # between signatures, in 8-bit units
# Signature distances: below the first a box needs no refinement, and above the second, the
# descriptor decides whether a track continues.
_MAX_UNCHANGED_DISTANCE, _MAX_CONTINUED_DISTANCE = 0.025, 0.08


class VideoFrame(NamedTuple):
    """A frame to analyze.

    Attributes:
        number: Its index in the video.
        time: Seconds since the first frame.
        image: The pixels, in grayscale if no network needs color.
        luma: The grayscale pixels as an array.
        read_color: Returns the RGB array, which only some frames need.
    """

    number: int
    time: float
    image: Image.Image
    luma: np.ndarray
    read_color: Callable[[], np.ndarray]


@dataclass(eq=False)
class Track:
    """The continuous motion of one face. A subject who leaves and returns has several."""

    subject: Subject
    box: np.ndarray
    signature: np.ndarray
    frame: VideoFrame
    start_time: float
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(DETECTION_WIDTH))
    miss_count: int = 0  # analyzed frames since the last detection
    is_occluded: bool = False
    is_reidentified: bool = False

    @property
    def time(self) -> float:
        """The time of the last detection."""
        return self.frame.time

    def add_detection(self, frame: VideoFrame, box: np.ndarray, signature: np.ndarray) -> None:
        """Continue with the detection `box` in `frame`, whose signature is `signature`."""
        if 0 < (interval := frame.time - self.time) <= _MAX_VELOCITY_INTERVAL:
            self.velocity += 0.4 * (compute_shift(self.box, box) / interval - self.velocity)
        self.box, self.signature, self.miss_count = box, signature, 0
        self.frame, self.subject.last_time = frame, frame.time


type TrackedFrame = tuple[VideoFrame, dict[Track, np.ndarray]]


class Detections(NamedTuple):
    """The faces in one frame.

    Attributes:
        boxes: A detection per row.
        signatures: The signature of each when it was last refined.
        origins: The track that found each, or None if a scan did.
        is_continued: Whether each looks like its origin did.
    """

    boxes: np.ndarray
    signatures: np.ndarray
    origins: list[Track | None]
    is_continued: list[bool]


def follow_tracks(
    tracks: Sequence[Track],
    predicted: np.ndarray,
    frame: VideoFrame,
    detector: FaceDetector,
    is_scanned: bool,
) -> Detections:
    """Find the face of each track, at its last box, at its predicted box, or by refinement.

    Args:
        tracks: The recent tracks.
        predicted: Their boxes, extrapolated to `frame`.
        frame: The next frame.
        detector: Refines the boxes.
        is_scanned: Whether to refine every face that has changed at all.

    Returns:
        The faces that were found, each once.
    """
    boxes = stack_boxes(track.box for track in tracks)
    current = compute_signatures(frame.luma, np.concatenate([boxes, predicted]))
    if not tracks:
        return Detections(boxes, current, [], [])
    signatures, current = (
        np.array([t.signature for t in tracks]),
        current.reshape(2, len(tracks), -1),
    )
    distances, miss_counts = compare_signatures(current, signatures), [t.miss_count for t in tracks]
    # Refining a frozen face would feed its box back into itself, and let it drift.
    is_frozen = np.abs(current[0] - signatures).max(axis=1) <= _MAX_FROZEN_DIFFERENCE
    has_moved, distances = ~is_frozen & (distances[1] < distances[0]), distances.min(axis=0)
    boxes[has_moved] = predicted[has_moved].clip(None, [*frame.image.size * 2, 1, np.inf])
    boxes[:, :4] = np.maximum(boxes[:, :4], 0)
    is_found = is_frozen | (distances < (0 if is_scanned else _MAX_UNCHANGED_DISTANCE))
    searched = np.flatnonzero(~is_found & np.less(miss_counts, _MAX_SEARCH_FRAMES))
    if len(searched):
        boxes[searched] = refined = detector.refine_detections(frame.image, predicted[searched])
        is_found[searched] = refined[:, 4] >= TRACKING_THRESHOLD_FACTOR * detector.threshold
        refined_signatures = compute_signatures(frame.luma, refined)
        refined_distances = compare_signatures(refined_signatures, signatures[searched])
        distances[searched] = np.minimum(distances[searched], refined_distances)
        signatures[searched] = refined_signatures
    indices = np.flatnonzero(is_found)
    is_continued = is_frozen | (distances < _MAX_CONTINUED_DISTANCE)
    is_shared = compute_duplicate_matrix(boxes[indices], boxes[indices]).sum(axis=1) > 1
    if is_shared.any():  # several tracks have found one face, so the tracker must choose
        is_continued[indices[is_shared]] = False
        indexed_boxes = np.column_stack([boxes[indices], indices])
        indices = remove_duplicate_boxes(indexed_boxes)[:, -1].astype(int)
    origins: list[Track | None] = [tracks[index] for index in indices.tolist()]
    return Detections(boxes[indices], signatures[indices], origins, is_continued[indices].tolist())


def predict_boxes(tracks: Iterable[Track], time: float) -> np.ndarray:
    """Extrapolate the box of each of `tracks` to `time`."""
    return stack_boxes(track.box + track.velocity * (time - track.time) for track in tracks)


def compute_shift(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the offset that moves the detection `first` to the center of `second`."""
    x1, y1, x2, y2 = (second[:4] - first[:4]).tolist()
    return np.array([x1 + x2, y1 + y2, x1 + x2, y1 + y2, 0, 0]) / 2


def stack_boxes(boxes: Iterable[np.ndarray]) -> np.ndarray:
    """Return any number of detections as the rows of a new array."""
    return np.array(list(boxes)).reshape(-1, DETECTION_WIDTH)
