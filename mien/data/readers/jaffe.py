"""JAFFE (Lyons et al.): 213 images of 10 women, grouped by subject; no official split."""

import re
from pathlib import Path

from mien.data.table import Sample, SampleTable
from mien.errors import MienError
from mien.io.directories import get_sample_id, index_by_stem, walk_directory
from mien.io.images import is_image

CLASS_BY_CODE = {
    "AN": "anger",
    "DI": "disgust",
    "FE": "fear",
    "HA": "happiness",
    "NE": "neutral",
    "SA": "sadness",
    "SU": "surprise",
}
_FILE_NAME = re.compile(rf"([A-Z]{{2}})[._-]({'|'.join(CLASS_BY_CODE)})\d")


def read_jaffe(root: Path) -> SampleTable:
    """Read JAFFE, taking each subject and label from the file name.

    Args:
        root: A directory that contains the dataset.

    Returns:
        The samples, grouped by subject.

    Raises:
        MienError: If `root` contains no JAFFE images or duplicate file names.
    """
    paths = [path for path in walk_directory(root)[1:] if _FILE_NAME.match(path.name.upper())]
    if not (images := index_by_stem(list(filter(is_image, paths)))):
        raise MienError(f"{root}: contains no JAFFE images, named like KA.AN1.39.tiff")
    samples = []
    for path in images.values():
        name = path.name.upper()
        samples.append(Sample(get_sample_id(path, root), CLASS_BY_CODE[name[3:5]], path, name[:2]))
    return SampleTable(root, samples, framing="loose")
