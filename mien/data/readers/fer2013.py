"""FER2013 (Goodfellow et al. 2013): 35,887 grayscale 48x48 faces, as CSV or in class directories.

Training is the train split, PublicTest the val split and PrivateTest the test split.
"""

from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mien.data.readers.class_directories import ClassDirectoryReader
from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import SPLITS, parse_emotion, parse_split
from mien.errors import MienError
from mien.io.cache import hash_file, load_cached_arrays
from mien.io.csv_files import parse_index, read_records
from mien.io.directories import find_file, find_path

CLASSES = ("anger", "disgust", "fear", "happiness", "sadness", "surprise", "neutral")
IMAGE_SIZE = 48
_CSV_NAMES = ("fer2013.csv", "icml_face_data.csv", "train.csv")


def read_fer2013(root: Path) -> SampleTable:
    """Read FER2013 from its CSV file or, if there is none, from its class directories.

    Args:
        root: The CSV file, or a directory that contains the dataset.

    Returns:
        The samples. Class directories count as the official split only if the file names state it.

    Raises:
        MienError: If the dataset is missing or invalid.
    """
    if csv_path := root if root.is_file() else find_csv(root):
        return read_csv(csv_path)
    if not (train := find_path(root, lambda path: path != root and path.name.lower() == "train")):
        hint = "for another layout set --data.dataset"
        raise MienError(f"{root}: contains neither fer2013.csv nor a train/ directory; {hint}")
    samples, is_official = [], True
    for sample in ClassDirectoryReader(train.parent, root).read_classes():
        # One distribution merges both test splits into test/, with names like PublicTest_1.jpg.
        split = SPLITS.get(Path(sample.id).name.partition("_")[0].lower())
        is_official &= split is not None
        label = parse_emotion(sample.label, sample.image)
        samples.append(sample._replace(label=label, split=split or sample.split))
    return SampleTable(train.parent, samples, is_official=is_official)


def find_csv(root: Path) -> Path | None:
    """Return the FER2013 CSV file below `root`, or None if there is none."""
    return next(filter(None, (find_file(root, name) for name in _CSV_NAMES)), None)


def read_csv(csv_path: Path) -> SampleTable:
    """Read a FER2013 CSV file, caching the parsed arrays by the file's hash.

    Args:
        csv_path: A file with the columns `emotion`, `pixels` and optionally `usage`.

    Returns:
        The samples, whose ids are their row indices.

    Raises:
        MienError: If a row is invalid.
    """
    arrays = load_cached_arrays("fer2013", hash_file(csv_path), partial(_convert_csv, csv_path))
    labels, splits = arrays["labels"].tolist(), arrays["splits"].tolist()
    samples = []
    for index, pixels in enumerate(np.asarray(arrays["pixels"])):
        samples.append(Sample(str(index), labels[index], pixels, split=splits[index]))
    return SampleTable(csv_path, samples, is_official=True)


def _convert_csv(csv_path: Path, output_directory: Path) -> None:
    pixels, labels, splits = [], [], []
    records = read_records(csv_path, ("emotion", "pixels"))
    for index, (line, row) in enumerate(tqdm(records, "Reading", leave=False, disable=None)):
        location = f"{csv_path}, line {line} (row {index})"
        if (code := parse_index(row["emotion"], len(CLASSES))) is None:
            raise MienError(f"{location}: the emotion must be 0 to 6, not '{row['emotion'][:20]}'")
        labels.append(CLASSES[code])
        pixels.append(_parse_pixels(row["pixels"], location))
        splits.append(parse_split(row["usage"], location) if "usage" in row else "")
    for name, values in (("pixels", pixels), ("labels", labels), ("splits", splits)):
        np.save(output_directory / f"{name}.npy", np.array(values))


def _parse_pixels(text: str, location: str) -> np.ndarray:
    range_error = MienError(f"{location}: pixels must be integers from 0 to 255")
    try:
        values = np.fromstring(text, dtype=np.int64, sep=" ")
    except ValueError as error:
        raise range_error from error
    if values.size != IMAGE_SIZE**2:
        raise MienError(f"{location}: {values.size} pixels instead of {IMAGE_SIZE**2}")
    if values.min() < 0 or values.max() > 255:
        raise range_error
    return values.astype(np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE)
