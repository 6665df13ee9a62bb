"""FER+ (Barsoum et al. 2016): ten votes for each FER2013 image, used as soft labels.

A training image needs more than half of its votes on emotions. Validation and test images need a
majority by the authors' rule. The other images stay in the table unlabeled, so that their
duplicates are still excluded from training.
"""

from collections.abc import Sequence
from pathlib import Path

from mien.data.readers import fer2013
from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import parse_split
from mien.errors import MienError
from mien.io.csv_files import parse_index, read_records, read_rows
from mien.io.directories import find_file, find_path, get_sample_id

CLASSES = ("neutral", "happiness", "surprise", "sadness", "anger", "disgust", "fear", "contempt")
VOTE_COLUMNS = (*CLASSES, "unknown", "nf")
SPLIT_DIRECTORIES = {"FER2013Train": "train", "FER2013Valid": "val", "FER2013Test": "test"}
_MAX_VOTES = 10**6


def read_ferplus(root: Path) -> SampleTable:
    """Read FER+ from fer2013new.csv and fer2013.csv, or from its split directories.

    Args:
        root: A directory that contains the dataset, or a file in that directory.

    Returns:
        The samples, with their votes and the official split.

    Raises:
        MienError: If the dataset is missing or invalid, or the two CSV files do not match.
    """
    directory = root if root.is_dir() else root.parent
    votes_path, images_path = find_file(directory, "fer2013new.csv"), fer2013.find_csv(directory)
    if votes_path and images_path:
        return _read_csv_files(votes_path, images_path)
    if not (train := find_path(directory, lambda path: path.name == "FER2013Train")):
        raise MienError(f"{root}: FER+ needs fer2013new.csv and fer2013.csv, or FER2013Train/")
    samples = []
    for name, split in SPLIT_DIRECTORIES.items():
        csv_path = train.parent / name / "label.csv"
        for line, cells in read_rows(csv_path):
            path = csv_path.parent / cells[0]
            sample = Sample(get_sample_id(path, directory), "", path, split=split)
            samples.append(_add_votes(sample, cells[2:], f"{csv_path}, line {line}"))
    return SampleTable(train.parent, samples, is_official=True)


def find_majority_label(votes: dict[str, int]) -> str:
    """Apply the authors' majority rule.

    Args:
        votes: The vote count of each column in `VOTE_COLUMNS`.

    Returns:
        The emotion with over half of the votes after counts of 1 are dropped, or "" if none has.
    """
    counts = {name: count for name, count in votes.items() if count > 1}
    return next((name for name in CLASSES if 2 * counts.get(name, 0) > sum(counts.values())), "")


def _add_votes(sample: Sample, cells: Sequence[str], location: str) -> Sample:
    counts = [count for cell in cells if (count := parse_index(cell, _MAX_VOTES)) is not None]
    if not len(cells) == len(counts) == len(VOTE_COLUMNS):
        raise MienError(f"{location}: expected {len(VOTE_COLUMNS)} integer vote counts")
    votes = dict(zip(VOTE_COLUMNS, counts, strict=True))
    if sample.split != "train":
        return sample._replace(label=find_majority_label(votes), votes=votes)
    is_emotion = 2 * sum(votes[name] for name in CLASSES) > sum(votes.values())
    label = max(CLASSES, key=votes.__getitem__) if is_emotion else ""
    return sample._replace(label=label, votes=votes)


def _read_csv_files(votes_path: Path, images_path: Path) -> SampleTable:
    records = list(read_records(votes_path, ("usage", *VOTE_COLUMNS)))
    faces = fer2013.read_csv(images_path).samples
    if len(records) != len(faces):
        raise MienError(f"{votes_path}: {len(records)} rows, but {images_path} has {len(faces)}")
    samples = []
    # Join by position: "Image name" drifts from the row index, and has duplicates and gaps.
    for (line, row), face in zip(records, faces, strict=True):
        location = f"{votes_path}, line {line}"
        if parse_split(row["usage"], location) != face.split:
            raise MienError(f"{location}: its Usage differs from row {face.id} of {images_path}")
        samples.append(_add_votes(face, [row[name] for name in VOTE_COLUMNS], location))
    return SampleTable(votes_path, samples, is_official=True)
