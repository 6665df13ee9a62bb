"""The basic emotions of RAF-DB (Li, Deng and Du 2017)."""

from pathlib import Path

from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import parse_split
from mien.errors import MienError
from mien.io.csv_files import read_rows
from mien.io.directories import find_file, get_sample_id, index_by_stem, walk_directory
from mien.io.images import is_image

CLASSES = ("surprise", "fear", "disgust", "happiness", "sadness", "anger", "neutral")  # from 1
_CLASS_BY_CODE = {str(code): name for code, name in enumerate(CLASSES, 1)}
_LABEL_FILE = "list_patition_label.txt"  # the dataset's spelling


def read_rafdb(root: Path) -> SampleTable:
    """Read RAF-DB's aligned images, or its original images if there are no aligned ones.

    Args:
        root: A directory that contains the dataset.

    Returns:
        The samples, with the official split.

    Raises:
        MienError: If the label file is missing or invalid, or an image is missing.
    """
    if (source := find_file(root, _LABEL_FILE)) is None:
        raise MienError(f"{root}: contains no {_LABEL_FILE}")
    base = source.parents[1 if source.parent.name == "EmoLabel" else 0]
    images = index_by_stem(list(filter(is_image, walk_directory(base))))
    suffix = "_aligned" if any(stem.endswith("_aligned") for stem in images) else ""
    samples = []
    for line, cells in read_rows(source, " "):
        location = f"{source}, line {line}"
        name, *codes = filter(None, cells)
        if len(codes) != 1 or not (label := _CLASS_BY_CODE.get(codes[0])):
            raise MienError(f"{location}: expected a file name and a label from 1 to 7")
        if (path := images.get(Path(name).stem + suffix)) is None:
            raise MienError(f"{location}: {base} has no image {Path(name).stem}{suffix}")
        split = parse_split(name.partition("_")[0], location)
        samples.append(Sample(get_sample_id(path, base), label, path, split=split))
    return SampleTable(source, samples, is_official=True, framing="tight" if suffix else "loose")
