"""YOLO text files, as CVAT, Label Studio and Roboflow export them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import yaml

from mien.data.readers.annotations import (
    Annotation,
    NamedBox,
    find_directory_split,
    find_recording,
    normalize_stem,
)
from mien.data.vocabulary import SPLITS
from mien.errors import MienError, describe_cause
from mien.io.files import read_limited_bytes
from mien.io.images import is_image, read_upright_size

_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels")
_YAML_FILES = ("data.yaml", "data.yml", "dataset.yaml")
_TOLERANCE = 0.5  # by which a normalized coordinate may lie outside the image


def read_annotations(files: Sequence[Path]) -> Iterator[Annotation]:
    """Read the text files that are beside an image, or in `labels` as it is in `images`.

    Raises:
        MienError: If such a file is invalid, or could describe two images.
    """
    images_by_key = defaultdict(list)
    for image in filter(is_image, files):
        images_by_key[_create_pairing_key(image)].append(image)
    names, has_keypoints = _read_class_names(files)
    listed_splits = _read_split_lists(files)
    for file in (path for path in files if path.suffix.lower() == ".txt"):
        if not (images := images_by_key[_create_pairing_key(file)]):
            continue
        if len(images) > 1:
            raise MienError(f"{file}: could describe {images[0]} or {images[1]}")
        size, boxes, has_confidence = read_upright_size(images[0]), [], False
        for number, line in enumerate(_read_text(file).splitlines(), 1):
            if cells := line.split()[: 5 if has_keypoints else None]:
                boxes.append(_parse_box(cells, size, names, f"{file}, line {number}"))
                has_confidence |= len(cells) == 6
        # CVAT's directories are named like obj_train_data.
        split = find_directory_split([file.parent.name.removeprefix("obj_").removesuffix("_data")])
        split = split or listed_splits.get(normalize_stem(images[0].name), "")
        recording = find_recording(images[0])
        yield Annotation(file, images[0], boxes, size, split, recording, has_confidence)


def _read_split_lists(files: Sequence[Path]) -> dict[str, str]:
    """Return the split of each image name in train.txt, val.txt and test.txt."""
    splits: dict[str, str] = {}
    for file in (path for path in files if path.suffix == ".txt" and path.stem.lower() in SPLITS):
        names = (PureWindowsPath(line.strip()).name for line in _read_text(file).splitlines())
        for name in (normalize_stem(name) for name in names if is_image(Path(name))):
            # A name in two lists is two files, whose directories must give their splits.
            split = SPLITS[file.stem.lower()]
            splits[name] = split if splits.get(name, split) == split else ""
    return splits


def _create_pairing_key(path: Path) -> tuple[str, ...]:
    directories = (name for name in path.parent.parts if name.lower() not in ("images", "labels"))
    return *directories, normalize_stem(path.stem)


def _read_text(file: Path) -> str:
    try:
        return read_limited_bytes(file, 10).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise MienError(f"{file}: not UTF-8 text") from error


def _read_class_names(files: Sequence[Path]) -> tuple[dict[str, str], bool]:
    """Return the names by class index, and whether keypoints follow each box."""
    for file in files:
        if file.name in _NAME_FILES:
            lines = map(str.strip, _read_text(file).splitlines())
            return {str(index): name for index, name in enumerate(lines)}, False
        if file.name in _YAML_FILES:
            try:
                settings: Any = yaml.load(_read_text(file), yaml.BaseLoader)  # only strings
                names = settings["names"]
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {str(index): name.strip() for index, name in pairs}, "kpt_shape" in settings
            except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
                raise MienError(f"{file}: lists no names ({describe_cause(error)})") from error
    return {}, False


def _parse_box(
    cells: list[str], size: tuple[int, int], names: dict[str, str], location: str
) -> NamedBox:
    """Parse a class with a center, a size and perhaps a confidence, or with a polygon."""
    try:
        index, *values = (float(cell.replace(",", ".")) for cell in cells)
        points = np.reshape(values[:4] if len(values) == 5 else values, (-1, 2))
    except ValueError:
        index, points = 0.0, np.zeros((0, 2))
    if (
        len(points) < 2
        or not index.is_integer()
        or not (abs(points - 0.5) <= 0.5 + _TOLERANCE).all()
    ):
        expected = "a class index, and a center and size as fractions of the image"
        raise MienError(f"{location}: expected {expected}, not '{' '.join(cells[:5])}'")
    if len(points) == 2:
        points = points[0] + points[1] * [[-0.5], [0.5]]
    corners = np.concatenate([points.min(axis=0), points.max(axis=0)]) * (size * 2)
    return NamedBox(names.get(f"{index:.0f}", f"{index:.0f}"), corners.tolist())
