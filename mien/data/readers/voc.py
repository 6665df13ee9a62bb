"""Pascal VOC annotations: one XML file per image."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, ParseError, fromstring

from mien.data.readers.annotations import Annotation, NamedBox, normalize_stem
from mien.data.table import Sample
from mien.data.vocabulary import SPLITS
from mien.errors import MienError
from mien.io.csv_files import read_rows
from mien.io.files import read_limited_bytes
from mien.io.images import is_image

_BOX_TAGS = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")


def read_annotations(files: Sequence[Path]) -> Iterator[Annotation]:
    """Read the Pascal VOC files among `files`.

    Raises:
        MienError: If one is invalid, or its image is missing or ambiguous.
    """
    images, images_by_stem = list(filter(is_image, files)), defaultdict(list)
    for image in images:
        images_by_stem[normalize_stem(image.stem)].append(image)
    image_directories = {image.parent for image in images}
    for file in (path for path in files if path.suffix.lower() == ".xml"):
        if (tree := _parse_xml(file)).tag == "annotation":
            image = _find_image(file, tree, images_by_stem, image_directories)
            boxes = [_parse_box(file, element) for element in tree.findall("object")]
            size = (_parse_number(file, tree, tag, "0") for tag in ("size/width", "size/height"))
            yield Annotation(file, image, boxes, tuple(size))


def apply_image_sets(samples: list[Sample], files: list[Path]) -> list[Sample]:
    """Set the split of `samples` from ImageSets/Main/train.txt and its siblings in `files`."""
    text_files = [file for file in files if file.suffix == ".txt" and file.stem.lower() in SPLITS]
    candidates = [file for file in text_files if "ImageSets" in file.parts[-3:]]
    set_files: dict[tuple[Path, str], Path] = {}
    for file in [file for file in candidates if file.parent.name == "Main"] or candidates:
        base = file.parents[1 if file.parent.name == "ImageSets" else 2]
        for _, (name, *_) in read_rows(file, "\t"):
            stem = PureWindowsPath(name).stem if is_image(Path(name)) else Path(name).name
            first = set_files.setdefault((base, normalize_stem(stem)), file)
            if SPLITS[first.stem.lower()] != SPLITS[file.stem.lower()]:
                raise MienError(f"{file}: lists {name}, which {first.name} lists too")
    splits = {key: SPLITS[file.stem.lower()] for key, file in set_files.items()}

    def get_split(sample: Sample) -> str:
        keys = ((parent, normalize_stem(sample.path.stem)) for parent in sample.path.parents)
        return next(filter(None, map(splits.get, keys)), sample.split)

    return [sample._replace(split=get_split(sample)) for sample in samples] if splits else samples


def _parse_xml(file: Path) -> Element:
    try:
        return fromstring(read_limited_bytes(file, 10).lstrip())
    except (ParseError, ValueError, LookupError) as error:
        raise MienError(f"{file}: not well-formed XML in UTF-8 ({error})") from error


def _get_text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _parse_number(file: Path, element: Element, tag: str, default: str = "") -> float:
    text = _get_text(element, tag) or default
    with suppress(ValueError):
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    raise MienError(f"{file}: {tag} must be a number, not '{text}'")


def _find_image(
    file: Path, tree: Element, images: dict[str, list[Path]], image_directories: set[Path]
) -> Path:
    """Match by the XML file's stem first, since `<filename>` is stale after a rename."""
    stated = Path(_get_text(tree, "filename").replace("\\", "/"))
    paths = images.get(normalize_stem(file.stem)) or images.get(normalize_stem(stated.stem), [])
    if file.parent in image_directories:  # then the same stem elsewhere is a different image
        paths = [path for path in paths if path.parent == file.parent]

    def compute_proximity(path: Path) -> tuple[bool, int, bool]:
        shared_part_count = len(set(path.parts[:-1]) & set(file.parts))
        return path.parent == file.parent, shared_part_count, path.name == stated.name

    if not (ranked := sorted(paths, key=compute_proximity, reverse=True)):
        raise MienError(f"{file}: its image is missing; none is named {file.stem} or {stated}")
    if len(ranked) > 1 and compute_proximity(ranked[0]) == compute_proximity(ranked[1]):
        raise MienError(f"{file}: could describe {ranked[0]} or {ranked[1]}")
    return ranked[0]


def _parse_box(file: Path, element: Element) -> NamedBox:
    corners = [_parse_number(file, element, tag) for tag in _BOX_TAGS]
    is_difficult = _get_text(element, "difficult").lower() in ("1", "true")
    return NamedBox(_get_text(element, "name"), corners, is_difficult)
