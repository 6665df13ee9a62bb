"""A camera or a network stream, which drops frames rather than lag, and reconnects."""

import logging
import math
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from mien.errors import MienError, check_option
from mien.inference.sources import SourceFrame
from mien.io.containers import find_video_stream
from mien.io.video import FrameRange
from mien.io.video_frame import DecodedFrame, DisplayTransform
from mien.runtime.threads import call_interruptibly

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

_SCHEMES = ("http", "https", "rtmp", "rtmps", "rtsp", "rtsps", "tcp", "udp")
_URL_PATTERN = re.compile(r"([a-z][a-z\d+.-]+)://(?:[^/?#]*@)?([^/?#]*)(.*)", re.I | re.S)
_HOST_PATTERN = re.compile(r"([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?", re.I)
_STREAM_OPTIONS = {
    "protocol_whitelist": ",".join([*_SCHEMES, "crypto", "httpproxy", "rtp", "tls"]),  # no files
    "rtsp_flags": "prefer_tcp",
    "analyzeduration": "500000",  # microseconds
}
_CAMERA_FORMATS = {"darwin": ("avfoundation", "{}:none"), "win32": ("vfwcap", "{}")}
_TIMEOUT_SECONDS, _RECONNECT_SECONDS, _MAX_PACING_SECONDS = 10.0, 1.0, 2.0

log = logging.getLogger(__name__)


def is_url(text: str) -> bool:
    """Return whether `text` is a URL of any scheme."""
    return bool(re.match(r"\s*[a-z][a-z\d+.-]+://", text, re.I))


def redact_url(url: str) -> str:
    """Reduce a URL to its scheme, host and port. Its path and query may hold credentials too.

    Raises:
        MienError: If `url` is not a stream's, or its host is ambiguous. The message omits `url`.
    """
    if not (match := _URL_PATTERN.match(url.strip())) or match[1].lower() not in _SCHEMES:
        raise MienError(f"a stream's URL must start with {', '.join(_SCHEMES)} and ://")
    scheme, host, rest = match.groups()
    if "@" in rest or not _HOST_PATTERN.fullmatch(host):
        advice = "percent-encode any /, ?, # or @ in its password or query"
        raise MienError(f"the stream's URL has no unambiguous host; {advice}")
    return f"{scheme.lower()}://{host}"


class _Pacer:
    """Plays timestamps in real time, starting again after any jump or stall."""

    _offset = math.inf

    def wait_until(self, timestamp: float) -> None:
        if abs(delay := timestamp + self._offset - time.monotonic()) > _MAX_PACING_SECONDS:
            self._offset = time.monotonic() - timestamp
        elif delay > 0:
            time.sleep(delay)


class LiveSource:
    """Decodes in a thread that keeps only the newest frame.

    Args:
        address: A camera's index, or a stream's URL.

    Attributes:
        clock: The local time at which the frame last yielded arrived, in ISO 8601.

    Raises:
        MienError: If `address` is invalid, or the first connection fails.
    """

    is_causal = True

    def __init__(self, address: int | str) -> None:
        is_valid = isinstance(address, str) or (isinstance(address, int) and address >= 0)
        check_option(is_valid, "camera", "an index from 0", address)
        self.name = redact_url(address) if isinstance(address, str) else f"camera {address}"
        self.clock, self._address = "", address
        self._latest: tuple[SourceFrame, datetime] | None = None
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._container = call_interruptibly(self._open_container)
        self.frame_rate = float(self._container.streams.video[0].guessed_rate or 25)

    def read_frames(self, frame_range: FrameRange) -> Iterator[SourceFrame]:
        """Yield the newest frame each time, until `frame_range.end` or until closed."""
        thread = threading.Thread(target=self._receive_frames, daemon=True)
        thread.start()
        next_number, deadline = 0, time.monotonic() + frame_range.end
        try:
            while time.monotonic() < deadline:
                with self._changed:
                    if self._latest is None:
                        self._changed.wait(0.2)
                    latest, self._latest = self._latest, None
                if not thread.is_alive():
                    raise MienError(f"{self.name}: its decoder stopped")
                if latest and latest[0].number >= next_number:
                    frame, arrival = latest
                    self.clock = arrival.astimezone().isoformat(timespec="milliseconds")
                    next_number = frame.number + frame_range.every
                    yield frame
        finally:
            self._stopped.set()
            if not sys.is_finalizing():
                thread.join(_RECONNECT_SECONDS)

    def _open_container(self) -> "InputContainer":
        import av

        address = re.sub("^[^:]*", lambda scheme: scheme[0].lower(), str(self._address).strip())
        format_name, options = None, dict(_STREAM_OPTIONS)
        if isinstance(self._address, int):
            format_name, pattern = _CAMERA_FORMATS.get(sys.platform, ("v4l2", "/dev/video{}"))
            address = pattern.format(address)
            options = {"framerate": "30"} if sys.platform == "darwin" else {}
        try:
            container = av.open(address, "r", format_name, options, timeout=_TIMEOUT_SECONDS)
        except (av.FFmpegError, ValueError) as error:
            reason = getattr(error, "strerror", "this build of FFmpeg does not support it")
            # The cause is not chained, since its message has the full URL.
            raise MienError(f"{self.name}: cannot connect ({reason})") from None
        if find_video_stream(container) is None or container.duration:
            reason = "is a recording; download it" if container.duration else "has no video"
            container.close()
            raise MienError(f"{self.name}: {reason}")
        return container

    def _receive_frames(self) -> None:
        start_time, display = None, None
        for number, (decoded, pixel_aspect_ratio) in enumerate(self._decode_with_reconnection()):
            now = time.monotonic()
            start_time = start_time or now
            display = display or DisplayTransform.from_frame(decoded, pixel_aspect_ratio)
            frame = DecodedFrame(now - start_time, decoded, display)
            with self._changed:
                self._latest = SourceFrame(number, frame.time, frame.to_array), datetime.now(UTC)
                self._changed.notify()

    def _decode_with_reconnection(self) -> Iterator[tuple["av.VideoFrame", float]]:
        import av

        while True:
            with suppress(av.FFmpegError), self._container as container:
                stream = find_video_stream(container)
                assert stream
                # A segment arrives at once, so its frames would all be dropped but the last.
                is_segmented, pacer = container.format.name in ("dash", "hls"), _Pacer()
                for packet in container.demux(stream):
                    if self._stopped.is_set():
                        return
                    with suppress(av.InvalidDataError):  # as after packet loss
                        for decoded in stream.decode(packet):
                            if is_segmented and decoded.time is not None:
                                pacer.wait_until(decoded.time)
                            yield decoded, float(stream.sample_aspect_ratio or 1)
            log.warning("mien: %s: connection lost; reconnecting", self.name)
            while True:
                if self._stopped.wait(_RECONNECT_SECONDS):
                    return
                with suppress(MienError):
                    self._container = self._open_container()
                    break
            log.info("mien: %s: reconnected", self.name)
