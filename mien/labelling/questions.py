"""What the page shows: the clips or images of a directory, or its proposed boxes."""

from pathlib import Path
from typing import NamedTuple

from mien.data.readers import coco
from mien.data.readers.annotations import NamedBox
from mien.data.readers.answers import TrackPosition, get_track_position, read_listed_samples
from mien.errors import MienError
from mien.io.containers import is_video
from mien.io.directories import walk_directory
from mien.io.images import is_image

_NO_TRACK = TrackPosition((), 0)
_BROWSER_VIDEO_SUFFIXES = (".m4v", ".mov", ".mp4", ".webm")


class Question(NamedTuple):
    """One sample or box to annotate.

    Attributes:
        key: Its `path` in the answer file.
        file: The clip or image.
        track_position: Where a clip is on its track.
        box: The proposed box, in a review.
    """

    key: str
    file: Path
    track_position: TrackPosition
    box: NamedBox | None = None


def list_samples(directory: Path) -> list[Question]:
    """List the files in the manifest of `directory`, or else all its clips and images.

    Raises:
        MienError: If there are none, or one is missing, outside `directory` or not playable.
    """
    if not (listed := read_listed_samples(directory)):
        files = (path for path in walk_directory(directory) if is_image(path) or is_video(path))
        listed = {path.relative_to(directory).as_posix(): {} for path in files}
    questions = [
        Question(k, directory / k, get_track_position(k, cells)) for k, cells in listed.items()
    ]
    for question in questions:
        if not (is_image(question.file) or question.file.suffix.lower() in _BROWSER_VIDEO_SUFFIXES):
            raise MienError(f"{question.file}: a browser cannot play it; cut it with `mien clips`")
    return _check_files(directory, questions, "clips or images")


def list_proposals(directory: Path) -> list[Question]:
    """List the boxes in the COCO files directly in `directory`.

    Raises:
        MienError: If there are none, or an image is outside `directory`.
    """
    questions = [
        Question(
            coco.format_box_key(annotation.image, directory, box), annotation.image, _NO_TRACK, box
        )
        for annotation in coco.read_proposals(walk_directory(directory)[1:])
        for box in annotation.boxes
        if annotation.file.parent == directory
    ]
    return _check_files(directory, questions, "COCO file with boxes, as `mien prelabel` writes")


def is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is a file below `directory`, after following any symbolic links."""
    return path.is_file() and path.resolve().is_relative_to(directory.resolve())


def _check_files(directory: Path, questions: list[Question], description: str) -> list[Question]:
    if not questions:
        raise MienError(f"{directory}: has no {description}")
    for question in questions:
        if not is_inside(question.file, directory):
            raise MienError(f"{question.file}: expected a file inside {directory}")
    return questions
