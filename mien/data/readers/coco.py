"""COCO JSON files, as CVAT, Label Studio, Roboflow and `mien prelabel` write them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from mien.data.readers.annotations import (
    Annotation,
    NamedBox,
    find_directory_split,
    find_recording,
    normalize_stem,
)
from mien.errors import MienError, describe_cause
from mien.io.answers import ANSWERS_NAME, BOX_ITEM, REJECTED, is_answer_file, read_answers
from mien.io.files import read_limited_bytes
from mien.io.images import is_image

_MAX_MEGABYTES = 500
_KEYS = ("images", "annotations", "categories")


def format_box_key(image: Path, directory: Path, box: NamedBox) -> str:
    """Identify `box` of `image` in the answers of a review. Editors renumber COCO's own IDs."""
    corners = "_".join(f"{value:.0f}" for value in box.corners)
    return f"{image.relative_to(directory, walk_up=True).as_posix()}#{corners}"


def read_annotations(files: Sequence[Path]) -> Iterator[Annotation]:
    """Read the COCO files among `files`, without the boxes that a review has rejected.

    Raises:
        MienError: If a COCO file is invalid, or one of its images is missing or ambiguous.
    """
    rejected: dict[Path, set[str]] = {}
    for path in filter(is_answer_file, files):
        answers = read_answers(path).values()
        rejected[path] = {a.path for a in answers if (a.item, a.value) == (BOX_ITEM, REJECTED)}
    for annotation in read_proposals(files):
        directory, image = annotation.file.parent, annotation.image
        keys = rejected.get(directory / ANSWERS_NAME, set())
        boxes = [
            box for box in annotation.boxes if format_box_key(image, directory, box) not in keys
        ]
        # With all its boxes rejected, an image may still show a face, so it is no negative example.
        if boxes == annotation.boxes or not all(box.is_difficult for box in boxes):
            yield annotation._replace(boxes=boxes)


def read_proposals(files: Sequence[Path]) -> Iterator[Annotation]:
    """Like `read_annotations`, but keep every box."""
    images_by_name = defaultdict(list)
    for image in filter(is_image, files):
        images_by_name[normalize_stem(image.name)].append(image)
    for file in (path for path in files if path.suffix.lower() == ".json" and path.is_file()):
        content = read_limited_bytes(file, _MAX_MEGABYTES)
        if b"file_name" not in content.replace(b"\0", b""):  # in any of JSON's encodings
            continue
        try:
            if isinstance(dataset := json.loads(content), dict) and dataset.keys() >= {*_KEYS}:
                yield from _parse_dataset(file, dataset, images_by_name)
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            raise MienError(f"{file}: not a valid COCO file ({describe_cause(error)})") from error


def _parse_dataset(
    file: Path, dataset: dict[str, Any], images_by_name: dict[str, list[Path]]
) -> Iterator[Annotation]:
    names = {str(category["id"]): str(category["name"]) for category in dataset["categories"]}
    entries: dict[str, list[Any]] = {str(image["id"]): [] for image in dataset["images"]}
    if len(entries) < len(dataset["images"]):
        raise ValueError("two images have one id")
    for entry in dataset["annotations"]:
        if str(entry["image_id"]) not in entries:
            raise ValueError(f"no image has the id {entry['image_id']}")
        entries[str(entry["image_id"])].append(entry)
    split = find_directory_split([re.sub(r"^_?(instances|annotations)_|\d+$", "", file.stem)])
    has_scores = any("score" in entry for entry in dataset["annotations"])
    for image, image_entries in zip(dataset["images"], entries.values(), strict=True):
        path = _find_image(file, image["file_name"], images_by_name)
        boxes = [_parse_box(entry, names[str(entry["category_id"])]) for entry in image_entries]
        size = tuple(float(image.get(key) or 0) for key in ("width", "height"))
        yield Annotation(file, path, boxes, size, split, find_recording(path), has_scores)


def _parse_box(entry: dict[str, Any], name: str) -> NamedBox:
    values = list(map(float, entry["bbox"]))
    if len(values) != 4 or not all(map(math.isfinite, values)):
        raise ValueError(f"annotation {entry.get('id')} has the bbox {entry['bbox']}")
    if float((entry.get("attributes") or {}).get("rotation") or 0) % 180:
        raise ValueError(f"annotation {entry.get('id')} is rotated, expected an upright box")
    left, top, width, height = values
    is_difficult = any(int(entry.get(key) or 0) for key in ("iscrowd", "ignore"))
    return NamedBox(name, (left, top, left + width, top + height), is_difficult)


def _find_image(file: Path, file_name: str, images_by_name: dict[str, list[Path]]) -> Path:
    """Match by name, since each tool's `file_name` is relative to another directory."""
    stated = PureWindowsPath(file_name)
    names = (normalize_stem(name) for name in (stated.name, unquote(stated.name)))
    paths = next(filter(None, map(images_by_name.get, names)), [])

    def compute_proximity(path: Path) -> tuple[int, bool, bool]:
        suffix_length = sum(takewhile(bool, map(str.__eq__, path.parts[::-1], stated.parts[::-1])))
        is_in_subset = any(file.stem.endswith(f"_{name}") for name in path.parent.parts)
        return suffix_length, path.is_relative_to(file.parent), is_in_subset

    if not (ranked := sorted(paths, key=compute_proximity, reverse=True)):
        raise MienError(f"{file}: its image {file_name} is missing")
    if len(ranked) > 1 and compute_proximity(ranked[0]) == compute_proximity(ranked[1]):
        raise MienError(f"{file}: {file_name} could be {ranked[0]} or {ranked[1]}")
    return ranked[0]
