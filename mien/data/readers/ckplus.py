"""CK+ (Kanade et al. 2000, Lucey et al. 2010), as the original tree or as CK+48."""

import re
from pathlib import Path

from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import parse_emotion
from mien.errors import MienError
from mien.io.csv_files import parse_index
from mien.io.directories import get_sample_id, index_by_stem, walk_directory
from mien.io.images import is_image

CLASSES = ("neutral", "anger", "contempt", "disgust", "fear", "happiness", "sadness", "surprise")
_FRAME_NAME = re.compile(r"S\d{3}_\d{3}_\d{8}")


def read_ckplus(root: Path) -> SampleTable:
    """Read the peak frame of each labeled CK+ sequence, or the three frames that CK+48 has of it.

    Args:
        root: A directory that contains the dataset.

    Returns:
        The samples, grouped by subject. There is no official split.

    Raises:
        MienError: If the images or labels are missing, duplicated or invalid.
    """
    paths = [path for path in walk_directory(root) if _FRAME_NAME.match(path.name)]
    if not (frames := index_by_stem(list(filter(is_image, paths)))):
        raise MienError(f"{root}: contains no CK+ images, named like S005_001_00000011.png")
    label_files = index_by_stem([path for path in paths if path.stem.endswith("_emotion")])
    labels = {}
    for stem, label_file in label_files.items():
        if (frame := frames.get(stem.removesuffix("_emotion"))) is None:
            raise MienError(f"{label_file}: its image is not under {root}")
        text = label_file.read_text("utf-8-sig", errors="replace")
        if (code := parse_index(text, len(CLASSES))) is None:
            raise MienError(f"{label_file}: expected one emotion code from 0 to 7")
        labels[frame] = CLASSES[code]
    if not label_files:
        if all(frame.parent.name.isdecimal() for frame in frames.values()):
            raise MienError(f"{root}: contains CK+'s images but not its Emotion/ label directory")
        labels = {path: parse_emotion(path.parent.name, path) for path in frames.values()}
    samples = [
        Sample(get_sample_id(path, root), label, path, group=path.name[:4])
        for path, label in labels.items()
    ]
    return SampleTable(root, samples, framing="loose" if label_files else "tight")
