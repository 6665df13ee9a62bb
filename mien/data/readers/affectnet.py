"""AffectNet's manually annotated images (Mollahosseini, Hasani and Mahoor 2017)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mien.data.table import Sample, SampleTable
from mien.errors import MienError, describe_cause
from mien.io.csv_files import parse_index, read_records
from mien.io.directories import find_file, find_path, get_sample_id, index_by_stem, walk_directory
from mien.io.images import is_image

CLASSES = ("neutral", "happiness", "sadness", "surprise", "fear", "disgust", "anger", "contempt")
_CODE_COUNT = 11  # 8 to 10 mean none, uncertain and no face
_PATH_COLUMN = "subdirectory_filepath"


def read_affectnet(root: Path) -> SampleTable:
    """Read AffectNet from its CSV files or from its `train_set` and `val_set` directories.

    The test set is not public, so the validation set is the test split, as in published results.

    Args:
        root: A directory that contains the dataset.

    Returns:
        The images that are labeled with one of `CLASSES`, with the official split.

    Raises:
        MienError: If an annotation is missing or invalid, or its image is missing.
    """
    if train_path := find_file(root, "training.csv"):
        val_path, read_annotations = train_path.with_name("validation.csv"), _read_csv_annotations
    elif train_path := find_path(root, lambda path: path.name == "train_set" and path.is_dir()):
        val_path, read_annotations = train_path.with_name("val_set"), _read_npy_annotations
    else:
        raise MienError(f"{root}: contains neither AffectNet's training.csv nor its train_set")
    if not val_path.exists():
        raise MienError(f"{val_path}: missing; expected in the same directory as {train_path.name}")
    is_csv = train_path.is_file()
    shared_images = _index_images(root) if is_csv else {}
    samples = []
    for annotation_path, split in ((train_path, "train"), (val_path, "test")):
        images = shared_images if is_csv else _index_images(annotation_path)
        for stem, expression, location in read_annotations(annotation_path):
            if (code := parse_index(expression, _CODE_COUNT)) is None:
                raise MienError(f"{location}: the expression is '{expression}', expected 0 to 10")
            if code < len(CLASSES):
                if (path := images.get(stem)) is None:
                    raise MienError(f"{location}: {root} has no image {stem}")
                samples.append(Sample(get_sample_id(path, root), CLASSES[code], path, split=split))
    return SampleTable(root, samples, is_official=True, framing="loose" if is_csv else "tight")


def _index_images(directory: Path) -> dict[str, Path]:
    return index_by_stem(list(filter(is_image, walk_directory(directory))))


def _read_csv_annotations(annotation_path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each row's image stem, expression code and location for error messages."""
    for line, row in read_records(annotation_path, (_PATH_COLUMN, "expression")):
        yield Path(row[_PATH_COLUMN]).stem, row["expression"], f"{annotation_path}, line {line}"


def _read_npy_annotations(annotation_path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each `*_exp.npy` file's image stem, expression code and location."""
    for path in (
        path for path in walk_directory(annotation_path) if path.name.endswith("_exp.npy")
    ):
        try:
            code = str(np.load(path).item())
        except (ValueError, EOFError) as error:
            raise MienError(
                f"{path}: expected a scalar expression code ({describe_cause(error)})"
            ) from error
        yield path.name.removesuffix("_exp.npy"), code, str(path)
