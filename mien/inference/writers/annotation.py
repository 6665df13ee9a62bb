"""Annotated images and videos, with the box and label of each face."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mien.errors import MienError, format_error
from mien.inference.records import Face, Record
from mien.inference.writers.captions import place_caption
from mien.io.files import attach_error_path
from mien.io.images import read_image
from mien.io.video import FrameRange, open_video
from mien.io.video_frame import DecodedFrame
from mien.io.video_writer import open_video_writer
from mien.ops.boxes import compute_centers
from mien.serialization.metadata import ModelMetadata
from mien.tasks import TASKS

_TABLEAU_COLORS = "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf"
_SMALL_FONT_SIZE = 10  # pixels
_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger(__name__)


def get_label_color(label: str, classes: Sequence[str]) -> str:
    """Look up a class's color, which annotations and the timeline have in common.

    Args:
        label: One of `classes`.
        classes: The model's class names.

    Returns:
        A color of the Tableau 10 palette, as `#rrggbb`.
    """
    return "#" + _TABLEAU_COLORS.split()[classes.index(label) % 10]


@dataclass(eq=False)
class Annotator(ExitStack):
    """Writes annotated media. It decodes each source again, so prediction need not keep frames.

    Attributes:
        output_directory: The destination of the annotated files.
        roots: The paths on the command line. Output paths mirror the tree below them.
        metadata: The model's metadata.
        frame_range: The analyzed frames of each video.
        failed_sources: The sources that could not be annotated.
    """

    output_directory: Path
    roots: Sequence[Path]
    metadata: ModelMetadata
    frame_range: FrameRange

    def __post_init__(self) -> None:
        super().__init__()
        self.failed_sources: set[Path] = set()
        self._used_paths: set[str] = set()
        self._previous: tuple[Path, int] | None = None  # source and frame number
        self._frames: Iterator[tuple[int, DecodedFrame]] | None = None

    def write_record(self, record: Record, *, keep_existing: bool = False) -> None:
        """Annotate one image or frame. A failing source is logged once and then skipped.

        Args:
            record: The next record, in output order.
            keep_existing: Skip a source whose annotated file exists.

        Raises:
            OSError: If the disk is full.
        """
        source = Path(str(record["source"]))
        if "error" in record or source in self.failed_sources:
            return
        try:
            if record["frame"] is None:
                self._write_image(source, record["faces"], keep_existing)
            else:
                self._write_frame(source, record["frame"], record["faces"], keep_existing)
        except (MienError, OSError, ValueError) as error:
            if getattr(error, "errno", None) in _DISK_FULL_CODES:
                raise
            self.failed_sources.add(source)
            log.error("mien: %s: could not be annotated (%s)", source, format_error(error))

    def _write_image(self, source: Path, faces: list[Face], keep_existing: bool) -> None:
        self.close()  # any preceding video is complete
        self._previous = None
        if source.is_dir():
            raise MienError("it is a directory of frames, expected an image or a video file")
        target = self._reserve_path(source, (".jpg", ".jpeg", ".png"))
        if not (keep_existing and target.exists()):
            image = draw_annotations(read_image(source), faces, self.metadata)
            with _write_then_rename(target, keep_partial=False) as partial_path:
                image.save(partial_path, quality=90)

    def _write_frame(self, path: Path, number: int, faces: list[Face], keep_existing: bool) -> None:
        if not self._previous or self._previous[0] != path or self._previous[1] >= number:
            self._open_video(path, keep_existing)
        self._previous = path, number
        if self._frames is None:
            return
        _, frame = next(self._frames, (None, None))
        if frame is None:
            raise MienError(f"{path}: has no frame {number}; the file changed during prediction")
        image = draw_annotations(frame.to_image(), faces, self.metadata)
        with attach_error_path(self._video_target):
            self._encode_frame(frame.time - self.frame_range.start, image)

    def _open_video(self, source: Path, keep_existing: bool) -> None:
        self.close()
        self._video_target, self._frames = self._reserve_path(source, (".mp4",)), None
        if not (keep_existing and self._video_target.exists()):
            video = self.enter_context(open_video(source, skip_unreadable=True))
            self._frames = video.read_indexed_frames(self.frame_range)
            # A later --resume would treat a finished source's partial video as complete.
            renamer = _write_then_rename(self._video_target, keep_partial=not keep_existing)
            path, fps = self.enter_context(renamer), video.frame_rate / self.frame_range.every
            self._encode_frame = self.enter_context(open_video_writer(path, fps))

    def _reserve_path(self, source: Path, suffixes: tuple[str, ...]) -> Path:
        """Mirror `source` below the output directory, appending ~2, ~3... on a name collision."""
        root = next((path for path in self.roots if path in source.parents), source.parent)
        path = self.output_directory / source.relative_to(root)
        suffix = path.suffix if path.suffix.lower() in suffixes else suffixes[0]
        target, number = path.with_name(path.stem + suffix), 2
        while str(target).casefold() in self._used_paths:
            target, number = path.with_name(f"{path.stem}~{number}{suffix}"), number + 1
        self._used_paths.add(str(target).casefold())
        if not target.parent.resolve().is_relative_to(self.output_directory.resolve()):
            raise MienError(f"{target.parent} is a symlink to outside {self.output_directory}")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target


@contextmanager
def _write_then_rename(target: Path, *, keep_partial: bool) -> Iterator[Path]:
    """Yield a temporary path. With `keep_partial`, it is renamed to `target` after Ctrl-C too."""
    partial_path = target.with_name(f".part{target.suffix}")
    partial_path.unlink(missing_ok=True)
    target.unlink(missing_ok=True)
    try:
        with attach_error_path(target):
            yield partial_path
    except BaseException as error:
        if isinstance(error, OSError) and error.filename == partial_path:
            error.filename = target
        if isinstance(error, OSError) or not keep_partial:
            partial_path.unlink(missing_ok=True)
        raise
    finally:
        with suppress(FileNotFoundError):
            partial_path.replace(target)


def draw_annotations(image: Image.Image, faces: list[Face], metadata: ModelMetadata) -> Image.Image:
    """Draw the box, track ID and prediction of each face.

    Args:
        image: The source image, which is not modified.
        faces: The faces of its record.
        metadata: The model's metadata, whose classes determine the colors.

    Returns:
        An annotated copy of `image`.
    """
    image, task, classes = image.copy(), TASKS[metadata.task], metadata.classes
    draw, font_size = ImageDraw.Draw(image), max(11, round(max(image.size) / 50))
    obstacles, captions = np.reshape([face["box"] for face in faces], (-1, 4)), []
    for face, box in zip(faces, obstacles, strict=True):
        color = get_label_color(next(iter(task.list_labels(face).values()), classes[0]), classes)
        draw.rectangle(face["box"], outline=color, width=max(2, font_size // 6))
        track = str(face["track"] or "")
        caption = f"{track} {task.format_caption(face)}".strip()
        # Where space is short, try a smaller font, and then the track ID alone.
        options = (caption, font_size), (caption, _SMALL_FONT_SIZE), (track, _SMALL_FONT_SIZE)
        for text, font in ((text, _load_font(size)) for text, size in options if text):
            _, _, width, height = map(int, draw.textbbox((0, 0), text, font))
            corners = place_caption((width + 4, height + 2), box, obstacles, image.size)
            if corners is not None:
                on_face = compute_centers(corners).clip(box[:2], box[2:])
                draw.line([*on_face, *on_face.clip(corners[:2], corners[2:])], color)
                obstacles = np.vstack([obstacles, corners])
                captions.append((corners.tolist(), color, text, font))
                break
    for (left, top, right, bottom), color, text, font in captions:  # over any connecting lines
        draw.rectangle((left, top, right - 1, bottom - 1), color)
        draw.text((left + 2, top), text, "white", font)
    return image


@lru_cache(maxsize=8)
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font, since Pillow's default has only ASCII glyphs."""
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
