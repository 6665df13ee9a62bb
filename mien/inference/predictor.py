"""Prediction on images, directories, videos and live input, with any model."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import Image

from mien.detection.cropping import check_margin
from mien.detection.face_detector import FaceDetector
from mien.detection.framing import DEFAULT_MARGIN
from mien.errors import MienError, check_option, format_error
from mien.inference.face_analysis import FaceAnalyzer, Region
from mien.inference.live_source import LiveSource, is_url
from mien.inference.loading import create_detection_backend, load_face_detector, load_model
from mien.inference.records import Record, flatten_record, list_columns
from mien.inference.sources import FileSource, FrameSource, MemorySource
from mien.inference.track_classification import aggregate_tracks
from mien.io.clips import is_clip, read_clip
from mien.io.containers import is_video
from mien.io.directories import log_skipped_files, walk_directory
from mien.io.images import convert_to_image, is_image, read_image
from mien.io.video import FrameRange, open_video
from mien.pretrained import DEFAULT_MODEL
from mien.runtime.threads import map_in_threads, open_thread_pool

if TYPE_CHECKING:
    import pandas as pd

StrPath = str | os.PathLike[str]
Input = StrPath | Iterable[StrPath] | Iterable[np.ndarray | Image.Image]


class Predictor:
    """Detects faces and classifies their expressions. An instance is thread-safe.

    Args:
        model: A run directory, a checkpoint, an exported file, or a bundled model's name. A
            detector gives boxes and tracks only. The default is the bundled expression model,
            except with a `detector` of your own, whose subjects need not be human.
        detector: The same for a detector, `faces`, or `none` for the whole image. `auto` selects
            the model's training detector, or else `faces` if it was trained on face crops.
        smallest: The minimum face size in pixels. Larger is faster. Defaults to 20, or more in a
            large image.
        margin: Added to the crop size, as a fraction of the box size. Defaults to the margin of
            the model's training.
        threshold: The minimum confidence of a detection. Defaults to the detector's own.
        region: x1, y1, x2, y2 in pixels. Only this part of each image is analyzed.
        device: `cpu`, `cuda` or `cuda:N`.

    Attributes:
        metadata: The model's task, outputs and preprocessing.
        analyzer: The pipeline behind the methods. It is not part of the stable interface.

    Raises:
        MienError: For any invalid input, with a one-line message that names it.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        detector: StrPath | None = "auto",
        *,
        smallest: int | None = None,
        margin: float | None = None,
        threshold: float | None = None,
        region: Sequence[int] | None = None,
        device: str = "cpu",
    ) -> None:
        for name, value in {"smallest": smallest, "margin": margin, "threshold": threshold}.items():
            check_option(isinstance(value, Real | None), name, "a number", repr(value))
        check_option(smallest is None or smallest > 0, "smallest", "at least 1", smallest)
        is_valid = threshold is None or 0.1 <= threshold <= 1
        check_option(is_valid, "threshold", "from 0.1 to 1", threshold)
        if margin is not None:
            check_margin(margin, "margin")
        region = None if region is None else _parse_region(region)
        detector = os.fspath(detector or "none")
        detector = detector.lower() if detector.lower() in ("auto", "none") else detector
        if model is None and detector not in ("auto", "none", "faces"):
            backend = create_detection_backend(load_face_detector(detector, device))
            detector = "auto"
        elif isinstance(loaded := load_model(Path(model or DEFAULT_MODEL), device), FaceDetector):
            if detector not in ("auto", os.fspath(model or "")):
                raise MienError(f"{model}: is a detector, so it takes no other detector")
            backend, detector = create_detection_backend(loaded), "auto"
        else:
            backend = loaded
        self.metadata = metadata = backend.metadata
        # An explicit detector or margin crops every image, even one that is already cropped.
        framing = metadata.framing if detector == "auto" and margin is None else None
        if detector == "auto" and not backend.detector:
            detector = "faces" if metadata.takes_face_crops else "none"
        face_detector = backend.detector if detector == "auto" else None
        if detector not in ("auto", "none"):
            face_detector = load_face_detector(Path(detector), device)
        if threshold is not None:
            if not face_detector:
                raise MienError("threshold applies to a detector, but whole images are classified")
            face_detector = face_detector.replace_config(threshold=threshold)
        margin = metadata.margin if margin is None else margin
        if margin is None:
            margin = metadata.framing.margin if metadata.framing else DEFAULT_MARGIN
        self.analyzer = FaceAnalyzer(backend, face_detector, smallest, margin, framing, region)

    @property
    def classes(self) -> list[str]:
        """The model's class or target names, in output order."""
        return list(self.metadata.classes)

    def predict(self, image: StrPath | bytes | BinaryIO | Image.Image | np.ndarray) -> Record:
        """Detect and classify the faces in one image.

        Args:
            image: A path, an encoded image as bytes or a binary file, a PIL image, or a uint8 RGB
                array shaped (height, width, 3).

        Returns:
            The image's record.

        Raises:
            MienError: If `image` is unreadable or a video, or if the model classifies clips.
        """
        source = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        if source and is_video(_convert_to_path(source)):
            raise MienError(f"{source}: is a video, expected an image; use `stream` for video")
        if self.metadata.takes_clips:
            raise MienError(f"{source or 'the image'}: this model needs video, not an image")
        image = convert_to_image(image) if source is None else read_image(Path(source))
        faces = self.analyzer.analyze_image(image)
        return {"source": source, "frame": None, "time": None, "faces": faces}

    def stream(
        self,
        *paths: Input,
        every: int = 1,
        start: float = 0.0,
        end: float = math.inf,
        whole: bool = False,
        fps: float = 30,
    ) -> Iterator[Record]:
        """Predict lazily on images and videos, or on in-memory frames.

        Args:
            paths: Images, videos, and directories of both, or one iterable of those. Or one
                iterable of RGB arrays or PIL images: they are tracked as a video, and each record
                is yielded before the next frame is read.
            every: The frame stride: analyze one frame in this many.
            start: The start time in each video, in seconds.
            end: The end time in seconds, exclusive.
            whole: Produce one record per video, with one label per track.
            fps: The frame rate of in-memory frames.

        Returns:
            An iterator over one record per image and analyzed frame, in input order. An
            unreadable file produces a record with an `error`, and iteration continues.

        Raises:
            MienError: If an argument or an in-memory frame is invalid.
        """
        frame_range, items, is_in_memory = FrameRange(start, end, every), *_unpack_inputs(paths)
        if is_in_memory:
            return self._predict_source(MemorySource(items, fps), frame_range, whole)
        return self._predict_paths(items, frame_range, whole)

    def stream_live(
        self, source: int | str, *, every: int = 1, end: float = math.inf
    ) -> Iterator[Record]:
        """Predict on a camera or a network stream. Frames are dropped rather than queued.

        Args:
            source: A camera's index, or a URL such as `rtsp://...`.
            every: The minimum frame stride.
            end: The number of seconds after which to stop.

        Returns:
            An iterator over one record per analyzed frame, with its `clock`. It reconnects after
            a lost connection.

        Raises:
            MienError: If an argument is invalid, or the first connection fails.
        """
        frame_range, live = FrameRange(0, end, every), LiveSource(source)
        records = self._predict_source(live, frame_range, whole=False)
        return (record | {"clock": live.clock} for record in records)

    def dataframe(self, *paths: Input, **options: Any) -> "pd.DataFrame":
        """Collect the records of `stream` in a table.

        Args:
            paths: As for `stream`.
            options: The `every`, `start`, `end`, `whole` and `fps` of `stream`.

        Returns:
            The columns of the CSV output, with one row per face and one per record without faces.

        Raises:
            MienError: If an argument is invalid.
        """
        import pandas as pd

        records = self.stream(*paths, **options)
        rows = [row for record in records for row in flatten_record(record, self.metadata)]
        table = pd.DataFrame(rows, columns=list_columns(self.metadata))
        return table.astype({"frame": "Int64", "time": float, "track": "Int64"})

    def list_inputs(self, *paths: StrPath) -> list[Path]:
        """Expand directories into the inputs that `stream` processes.

        Args:
            paths: Images, videos, and directories of both.

        Returns:
            The inputs, in order. A directory that is unreadable or has no inputs is listed
            itself, so that it gets an error record.

        Raises:
            MienError: If one of `paths` is not a path.
        """
        is_supported = is_clip if self.metadata.takes_clips else _is_media_file
        kind = "clip" if self.metadata.takes_clips else "image or video"
        inputs = []
        for name in paths:
            is_path = isinstance(name, str | os.PathLike)
            check_option(is_path, "each input", "a path", type(name).__name__)
            path, unreadable = _convert_to_path(name), list[Path]()
            entries = walk_directory(path, unreadable) if _is_directory(path) else []
            selected = [entry for entry in entries if entry in unreadable or is_supported(entry)]
            log_skipped_files(path, entries, selected, kind)
            inputs += selected or [path]
        return inputs

    def _predict_paths(
        self, paths: Iterable[StrPath], frame_range: FrameRange, whole: bool
    ) -> Iterator[Record]:
        inputs = self.list_inputs(*paths)  # first, so that new outputs are not read as inputs
        with open_thread_pool() as pool:
            for has_frames, group in groupby(inputs, lambda p: is_video(p) or _is_directory(p)):
                if not has_frames:
                    yield from map_in_threads(pool, self._predict_image_file, group)
                    continue
                for path in group:
                    try:
                        yield from self._predict_video(path, frame_range, whole)
                    except (MienError, OSError) as error:
                        yield _create_error_record(path, error)

    def _predict_image_file(self, path: Path) -> Record:
        try:
            return self.predict(path)
        except MienError as error:
            return _create_error_record(path, error)

    def _predict_video(self, path: Path, frame_range: FrameRange, whole: bool) -> Iterator[Record]:
        metadata = self.metadata
        if path.is_dir() and not (is_clip(path) and metadata.takes_clips):
            expected = "clips" if metadata.takes_clips else "images or videos"
            raise MienError(f"{path}: holds no {expected}")
        if metadata.takes_clips and (whole or path.is_dir()):
            frames = read_clip(path, metadata.preprocessing.frames, frame_range).frames
            faces = list(self.analyzer.analyze_clip(frames))
            yield {"source": str(path), "frame": None, "time": None, "faces": faces}
            return
        with open_video(path, skip_unreadable=True) as video:
            yield from self._predict_source(FileSource(video), frame_range, whole)

    def _predict_source(
        self, source: FrameSource, frame_range: FrameRange, whole: bool
    ) -> Iterator[Record]:
        analyzer, name = self.analyzer, source.name
        with (
            open_thread_pool() as pool,
            closing(analyzer.analyze_frames(source, frame_range, pool)) as results,
        ):
            if whole:
                faces = [analyzer.create_face(*track) for track in aggregate_tracks(results)]
                yield {"source": name, "frame": None, "time": None, "faces": faces}
                return
            for number, time, detections in results:
                faces = [analyzer.create_face(d.track, d.box, d.probabilities) for d in detections]
                yield {
                    "source": name,
                    "frame": number,
                    "time": round(time, 6),
                    "faces": faces,
                }


def _parse_region(region: Sequence[int]) -> Region:
    values = tuple(region) if isinstance(region, Iterable) else ()
    is_valid = len(values) == 4 and all(isinstance(value, Integral) for value in values)
    is_valid = is_valid and 0 <= values[0] < values[2] and 0 <= values[1] < values[3]
    check_option(is_valid, "region", "integers x1,y1,x2,y2 with x1 < x2 and y1 < y2", region)
    left, top, right, bottom = map(int, values)
    return left, top, right, bottom


def _unpack_inputs(arguments: tuple[Any, ...]) -> tuple[Iterable[Any], bool]:
    """Return the paths or frames among the arguments of `stream`, and whether they are frames."""
    argument = arguments[0] if len(arguments) == 1 else ""
    if isinstance(argument, str | bytes | os.PathLike) or not isinstance(argument, Iterable):
        return arguments, False
    if isinstance(argument, np.ndarray) and argument.dtype.kind == "u":
        is_image_array = argument.ndim < 3 or (argument.ndim == 3 and argument.shape[2] <= 4)
        check_option(not is_image_array, "frames", "several images", "one; use `predict`")
    first = list(islice(items := iter(argument), 1))
    return chain(first, items), bool(first) and not isinstance(first[0], str | os.PathLike)


def _convert_to_path(name: StrPath) -> Path:
    """Refuse a URL, whose credentials an error record would repeat."""
    if is_url(os.fspath(name)):
        raise MienError("an input is a URL; give it to --stream or `stream_live`")
    return Path(name)


def _is_directory(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112, as pathlib raises for a name that is too long


def _is_media_file(path: Path) -> bool:
    return (is_image(path) or is_video(path)) and not _is_directory(path)


def _create_error_record(path: Path, error: Exception) -> Record:
    return {"source": str(path), "error": format_error(error).removeprefix(f"{path}: ")}
