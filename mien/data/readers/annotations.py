"""What the box formats have in common: validating boxes, and applying the EXIF orientation."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mien.data.table import Sample
from mien.data.vocabulary import get_directory_split
from mien.errors import MienError
from mien.io.directories import get_sample_id
from mien.io.images import read_stored_geometry
from mien.ops.boxes import compute_areas

log = logging.getLogger(__name__)


class NamedBox(NamedTuple):
    """One object, with two opposite corners in pixels."""

    name: str
    corners: Sequence[float]
    is_difficult: bool = False


class Annotation(NamedTuple):
    """One image's annotation, as its file states it.

    Attributes:
        file: The annotation file.
        image: The image file.
        boxes: The objects.
        size: The image's stated width and height, or zeros.
        split: The split that the file's name or a list states, if any.
        recording: The video that the image is a frame of, if known.
        is_model_labelled: Whether a model proposed the boxes.
    """

    file: Path
    image: Path
    boxes: list[NamedBox]
    size: tuple[float, ...]
    split: str = ""
    recording: str = ""
    is_model_labelled: bool = False


def normalize_stem(stem: str) -> str:
    """Return `stem` in Unicode NFC, as macOS stores names in another form."""
    return unicodedata.normalize("NFC", stem)


def find_directory_split(names: Iterable[str]) -> str:
    """Return the split that the first such directory name among `names` denotes, or else ""."""
    return next(filter(None, map(get_directory_split, names)), "")


def find_recording(image: Path) -> str:
    """Return the video in the name that `mien frames` gave `image`, or else "".

    Unlike a field in the annotation file, the name survives an editor's import and export.
    """
    match = re.match(r"(?:[0-9a-f]{8}-)?(.+)_\d+h\d\dm\d\d-\d{3}s", image.stem)
    return match[1] if match else ""


def create_samples(
    root: Path, annotations: Mapping[Path, Annotation], objects: Collection[str]
) -> list[Sample]:
    """Convert annotations to samples.

    Args:
        root: The dataset's directory.
        annotations: The annotation of each image.
        objects: The object names to keep. All objects are kept if it is empty.

    Returns:
        The samples in path order, with boxes in the coordinates of the upright image.

    Raises:
        MienError: If an annotation does not match its image, or a name in `objects` is unknown.
    """
    counts = Counter(box.name for annotation in annotations.values() for box in annotation.boxes)
    if unknown := [name for name in objects if name not in counts]:
        raise MienError(f"data.objects: {root} has no '{unknown[0]}', only {', '.join(counts)}")
    if len(counts) > 1 and not objects:
        summary = ", ".join(f"{name} ({count})" for name, count in counts.items())
        log.info("%s: treating these as faces: %s; select with --data.objects", root, summary)
    geometries = {image: _read_geometry(annotation) for image, annotation in annotations.items()}
    is_upright_default = _infer_upright_default(annotations, geometries)
    samples = []
    for image, annotation in sorted(annotations.items()):
        sample_id, boxes = get_sample_id(image, root), _convert_boxes(annotation, objects)
        split = find_directory_split(sample_id.split("/")[:-1]) or annotation.split
        boxes = _orient_boxes(boxes, geometries[image], is_upright_default)
        if not compute_areas(boxes).all():
            raise MienError(f"{annotation.file}: one of its boxes lies outside {image.name}")
        sample = Sample(sample_id, "face", image, annotation.recording, split, boxes=boxes)
        samples.append(sample._replace(is_model_labelled=annotation.is_model_labelled))
    return samples


class _Geometry(NamedTuple):
    """An image's size before its EXIF orientation, and whether its boxes were drawn after it."""

    stored_size: tuple[int, int]
    orientation: int
    is_upright: bool | None  # None if the stated size is inconclusive


def _read_geometry(annotation: Annotation) -> _Geometry:
    file, image, _, size, *_ = annotation
    stored_size, orientation = read_stored_geometry(image)
    upright_size = stored_size[::-1] if orientation >= 5 else stored_size
    if all(size) and size not in (stored_size, upright_size):
        raise MienError(
            f"{file}: its boxes are for {size[0]:g}x{size[1]:g} pixels, but {image.name} has "
            f"{upright_size[0]}x{upright_size[1]}; was it resized or rotated after annotation?"
        )
    is_upright = size == upright_size if all(size) and stored_size != upright_size else None
    return _Geometry(stored_size, orientation, is_upright)


def _infer_upright_default(
    annotations: Mapping[Path, Annotation], geometries: Mapping[Path, _Geometry]
) -> bool:
    """Infer `is_upright` for images whose size is inconclusive, as after a 180 degree rotation."""
    known_values = {geometry.is_upright for geometry in geometries.values()} - {None}
    for image, (_, orientation, is_upright) in geometries.items():
        file, _, boxes, *_ = annotations[image]
        if orientation > 1 and is_upright is None and boxes:
            if len(known_values) > 1:
                raise MienError(
                    f"{file}: {image.name} has an EXIF rotation, and some files were annotated "
                    "before that rotation and some after; save it upright and annotate it again"
                )
            if not known_values:
                log.info("%s: assuming boxes on the upright image", file)
    return known_values != {False}


def _convert_boxes(annotation: Annotation, objects: Collection[str]) -> np.ndarray:
    rows = []
    for name, (x1, y1, x2, y2), is_difficult in annotation.boxes:
        if objects and name not in objects:
            continue
        if x1 == x2 or y1 == y2:  # an accidental click
            log.info("%s: skipping a box with zero area at %g, %g", annotation.file, x1, y1)
        else:
            rows.append([min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2), is_difficult])
    return np.array(rows, np.float32).reshape(-1, 5)


def _orient_boxes(boxes: np.ndarray, geometry: _Geometry, is_upright_default: bool) -> np.ndarray:
    """Return `boxes` in the coordinates of the upright image, clipped to its bounds."""
    (width, height), orientation, is_upright = geometry
    if not (is_upright_default if is_upright is None else is_upright):
        if orientation in (2, 3, 7, 8):
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        if orientation in (3, 4, 6, 7):
            boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
        if orientation >= 5:
            boxes = boxes[:, [1, 0, 3, 2, 4]]
    upright_size = (height, width) if orientation >= 5 else (width, height)
    boxes[:, :4] = boxes[:, :4].clip(0, upright_size * 2)
    return boxes
