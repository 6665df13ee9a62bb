"""Assigning each frame's faces to tracks and subjects, by motion and appearance."""

from collections.abc import Sequence

import numpy as np

from mien.detection.appearance import compute_descriptors, compute_signatures
from mien.detection.association import match_greedily
from mien.detection.face_detector import DETECTION_WIDTH, FaceDetector
from mien.detection.subjects import MAX_DISTANCE, SubjectRegistry
from mien.detection.tracks import (
    TRACKING_THRESHOLD_FACTOR,
    Detections,
    Track,
    TrackedFrame,
    VideoFrame,
    compute_shift,
    follow_tracks,
    predict_boxes,
    stack_boxes,
)
from mien.ops import boxes as box_ops

MAX_GAP_SECONDS = 1.0  # after that, only re-identification can continue a track
_MAX_STRIDE_SECONDS = 5.0  # the same, between consecutive analyzed frames
_DRIFT_PER_SECOND = 0.2  # of the descriptor distance that a continuing track may have
_MAX_OFFSET, _MAX_SIZE_RATIO = 1.0, 1.8  # from the predicted box; the offset is in face sizes
_MIN_DESCRIBED_SIZE = 48  # pixels; the descriptor of a smaller face is noisier
_STOP_PENALTY = 0.3  # in face sizes
_OFFSET_COST = 0.1  # in units of descriptor distance
_HEAD_MARGIN, _MIN_OVERLAP, _MIN_ASPECT_RATIO = 0.25, 0.05, 0.7  # they define an occlusion
_MAX_OCCLUDED_DISTANCE = 0.35
_REIDENTIFICATION_SECONDS = 2.0  # from the start of a track


class Tracker:
    """The tracks of one video. Between full-frame scans, it refines each track's predicted box.

    Attributes:
        subjects: Assigns the track IDs.
    """

    def __init__(self, detector: FaceDetector) -> None:
        self.subjects, self._detector = SubjectRegistry(), detector
        self._threshold = TRACKING_THRESHOLD_FACTOR * detector.threshold
        self._tracks: list[Track] = []

    def end_tracks(self) -> None:
        """Forget every position. After a scene cut, only appearance identifies a subject."""
        self._tracks = []

    def track_frame(
        self, frame: VideoFrame, scan: np.ndarray | None, history: Sequence[TrackedFrame]
    ) -> dict[Track, np.ndarray]:
        """Advance by one frame.

        Args:
            frame: The next frame.
            scan: Its detections, if it was scanned.
            history: The preceding frames that have not been output yet. A face that `scan` finds
                is added to those that show it.

        Returns:
            The detection of each visible track.
        """
        self._tracks = [track for track in self._tracks if _is_recent(track, frame.time)]
        predicted = predict_boxes(self._tracks, frame.time)
        detections = follow_tracks(self._tracks, predicted, frame, self._detector, scan is not None)
        boxes, signatures, origins, is_continued = _add_new_faces(detections, frame, scan)
        assigned = {i: track for i, track in enumerate(origins) if track and is_continued[i]}
        unassigned = [index for index in range(len(boxes)) if index not in assigned]
        # A scanned frame describes every face, which keeps the subjects' views up to date.
        described = unassigned if scan is None else list(range(len(boxes)))
        descriptors = dict(zip(described, _describe_faces(frame, boxes[described]), strict=True))
        is_occluded = _find_occluded_boxes(frame, boxes)
        for track in self._tracks:
            track.miss_count += 1
        if unassigned:
            queries = np.array([descriptors[index] for index in unassigned])
            arguments = boxes[unassigned], queries, is_occluded[unassigned], {*assigned.values()}
            matches = self._match_tracks(frame.time, predicted, *arguments)
            assigned |= {unassigned[row]: track for row, track in matches.items()}
        replaced = set()
        for index, (box, signature) in enumerate(zip(boxes, signatures, strict=True)):
            if index in assigned:
                assigned[index].add_detection(frame, box, signature)
            elif origins[index] and (is_occluded[index] or box[4] < self._detector.threshold):
                continue  # too little is visible for a new subject
            else:
                subject = self.subjects.create_subject(frame.time, descriptors[index])
                assigned[index] = Track(subject, box, signature, frame, frame.time)
                self._tracks.append(assigned[index])
                replaced.add(origins[index])
            assigned[index].is_occluded = is_occluded[index]
        self._tracks = [t for t in self._tracks if not (t.miss_count == 1 and t in replaced)]
        self._backfill_tracks([assigned[i] for i in unassigned if i in assigned], history)
        visible = [index for index in described if index in assigned and not is_occluded[index]]
        self._update_subjects({assigned[index]: descriptors[index] for index in visible})
        return {track: track.box for track in assigned.values()}

    def _match_tracks(
        self,
        time: float,
        predicted: np.ndarray,
        boxes: np.ndarray,
        descriptors: np.ndarray,
        is_occluded: np.ndarray,
        excluded: set[Track],
    ) -> dict[int, Track]:
        """Match detections, by index, to nearby tracks of similar appearance."""
        costs = np.full((len(self._tracks), len(boxes)), np.inf)
        for index, track in enumerate(self._tracks):
            if track in excluded:
                continue
            # A face may also have stopped where it was lost.
            references = np.array([predicted[index], track.box])
            offsets, size_changes = box_ops.compare_positions(references, boxes)
            offsets = np.minimum(offsets[0], offsets[1] + _STOP_PENALTY)
            is_feasible = (offsets < _MAX_OFFSET) & (size_changes[0] < np.log(_MAX_SIZE_RATIO))
            if not is_feasible.any():
                continue
            if not track.is_occluded:  # its latest view is the most similar one
                track.subject.add_views(_describe_faces(track.frame, track.box[None]))
            distances = track.subject.measure_distances(descriptors)
            max_distance = MAX_DISTANCE + _DRIFT_PER_SECOND * min(time - track.time, 0.3)
            max_distance *= max(1, _MIN_DESCRIBED_SIZE / float(box_ops.compute_sizes(track.box)))
            is_feasible &= distances < np.maximum(
                max_distance, is_occluded * _MAX_OCCLUDED_DISTANCE
            )
            costs[index, is_feasible] = (distances + _OFFSET_COST * offsets)[is_feasible]
        return {row: self._tracks[index] for row, index in match_greedily(costs).items()}

    def _backfill_tracks(self, tracks: list[Track], history: Sequence[TrackedFrame]) -> None:
        """Extend tracks backward through `history`, since faces appear between scans."""
        boxes = {track: track.box for track in tracks}
        steps = dict.fromkeys(tracks, np.zeros(DETECTION_WIDTH))  # of the center, per frame
        for frame, earlier_boxes in reversed(history):
            if not (boxes := {t: box for t, box in boxes.items() if t not in earlier_boxes}):
                return
            previous, predicted = boxes, stack_boxes(box + steps[t] for t, box in boxes.items())
            refined = self._detector.refine_detections(frame.image, predicted)
            is_known = box_ops.find_duplicate_boxes(stack_boxes(earlier_boxes.values()), refined)
            is_found = (refined[:, 4] >= self._threshold) & ~is_known
            boxes = {t: box for t, box, keep in zip(boxes, refined, is_found, strict=True) if keep}
            earlier_boxes |= boxes
            for track, box in boxes.items():
                steps[track] = compute_shift(previous[track], box)
                track.start_time = min(track.start_time, frame.time)

    def _update_subjects(self, descriptors: dict[Track, np.ndarray]) -> None:
        """Store the views of unoccluded faces, and re-identify the subjects of recent tracks."""
        for track, descriptor in descriptors.items():
            subject = track.subject
            subject.add_views([descriptor])
            subject.rivals |= [other.subject for other in descriptors if other is not track]
            if track.is_reidentified or track.time - track.start_time > _REIDENTIFICATION_SECONDS:
                continue
            track.subject = self.subjects.reidentify(subject, track.start_time)
            if track.subject is not subject:
                track.is_reidentified = True
                self._tracks = [
                    other
                    for other in self._tracks
                    if other is track or other.subject is not track.subject
                ]


def _describe_faces(frame: VideoFrame, boxes: np.ndarray) -> list[np.ndarray]:
    return list(compute_descriptors(frame.read_color(), list(boxes))) if len(boxes) else []


def _is_recent(track: Track, time: float) -> bool:
    return time - track.time <= (MAX_GAP_SECONDS if track.miss_count else _MAX_STRIDE_SECONDS)


def _add_new_faces(
    detections: Detections, frame: VideoFrame, scan: np.ndarray | None
) -> Detections:
    """Append the boxes of `scan` that no track has found."""
    if scan is None:
        return detections
    boxes, signatures, origins, is_continued = detections
    new_boxes = scan[~box_ops.find_duplicate_boxes(boxes, scan)]
    return Detections(
        np.concatenate([boxes, new_boxes]),
        np.concatenate([signatures, compute_signatures(frame.luma, new_boxes)]),
        origins + [None] * len(new_boxes),
        is_continued + [False] * len(new_boxes),
    )


def _find_occluded_boxes(frame: VideoFrame, boxes: np.ndarray) -> np.ndarray:
    """Mark the faces that another head or the frame's edge may partly hide."""
    extents = boxes[:, 2:4] - boxes[:, :2]
    heads = boxes[:, :4] + _HEAD_MARGIN * np.hstack([-extents, extents])
    is_overlapping = box_ops.compute_intersection_over_min(heads, boxes) > _MIN_OVERLAP
    is_at_edge = (boxes[:, :2] < 1) | (boxes[:, 2:4] > np.subtract(frame.image.size, 1))
    is_truncated = is_at_edge & (extents < _MIN_ASPECT_RATIO * extents[:, ::-1])
    return (is_overlapping.sum(axis=1) > 1) | is_truncated.any(axis=1)
