"""Opening media containers with FFmpeg, and detecting video files."""

import os
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from mien.io.images import is_image

if TYPE_CHECKING:
    import av

_VIDEO_SUFFIXES = (
    ".3gp .asf .avi .dav .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv"
)
_NON_VIDEO_FORMATS = ("adf", "bin", "concat", "dash", "hls", "idf", "image2", "tty", "xbin")


def open_container(path: Path) -> "av.container.InputContainer":
    """Open `path` with no network access, which a disguised playlist could otherwise request."""
    import av

    return av.open(f"file:{path.absolute()}", options={"protocol_whitelist": "file"})


def find_video_stream(container: "av.container.InputContainer") -> "av.VideoStream | None":
    """Return the first video stream of `container` that is not cover art, or None."""
    from av.stream import Disposition

    streams, cover_art = container.streams.video, Disposition.attached_pic
    return next((stream for stream in streams if not stream.disposition & cover_art), None)


def is_video(path: Path) -> bool:
    """Return whether `path` has a common video suffix, or FFmpeg finds two or more frames in it.

    A file with such a suffix is not probed, so that a corrupt one is reported instead of skipped.
    Text, still images and playlists are rejected, although FFmpeg renders them as video streams.
    """
    if path.suffix.lower() in _VIDEO_SUFFIXES.split():
        return True
    if is_image(path) or not os.path.isfile(path):  # noqa: PTH113 (pathlib raises ENAMETOOLONG)
        return False
    import av

    try:
        with open_container(path) as container:
            format_name, stream = container.format.name, find_video_stream(container)
            if stream is None or format_name in _NON_VIDEO_FORMATS or format_name.endswith("_pipe"):
                return False
            packets = (packet for packet in container.demux(stream) if packet.size)
            return len(list(islice(packets, 2))) == 2
    except av.FFmpegError:
        return False
