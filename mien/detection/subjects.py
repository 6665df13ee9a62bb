"""Re-identification: recognizing a subject who returns later in the same video."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np

MAX_DISTANCE = 0.125  # between descriptors of one subject; few different people are closer
_MAX_RIVAL_RATIO = 0.7  # of the distance to the most similar subject that is known to differ
_MIN_VIEW_DISTANCE, _MAX_VIEW_COUNT = 0.03, 16
_MAX_SUBJECT_COUNT = 256  # bounds the memory use; the longest absent are forgotten


@dataclass(eq=False)
class Subject:
    """One person or animal.

    Attributes:
        last_time: When it was last detected, in seconds.
        views: Its descriptors: the latest that differ from each other.
        rivals: The subjects that were visible at the same time, and so are known to differ.
        track_id: Its ID in the output, or 0 until it has appeared there.
    """

    last_time: float
    views: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=_MAX_VIEW_COUNT))
    rivals: WeakSet["Subject"] = field(default_factory=WeakSet)
    track_id: int = 0

    def measure_distances(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the distance from each of `descriptors` to the nearest view."""
        return 1 - (descriptors @ np.array(self.views).T).max(axis=-1)

    def add_views(self, descriptors: Iterable[np.ndarray]) -> None:
        """Store those of `descriptors` that differ from every stored view."""
        for descriptor in descriptors:
            if not self.views or self.measure_distances(descriptor) > _MIN_VIEW_DISTANCE:
                self.views.append(descriptor.copy())


class SubjectRegistry:
    """The subjects of one video."""

    def __init__(self) -> None:
        self._subjects: list[Subject] = []
        self._id_count = 0

    def create_subject(self, time: float, descriptor: np.ndarray) -> Subject:
        """Register and return a new subject, first detected at `time` with `descriptor`."""
        self._subjects.append(subject := Subject(time))
        subject.add_views([descriptor])
        if len(self._subjects) > _MAX_SUBJECT_COUNT:
            self._subjects.remove(min(self._subjects, key=lambda other: other.last_time))
        return subject

    def get_track_id(self, subject: Subject) -> int:
        """Return the ID of `subject`. IDs count from 1, in the order of the first calls."""
        if not subject.track_id:
            subject.track_id = self._id_count = self._id_count + 1
        return subject.track_id

    def reidentify(self, subject: Subject, start_time: float) -> Subject:
        """Merge a new subject into an earlier one that it matches.

        The limit on their distance is lower among subjects that look alike, such as littermates,
        since a second track for one subject does less harm than one track for two.

        Args:
            subject: The subject of a new track.
            start_time: When that track started. A subject that was visible since is no candidate.

        Returns:
            The earlier subject, or `subject` if none matches.
        """
        views = np.array(subject.views)
        distances = {other: other.measure_distances(views).min() for other in self._subjects}
        candidates = (other for other in self._subjects if other.last_time < start_time)
        best = min(candidates, key=distances.__getitem__, default=subject)
        rival_distances = (distances.get(rival, 1) for rival in (*best.rivals, *subject.rivals))
        limit = min(MAX_DISTANCE, _MAX_RIVAL_RATIO * min(rival_distances, default=1))
        if best is subject or distances[best] >= limit:
            return subject
        best.add_views(views)
        best.last_time = subject.last_time
        best.rivals |= subject.rivals
        self._subjects = [other for other in self._subjects if other is not subject]
        return best
