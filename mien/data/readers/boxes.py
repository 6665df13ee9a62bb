"""Images with bounding boxes, in Pascal VOC, COCO or YOLO files. Every object counts as a face."""

import logging
from collections.abc import Collection
from pathlib import Path

from mien.data.readers import coco, voc, yolo
from mien.data.readers.annotations import Annotation, create_samples
from mien.data.readers.layout import DEFAULT_LAYOUT, Layout
from mien.data.readers.path_metadata import add_path_metadata
from mien.data.table import SampleTable
from mien.errors import MienError
from mien.io.directories import walk_directory
from mien.io.images import is_image

_MIN_RECORDING_COUNT = 3  # one each for train, val and test

log = logging.getLogger(__name__)


def read_boxes(
    root: Path, objects: Collection[str] = (), layout: Layout = DEFAULT_LAYOUT
) -> SampleTable:
    """Read the annotated images of a directory, from the first of the three formats that it has.

    Args:
        root: A directory that contains the images and their annotation files.
        objects: The object names to keep. All objects are kept if it is empty.
        layout: Whether to detect splits and subjects in the image sets and paths.

    Returns:
        One sample per annotated image, with boxes in the coordinates of the upright image.

    Raises:
        MienError: If there are no annotations, one is invalid or does not match its image, or a
            name in `objects` does not occur.
    """
    files, annotations = walk_directory(root)[1:], dict[Path, Annotation]()
    for read_annotations in (voc.read_annotations, coco.read_annotations, yolo.read_annotations):
        for annotation in read_annotations(files):
            if (first := annotations.setdefault(annotation.image, annotation)) is not annotation:
                raise MienError(f"{annotation.file}: {first.file} describes {first.image} too")
        if annotations:
            break
    else:
        raise MienError(f"{root}: contains no boxes in Pascal VOC, COCO or YOLO files")
    if skipped := [file for file in files if is_image(file) and file not in annotations]:
        log.info("%s: skipping %d unannotated images, such as %s", root, len(skipped), skipped[0])
    samples = create_samples(root, annotations, objects)
    recordings = {sample.group for sample in samples}
    if "" in recordings or len(recordings) < _MIN_RECORDING_COUNT:  # so groups are inferred
        samples = [sample._replace(group="") for sample in samples]
    samples = voc.apply_image_sets(samples, files) if layout.detect else samples
    return add_path_metadata(SampleTable(root, samples), layout)
