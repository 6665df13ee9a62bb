"""Association of the detections in a clip's frames into tracks, by position."""

from collections.abc import Sequence

import numpy as np

from mien.ops import boxes as box_ops

Track = dict[int, np.ndarray]  # frame index -> box with confidence

_MAX_DISTANCE = 1.0  # between the centers of consecutive detections, in face sizes
_MAX_OCCLUDED_DISTANCE = 0.3  # the same, for an occluded track among other tracks
_OCCLUSION_FRAMES = 3  # a track that is unmatched for longer counts as occluded
_MAX_SIZE_RATIO = 1.8


def match_boxes(previous: np.ndarray, boxes: np.ndarray, ages: Sequence[int]) -> dict[int, int]:
    """Match detections to tracks greedily, by center distance and size change.

    Args:
        previous: The last box of each track.
        boxes: The detections in the current frame.
        ages: The number of frames since each of `previous` was detected.

    Returns:
        A mapping from an index into `boxes` to an index into `previous`, without unmatched boxes.
    """
    distances, size_changes = box_ops.compare_positions(previous, boxes)
    is_occluded = (len(previous) > 1) & (np.array(ages) > _OCCLUSION_FRAMES)
    max_distances = np.where(is_occluded, _MAX_OCCLUDED_DISTANCE, _MAX_DISTANCE)[:, None]
    is_feasible = (distances < max_distances) & (size_changes < np.log(_MAX_SIZE_RATIO))
    return match_greedily(np.where(is_feasible, distances + size_changes, np.inf))


def match_greedily(costs: np.ndarray) -> dict[int, int]:
    """Match columns to rows in order of cost.

    Args:
        costs: A matrix with infinity for infeasible pairs. It is overwritten.

    Returns:
        The row index of each matched column index.
    """
    matches = {}
    while np.isfinite(costs).any():
        row, column = divmod(int(costs.argmin()), costs.shape[1])
        matches[column] = row
        costs[row], costs[:, column] = np.inf, np.inf
    return matches


def link_tracks(detections: Sequence[np.ndarray]) -> list[Track]:
    """Link per-frame detections into tracks.

    Every face is tracked, so that a neighbor cannot take over the track of an occluded face.

    Args:
        detections: The boxes of each frame, shaped (count, 5).

    Returns:
        The tracks, in order of first detection.
    """
    tracks: list[Track] = []
    for frame, boxes in enumerate(detections):
        previous = np.array([track[max(track)] for track in tracks]).reshape(-1, 5)
        matches = match_boxes(previous, boxes, [frame - max(track) for track in tracks])
        for index, box in enumerate(boxes):
            if index in matches:
                tracks[matches[index]][frame] = box
            else:
                tracks.append({frame: box})
    return tracks


def rank_tracks(tracks: list[Track], hint: np.ndarray | None) -> list[Track]:
    """Rank the candidates for a clip's subject by their total confidence.

    Args:
        tracks: All tracks of the clip.
        hint: The subject's box, shaped (1, 4). If given, only the earliest tracks that start
            inside it are candidates, and their confidence is weighted by the IoU with it.

    Returns:
        The candidates, best first.
    """

    def get_first_box(track: Track) -> np.ndarray:
        return track[min(track)][None]

    def compute_score(track: Track) -> float:
        weight = 1 if hint is None else 0.1 + box_ops.compute_iou(get_first_box(track), hint)[0, 0]
        return weight * sum(box[4] for box in track.values())

    if hint is not None:
        overlap = box_ops.compute_intersection_over_min
        tracks = [track for track in tracks if overlap(get_first_box(track), hint)[0, 0] > 0.5]
        first_frame = min(map(min, tracks), default=0)
        tracks = [track for track in tracks if min(track) <= first_frame + _OCCLUSION_FRAMES]
    return sorted(tracks, key=compute_score, reverse=True)


def interpolate_track(track: Track, frame_count: int) -> np.ndarray:
    """Fill a track's gaps by linear interpolation, and its ends with the nearest box.

    Args:
        track: A track with at least one box.
        frame_count: The length of the clip.

    Returns:
        Box corners, shaped (frame_count, 4).
    """
    columns = np.array(list(track.values()))[:, :4].T
    return np.stack([np.interp(range(frame_count), list(track), column) for column in columns], 1)
