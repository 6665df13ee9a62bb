"""CMU Multi-PIE (Gross et al. 2010): all cameras and lights, by subject; no official split."""

import re
from pathlib import Path

from mien.data.table import Sample, SampleTable
from mien.errors import MienError
from mien.io.directories import get_sample_id, index_by_stem, walk_directory
from mien.io.images import is_image

# No file states the expression. It is determined by the session and the recording number.
EXPRESSIONS = {
    "01": ("neutral", "happiness"),
    "02": ("neutral", "surprise", "squint"),
    "03": ("neutral", "happiness", "disgust"),
    "04": ("neutral", "neutral", "scream"),
}
_FILE_NAME = re.compile(r"(\d{3})_(\d\d)_(\d\d)_\d{3}_\d\d")


def read_multipie(root: Path) -> SampleTable:
    """Read Multi-PIE, taking each subject, session and recording from the file name.

    Args:
        root: A directory that contains the dataset.

    Returns:
        The samples, grouped by subject.

    Raises:
        MienError: If `root` contains no images, duplicate file names or an unknown recording.
    """
    paths = [path for path in walk_directory(root)[1:] if _FILE_NAME.match(path.name)]
    if not (images := index_by_stem(list(filter(is_image, paths)))):
        raise MienError(f"{root}: contains no Multi-PIE images, named like 001_01_01_051_07.png")
    samples = []
    for path in images.values():
        subject, session, recording, *_ = path.name.split("_")
        if not 0 < int(recording) <= len(EXPRESSIONS.get(session, ())):
            raise MienError(f"{path}: Multi-PIE has no recording {recording} in session {session}")
        label = EXPRESSIONS[session][int(recording) - 1]
        samples.append(Sample(get_sample_id(path, root), label, path, subject))
    return SampleTable(root, samples, framing="loose")
