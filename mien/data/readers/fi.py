"""FI, also called LDDEFC (You et al. 2016): Flickr and Instagram images in eight class directories.

The archive contains only the images that most workers agreed on. A dataset that was downloaded URL
by URL may also contain the other images, which the agreement tables in `agg/` identify.
"""

import logging
from collections import Counter
from pathlib import Path, PurePosixPath

from mien.data.readers.class_directories import ClassDirectoryReader
from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import EMOTIONS, parse_emotion
from mien.errors import MienError
from mien.io.csv_files import parse_index, read_headerless_rows
from mien.io.directories import find_path, list_subdirectories, walk_directory

_MAX_VOTES = 1000

log = logging.getLogger(__name__)


def read_fi(root: Path) -> SampleTable:
    """Read FI's class directories.

    Args:
        root: A directory that contains the dataset and, optionally, its agreement tables.

    Returns:
        The samples, without those that the agreement tables reject.

    Raises:
        MienError: If the class directories are missing or an agreement table is invalid.
    """
    if (base := find_path(root, _has_class_directories)) is None:
        raise MienError(f"{root}: contains no class directories of FI, such as amusement/ and awe/")
    tables = find_path(root, lambda path: path.name.lower() == "agg" and path.is_dir())
    samples = [
        sample._replace(label=parse_emotion(sample.label, sample.image))
        for sample in ClassDirectoryReader(base, root).read_classes(exclude=tables)
    ]
    return SampleTable(base, _filter_by_agreement(samples, tables) if tables else samples)


def _has_class_directories(directory: Path) -> bool:
    """Return whether `directory` and its `train` directory contain several emotion directories."""
    children = list_subdirectories(directory) if directory.is_dir() else []
    for train in [child for child in children if child.name.lower() == "train"]:
        children += list_subdirectories(train)
    return sum(child.name.lower() in EMOTIONS for child in children) > 1


def _filter_by_agreement(samples: list[Sample], directory: Path) -> list[Sample]:
    """Keep the samples on whose label more workers agreed than disagreed."""
    margins = Counter[tuple[str, str]]()  # by label and by the stem of the file name in the URL
    for csv_path in (path for path in walk_directory(directory) if path.suffix.lower() == ".csv"):
        label = parse_emotion(csv_path.stem.partition("_")[0], csv_path)
        for line, cells in read_headerless_rows(csv_path):
            disagree, agree = (parse_index(cell, _MAX_VOTES) for cell in ["", "", *cells][-2:])
            if len(cells) != 4 or disagree is None or agree is None:
                raise MienError(f"{csv_path}, line {line}: expected class, URL, disagree and agree")
            margins[label, PurePosixPath(cells[1].partition("?")[0]).stem] += agree - disagree
    keys = [(sample.label, PurePosixPath(sample.id).stem) for sample in samples]
    classes = {label for label, _ in margins.keys() & keys}  # whose files are named as in the URLs
    pairs = zip(samples, keys, strict=True)
    accepted = [sample for sample, key in pairs if sample.label not in classes or margins[key] > 0]
    drop_count = len(samples) - len(accepted)
    log.info("%s: applies to %d classes, and drops %d images", directory, len(classes), drop_count)
    return accepted
