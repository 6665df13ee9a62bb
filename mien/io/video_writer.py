"""Writing H.264 video."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

from mien.io.files import attach_error_path

_TIME_BASE = Fraction(1, 90000)


def write_video(path: Path, frames: Iterable[tuple[float, Image.Image]], fps: Fraction) -> None:
    """Encode `frames`, which are (time in seconds, image) pairs, with `open_video_writer`."""
    with open_video_writer(path, fps) as write_frame:
        for time, image in frames:
            write_frame(time, image)


@contextmanager
def open_video_writer(path: Path, fps: Fraction) -> Iterator[Callable[[float, Image.Image], None]]:
    """Open a video file for encoding. The file is playable even after an error.

    Args:
        path: The output file, whose suffix selects the container format.
        fps: The nominal frame rate.

    Yields:
        A function that encodes one frame, given its time in seconds and its image.
    """
    import av

    last_pts, muxer = -1, path.suffix[1:].lower().replace("mkv", "matroska")
    with attach_error_path(path), path.open("wb") as file, av.open(file, "w", muxer) as container:
        stream = container.add_stream("libx264", fps, {"crf": "17", "preset": "veryfast"})
        encoder = stream.codec_context
        encoder.time_base = _TIME_BASE

        def write_frame(time: float, image: Image.Image) -> None:
            nonlocal last_pts
            if last_pts < 0:
                encoder.width, encoder.height = image.size
                encoder.pix_fmt = "yuv444p" if image.width % 2 or image.height % 2 else "yuv420p"
            frame = av.VideoFrame.from_image(image)
            frame.pts = last_pts = max(last_pts + 1, round(time / _TIME_BASE))
            frame.time_base = _TIME_BASE
            container.mux(stream.encode(frame))

        try:
            yield write_frame
        finally:
            if last_pts >= 0:
                container.mux(stream.encode())
