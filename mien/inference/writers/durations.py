"""The time span of each analyzed frame, which timelines and summaries are made of."""

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from mien.errors import MienError
from mien.inference.records import Face, Record
from mien.io.video import FrameRange, open_video

_MAX_LIVE_FRAME_SECONDS = 5  # or a second per frame of the stride; longer is a lost connection


class FrameAggregator(ABC):
    """Gives a subclass each frame's faces, once the next record tells when the frame ends.

    Args:
        frame_range: The analyzed frames of each video.
    """

    def __init__(self, frame_range: FrameRange) -> None:
        self._range, self._interval = frame_range, 0.0
        self._pending: Record | None = None

    @abstractmethod
    def add_frame(self, source: str, start: float, end: float, faces: list[Face]) -> None:
        """Process the `faces` that are visible in `source` from `start` to `end`, in seconds."""

    @abstractmethod
    def finish_source(self) -> None:
        """Process the end of a video."""

    @abstractmethod
    def write_files(self) -> None:
        """Write the result."""

    def add_record(self, record: Record) -> None:
        """Process the next `record`, in output order. It is ignored if it has no time."""
        if (time := record.get("time")) is None:
            return
        if previous := self._pending:
            is_later = (record["frame"] or 0) > (previous["frame"] or 0)
            if record["source"] == previous["source"] and is_later:
                self._add_pending_frame(previous, time)
            else:
                self._close_source()
        self._pending = record

    def close(self) -> None:
        """End the last video, and write the files."""
        self._close_source()
        self.write_files()

    def _add_pending_frame(self, record: Record, end: float) -> None:
        start = record["time"] or 0.0
        if "clock" in record and end - start > max(_MAX_LIVE_FRAME_SECONDS, self._range.every):
            end = start + self._interval
        self._interval = end - start
        self.add_frame(str(record["source"]), start, round(end, 6), record["faces"])

    def _close_source(self) -> None:
        """No later record has the end of a video's last frame, so read it from the file."""
        if not (record := self._pending):
            return
        path, time = Path(str(record["source"])), record["time"] or 0.0
        if "clock" in record:
            time += self._interval
        else:
            with suppress(MienError), open_video(path, skip_unreadable=True) as video:
                time = min(video.find_end_time(time, self._range.every), self._range.end)
        self._add_pending_frame(record, time)
        self._pending = None
        self.finish_source()
