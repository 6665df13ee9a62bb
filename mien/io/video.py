"""Video decoding. Frames are in display order, and times are seconds from the first frame."""

import errno
import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from itertools import chain, islice, takewhile
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, cast

from mien.errors import MienError, check_option
from mien.io.containers import find_video_stream, open_container
from mien.io.video_frame import DecodedFrame, DisplayTransform

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

TIME_TOLERANCE = 0.001  # seconds; the resolution of Matroska's timestamps
_DURATION_TOLERANCE = 0.5  # seconds by which an intact file may end before its stated duration
_MAX_REORDER_DELAY = 3  # seconds; a larger step backward is a timestamp reset, not frame reordering
_MAX_PIXEL_COUNT = 8192 * 4320
_PROBE_PACKET_COUNT = 16
_TIME_PATTERN = r"(?:(\d+):([0-5]?\d):(?=[0-5]?\d(?!\d)))?(\d+(?:[.,]\d*)?|[.,]\d+)"


def parse_seconds(text: str, source: str) -> float:
    """Parse a time.

    Args:
        text: Seconds or h:mm:ss, with a decimal point or a decimal comma.
        source: The option or file location that error messages name.

    Returns:
        The time in seconds.

    Raises:
        MienError: If `text` is malformed or ambiguous.
    """
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise MienError(f"{source}: '{text}' could be thousands or thousandths; remove the comma")
    if re.fullmatch(r"\d(\.\d+)?E[+-]\d\d", text, re.ASCII | re.IGNORECASE):  # from a spreadsheet
        return float(text)
    if match := re.fullmatch(_TIME_PATTERN, text, re.ASCII):
        hours, minutes, seconds = match.groups(default="0")
        return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
    if re.fullmatch(r"\d+:\d+", text):
        raise MienError(f"{source}: '{text}' could be hours or minutes; write it as h:mm:ss")
    if re.fullmatch(r"\d+:[0-5]\d[.,]\d+", text):  # how spreadsheets display fractional seconds
        raise MienError(f"{source}: '{text}' may be missing its hours; write it as h:mm:ss")
    raise MienError(f"{source}: a time must be in seconds or h:mm:ss, not '{text}'")


@dataclass(frozen=True)
class FrameRange:
    """A selection of frames from a video.

    Attributes:
        start: The inclusive start time, in seconds.
        end: The exclusive end time, in seconds.
        every: The stride, in frames.

    Raises:
        MienError: If a field has the wrong type or is out of range.
    """

    start: float = 0.0
    end: float = math.inf
    every: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            expected_type = Integral if name == "every" else Real
            expected = "an integer" if name == "every" else "a number"
            check_option(isinstance(value, expected_type), name, expected, repr(value))
        check_option(0 <= self.start < math.inf, "start", "at least 0", self.start)
        check_option(self.end > self.start, "end", f"after the start, {self.start:g} s", self.end)
        check_option(self.every > 0, "every", "at least 1", self.every)


ALL_FRAMES = FrameRange()


class VideoReader:
    """A reader for a container that has timestamps. Create one with `open_video`.

    AVI, and a raw stream that was copied into a container, store no presentation times. FFmpeg's
    estimated pts are then in decoding order, so the frames' dts, in display order, are used.

    Args:
        path: The video file.
        container: The open container of `path`.
        skip_unreadable: Whether to continue after a corrupt packet.

    Attributes:
        size: The displayed (width, height), in pixels.
        frame_rate: The average number of frames per second.

    Raises:
        MienError: If the file has no decodable frames, or they are larger than 8K.
    """

    def __init__(self, path: Path, container: "InputContainer", skip_unreadable: bool) -> None:
        self._skip_unreadable, self._decode_error = skip_unreadable, ""
        if (stream := find_video_stream(container)) is None:
            raise MienError(f"{path}: contains no video stream")
        if (codec := stream.codec_context) is None:
            raise MienError(f"{path}: FFmpeg has no decoder for its video codec")
        self.path, self._container, self._stream = path, container, stream
        if codec.width * codec.height > _MAX_PIXEL_COUNT:
            raise MienError(f"{path}: frame size {codec.width}x{codec.height} exceeds the 8K limit")
        if not (frames := self._decode_first_frames()):
            raise MienError(f"{path}: contains no frames; it may be truncated")
        first = frames[0]
        self._display = DisplayTransform.from_frame(first, float(stream.sample_aspect_ratio or 1))
        self.size = DecodedFrame(0, first, self._display).to_image().size
        frame_rate = self._get_frame_rate() or Fraction(25)
        self.frame_rate = Fraction(frame_rate.numerator, frame_rate.denominator)
        self._format = container.format.name.partition(",")[0]
        timestamps = [frame.pts or 0 for frame in frames]
        self._uses_dts = self._format == "avi" or timestamps != sorted(timestamps)
        self._offset, self._first_timestamp = first.time or 0.0, self._get_timestamp(first) or 0
        # The end time of the longest stream. Some formats measure their duration from time 0.
        start = 0 if self._format in ("matroska", "asf") else container.start_time or 0
        self._header_duration = (container.duration or 0) / 1e6
        self._header_end = start / 1e6 + self._header_duration if container.duration else None

    def _decode_first_frames(self) -> list["av.VideoFrame"]:
        """Decode one frame, or several if the packets' pts could be in decoding order."""
        packets = self._container.demux(self._stream)
        first_packets = list(islice(packets, _PROBE_PACKET_COUNT))
        pts = [packet.pts for packet in first_packets if packet.pts is not None]
        is_order_ambiguous = self._stream.codec_context.has_b_frames and pts == sorted(pts)
        frames = chain.from_iterable(map(self._stream.decode, chain(first_packets, packets)))
        return list(islice(frames, _PROBE_PACKET_COUNT // 2 if is_order_ambiguous else 1))

    def _get_frame_rate(self) -> "av.AVRational":
        return self._stream.average_rate or self._stream.guessed_rate

    def _get_timestamp(self, frame: "av.VideoFrame") -> int | None:
        return frame.dts if self._uses_dts else frame.pts

    def _get_packet_time(self, packet: "av.Packet") -> float | None:
        timestamp = packet.dts if packet.pts is None else packet.pts
        return None if timestamp is None else float(timestamp * packet.time_base) - self._offset

    def _read_packet_times(self) -> Iterator[float]:
        """Demultiplex from the start, which is much faster than decoding."""
        self._seek(0)
        times = map(self._get_packet_time, self._container.demux(self._stream))
        return (time for time in times if time is not None)

    @property
    def duration(self) -> float:
        """The length in seconds, from the header if that is reliable, or else from a scan.

        MPEG streams have no header, and an MP4's duration may include a late start time.
        """
        if self._format in ("mpeg", "mpegts") or self._offset > _DURATION_TOLERANCE:
            max_time = reduce(self._update_max_time, self._read_packet_times(), 0.0)
            return max_time + 1 / self.frame_rate
        if self._stream.duration and self._stream.time_base and self._format != "asf":
            return float(self._stream.duration * self._stream.time_base)
        if self._header_end:
            return self._header_end - self._offset
        return max(frame.time for frame in self.read_frames()) + 1 / self.frame_rate

    def _update_max_time(self, max_time: float, time: float) -> float:
        """Return the running maximum, or raise `MienError` if the timestamps were reset."""
        if time < max_time - _MAX_REORDER_DELAY:
            reason = f"timestamps reset after {max_time:.0f} s, so times are ambiguous"
            raise MienError(f"{self.path}: {reason}; convert it to MP4 first")
        return max(max_time, time)

    def _seek(self, time: float) -> None:
        """Seek to the keyframe before `time`."""
        assert self._stream.time_base
        stream_start = self._offset - 1 if self._offset < 0 else max(0, self._offset - 1)
        target = self._offset + time if time > 0 else stream_start
        try:
            self._container.seek(int(target / self._stream.time_base), stream=self._stream)
        except OSError:  # the format or this file does not support seeking
            self._reopen()

    def _reopen(self) -> None:
        stream_index = self._stream.index
        self.close()
        self._container = open_container(self.path)
        self._stream = cast("av.VideoStream", self._container.streams[stream_index])

    def close(self) -> None:
        """Close the container."""
        self._container.close()

    def read_frames(self, start: float = 0.0) -> Iterator[DecodedFrame]:
        """Seek to a time and decode from there.

        Args:
            start: The inclusive start time, in seconds.

        Yields:
            The frames in display order.

        Raises:
            MienError: On reaching a corrupt packet or the end of a truncated file.
        """
        frames = self._decode_from_keyframe(start)
        return (frame for frame in frames if frame.time >= start - TIME_TOLERANCE)

    def read_interval(self, start: float, end: float) -> Iterator[DecodedFrame]:
        """Like `read_frames`, but stop before the time `end`."""
        return takewhile(lambda frame: frame.time < end - TIME_TOLERANCE, self.read_frames(start))

    def read_indexed_frames(self, frame_range: FrameRange) -> Iterator[tuple[int, DecodedFrame]]:
        """Decode the frames that `frame_range` selects.

        Yields:
            Each frame's index in the full video, and the frame.

        Raises:
            MienError: If the range is empty, the timestamps reset, or the file is corrupt. With
                `skip_unreadable`, corrupt packets are reported after the last frame.
        """
        start, end = frame_range.start, frame_range.end
        first_index, index, max_time = self._count_frames_before(start), -1, 0.0
        for index, frame in enumerate(self.read_interval(start, end)):
            max_time = self._update_max_time(max_time, frame.time)
            if index % frame_range.every == 0:
                yield first_index + index, frame
        if self._decode_error:
            raise MienError(self._decode_error)
        if index < 0:
            raise MienError(f"{self.path}: has no frame from {start:g} s to the end of the range")

    def _count_frames_before(self, end: float) -> int:
        if not end:
            return 0
        times = takewhile(lambda time: time <= end + _MAX_REORDER_DELAY, self._read_packet_times())
        return sum(-TIME_TOLERANCE <= time < end - TIME_TOLERANCE for time in times)

    def find_end_time(self, start: float, frame_count: int) -> float:
        """Return the end time of `frame_count` frames from `start`, or of the video if earlier."""
        times = []
        with suppress(MienError):  # a truncated file ends with its last decodable frame
            for frame in islice(self.read_frames(start), frame_count + 1):
                times.append(frame.time)
        video_end = max(times, default=start) + 1 / self.frame_rate
        return times[-1] if len(times) > frame_count else video_end

    def read_nearby_frame(self, time: float, window: float) -> DecodedFrame | None:
        """Decode a frame near a time, preferring the preceding keyframe, which is fastest.

        Args:
            time: The target time, in seconds.
            window: The length in seconds of the acceptable interval, centered on `time`.

        Returns:
            The first decoded frame from the start of that interval on, or None if there is none.
        """
        frames = self._decode_from_keyframe(time)
        return next((frame for frame in frames if frame.time >= time - window / 2), None)

    def _decode_from_keyframe(self, time: float) -> Iterator[DecodedFrame]:
        backoff = 0.0
        while True:
            self._seek(time - backoff)
            frames = self._decode_frames()
            first = list(islice(frames, 1))
            if backoff >= time or (first and first[0].time <= time + TIME_TOLERANCE):
                return chain(first, frames)
            backoff = 2 * backoff + 1  # seeking overshoots in a file with no index

    def _decode_frames(self) -> Iterator[DecodedFrame]:
        end_time, previous_time, interval = 0.0, None, 1 / float(self.frame_rate)
        for packet in self._container.demux():
            if (packet_time := self._get_packet_time(packet)) is not None:
                packet_duration = float((packet.duration or 0) * packet.time_base)
                end_time = max(end_time, packet_time + packet_duration)
            if packet.stream is not self._stream:
                continue
            if previous_time is None and packet_time is not None:
                previous_time = packet_time - interval
            for frame in self._decode_packet(packet, end_time):
                if (timestamp := self._get_timestamp(frame)) is None:
                    time = 0.0 if previous_time is None else previous_time + interval
                else:
                    time = float((timestamp - self._first_timestamp) * self._stream.time_base)
                if self._uses_dts and previous_time is not None and time > previous_time:
                    interval = time - previous_time  # AVI's stated rate can be twice the true one
                previous_time = time
                yield DecodedFrame(time, frame, self._display)
        self._check_truncation(end_time)

    def _check_truncation(self, end_time: float) -> None:
        """Compare with the header. A fragmented MP4 states its end time as its duration."""
        expected = self._header_end - self._offset if self._header_end else 0.0
        is_complete = abs(self._offset + end_time - self._header_duration) <= _DURATION_TOLERANCE
        if 0 < end_time < expected - _DURATION_TOLERANCE and not is_complete:
            raise MienError(f"{self.path}: truncated at {end_time:.1f} s of {expected:.1f} s")

    def _decode_packet(self, packet: "av.Packet", time: float) -> list["av.VideoFrame"]:
        import av

        frames, is_corrupt = [], packet.is_corrupt
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError:
            is_corrupt = True
        if is_corrupt and not self._decode_error:
            self._decode_error = f"{self.path}: corrupt or truncated near {time:.1f} s"
        if is_corrupt and not self._skip_unreadable:
            raise MienError(self._decode_error)
        return frames


class RawVideoReader(VideoReader):
    """A reader for an elementary stream, such as `.h264`, whose times come from frame counts."""

    _last_frame: DecodedFrame | None = None
    _remaining_frames: Iterator[DecodedFrame]

    def _get_frame_rate(self) -> "av.AVRational":
        return self._stream.guessed_rate  # the average rate is the demuxer's default of 25

    def _seek(self, time: float) -> None:
        """Rewind, because only the start has a known frame index."""
        self._last_frame = None
        self._reopen()

    @property
    def duration(self) -> float:
        """The length in seconds, from the packet count."""
        self._seek(0)
        return float(sum(packet.size > 0 for packet in self._container.demux()) / self.frame_rate)

    def _count_frames_before(self, end: float) -> int:
        return math.ceil((end - TIME_TOLERANCE) * self.frame_rate)

    def _decode_from_keyframe(self, time: float) -> Iterator[DecodedFrame]:
        """Continue decoding if possible, so that reading ascending times takes one pass."""
        if self._last_frame and self._last_frame.time <= time + TIME_TOLERANCE:
            return chain([self._last_frame], self._remaining_frames)
        self._seek(0)
        self._remaining_frames = self._decode_frames()
        return self._remaining_frames

    def _decode_frames(self) -> Iterator[DecodedFrame]:
        index, frame_rate = 0, self.frame_rate
        for packet in self._container.demux(self._stream):
            for frame in self._decode_packet(packet, float(index / frame_rate)):
                self._last_frame = DecodedFrame(float(index / frame_rate), frame, self._display)
                index += 1
                yield self._last_frame


@contextmanager
def open_video(path: Path, *, skip_unreadable: bool = False) -> Iterator[VideoReader]:
    """Open a video file for decoding.

    Args:
        path: A container or an elementary stream.
        skip_unreadable: Whether to continue after a corrupt packet. `read_indexed_frames` then
            raises the error after its last frame.

    Yields:
        The reader, which is closed on exit.

    Raises:
        MienError: If the file is missing or unreadable, or FFmpeg fails within the block.
    """
    import av

    try:
        with open_container(path) as container:
            is_raw = container.format.flags & av.format.Flags.no_timestamps.value
            reader_type = RawVideoReader if is_raw else VideoReader
            with closing(reader_type(path, container, skip_unreadable)) as video:
                yield video
    except av.FFmpegError as error:
        is_inaccessible = error.errno in (errno.ENOENT, errno.EACCES)
        reason = f"not a video, or a corrupt or truncated one ({error.strerror})"
        raise MienError(f"{path}: {error.strerror if is_inaccessible else reason}") from error
