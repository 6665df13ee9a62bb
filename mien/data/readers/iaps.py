"""The IAPS images that Mikels et al. (2005) labeled with an emotion.

An image with several emotions yields one sample per emotion, as in the published count of 395.
These samples are duplicates, so the default protocol keeps them in the same split.
"""

import logging
import re
from pathlib import Path

from mien.data.table import Sample, SampleTable
from mien.errors import MienError
from mien.io.csv_files import read_records
from mien.io.directories import find_file, get_sample_id, index_by_stem, walk_directory
from mien.io.images import is_image

_NEGATIVE = {"A": "anger", "D": "disgust", "F": "fear", "S": "sadness"}
_POSITIVE = {"Am": "amusement", "Aw": "awe", "C": "contentment", "E": "excitement"}
TABLES = {"Mikels2005negativenorms.txt": _NEGATIVE, "Mikels2005positivenorms.txt": _POSITIVE}
_IMAGE_NUMBER = re.compile(r"[0-9]{4}(\.[0-9])?")  # a string: 2352 and 2352.2 are different images

log = logging.getLogger(__name__)


def read_iaps(root: Path) -> SampleTable:
    """Read the IAPS images that have a label in Mikels' tables.

    Args:
        root: A directory that contains the images and both tables.

    Returns:
        One sample per image and emotion, with the id `path#label`.

    Raises:
        MienError: If there are no images, or a table is missing or invalid.
    """
    labels = read_labels(root)
    paths = [path for path in walk_directory(root) if is_image(path) and path.stem in labels]
    if not (images := index_by_stem(paths)):
        raise MienError(f"{root}: contains no IAPS images, named like 1019.jpg")
    if missing := [number for number in labels if number not in images]:
        log.info("%s: lacks %d labelled images, such as %s", root, len(missing), missing[0])
    samples = []
    for number, path in images.items():
        sample_id = get_sample_id(path, root)
        samples += [Sample(f"{sample_id}#{label}", label, path) for label in labels[number]]
    return SampleTable(root, samples)


def read_labels(root: Path) -> dict[str, list[str]]:
    """Read Mikels' two tables.

    Args:
        root: A directory that contains the files in `TABLES`.

    Returns:
        The sorted emotions of each image that has any, by IAPS number.

    Raises:
        MienError: If a table is missing or has an invalid row.
    """
    labels: dict[str, list[str]] = {}
    for name, class_by_code in TABLES.items():
        if not (csv_path := find_file(root, name.lower())):
            raise MienError(f"{root}: contains no {name}; put both Mikels tables with the images")
        # The relevant cells are ASCII, and one table has daggers in a Windows encoding.
        for line, row in read_records(csv_path, ("picture", "category"), errors="ignore"):
            number = row["picture"].replace(",", ".").removesuffix(".0")
            if not re.fullmatch(r"[0-9]{4,5}(\.[0-9])?", number):
                raise MienError(f"{csv_path}, line {line}: '{number}' is not an image's number")
            category = row["category"].rstrip("†")
            if not re.fullmatch(f"U|({'|'.join(class_by_code)})+", category):
                raise MienError(f"{csv_path}, line {line}: '{category}' is not a category")
            if _IMAGE_NUMBER.fullmatch(number) and category != "U":  # five digits are not IAPS
                emotions = [label for code, label in class_by_code.items() if code in category]
                labels[number] = sorted({*labels.get(number, []), *emotions})
    return labels
