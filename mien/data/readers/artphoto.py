"""ArtPhoto (Machajdik and Hanbury 2010): 806 photos in one directory, named like `sad_0288.jpg`."""

from pathlib import Path

from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import EMOTIONS, parse_emotion
from mien.errors import MienError
from mien.io.directories import get_sample_id, index_by_stem, walk_directory
from mien.io.images import is_image


def read_artphoto(root: Path) -> SampleTable:
    """Read ArtPhoto, taking each label from the file name's prefix.

    Args:
        root: A directory that contains the dataset.

    Returns:
        The samples, with no split.

    Raises:
        MienError: If `root` contains no images, several datasets, duplicate file names or a prefix
            that is not an emotion.
    """
    if not (paths := list(filter(is_image, walk_directory(root)[1:]))):
        raise MienError(f"{root}: contains no ArtPhoto images, named like sad_0288.jpg")
    parents = {path.parent for path in paths}
    roots = sorted({parent.parent if parent.name in EMOTIONS else parent for parent in parents})
    if len(roots) > 1:
        raise MienError(f"{root}: contains both {roots[0]} and {roots[1]}; point data.root at one")
    labels = [parse_emotion(path.name.partition("_")[0], path) for path in paths]
    ids = [get_sample_id(path, root) for path in index_by_stem(paths).values()]
    return SampleTable(root, list(map(Sample, ids, labels, paths)))
