"""Turning a flickering sequence of labels into episodes."""

from collections.abc import Iterator

from mien.inference.records import TIME_RESOLUTION

type Span = tuple[str | None, float, float]  # a label or None, with its start and end in seconds


class LabelSmoother:
    """Follows one label sequence with a CUSUM change detector, in constant memory.

    Another label takes over once it has led the current one by `min_seconds`. Its episode is
    backdated to where that lead began, so a real change keeps its exact time.

    Args:
        min_seconds: The minimum length of an episode, unless the whole sequence is shorter.
        start: When the sequence starts, in seconds.

    Attributes:
        end: The end of the latest frame.
    """

    def __init__(self, min_seconds: float, start: float) -> None:
        self._min_lead, self._start, self.end = min_seconds - TIME_RESOLUTION, start, start
        self._current: list[str | None] = []  # empty until a label has taken the lead
        self._leads: dict[str | None, tuple[float, float]] = {}  # the lead, and when it began

    def add_frame(self, label: str | None, start: float, end: float) -> Iterator[Span]:
        """Add a frame from `start` to `end` with `label`, and yield any episode that it ends."""
        self.end, seconds = end, end - start
        if label in self._current:
            leads = self._leads.items()
            self._leads = {k: (lead - seconds, time) for k, (lead, time) in leads if lead > seconds}
            return
        lead, lead_start = self._leads.get(label, (0.0, start))
        self._leads[label] = lead + seconds, lead_start
        if lead + seconds >= self._min_lead:
            if self._current:
                yield self._current[0], self._start, lead_start
                self._start = lead_start
            self._current, self._leads = [label], {}

    def finish(self) -> Span:
        """Return the last episode."""
        [label] = self._current or [max(self._leads, key=lambda key: self._leads[key][0])]
        return label, self._start, self.end
