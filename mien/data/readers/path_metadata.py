"""Extraction of splits, subjects and source images from the paths of a user's samples."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

from mien.data.readers.layout import Layout
from mien.data.readers.levels import RECORDING_DIRECTORY, SUBJECT_DIRECTORY, SUBJECT_NAME
from mien.data.table import SampleTable
from mien.data.vocabulary import get_directory_split
from mien.errors import MienError

_EXPORT_NAME = re.compile(r"(.+)\.rf\.[0-9A-Za-z]{16,}")  # Roboflow's, for each augmented version
_SUBJECT_PREFIX = re.compile(rf"{SUBJECT_NAME.pattern}(?=[ _-])", re.IGNORECASE)
_MIN_SUBJECT_COUNT = 3  # one each for train, val and test


def add_path_metadata(table: SampleTable, layout: Layout) -> SampleTable:
    """Set each sample's `original`, and a missing split or group that every path states.

    Args:
        table: The samples, whose ids are relative paths.
        layout: The layout options. Nothing is set unless `layout.detect` is true.

    Returns:
        The updated table.

    Raises:
        MienError: If two group names are spellings of one subject.
    """
    if not layout.detect:
        return table
    paths = [PurePosixPath(sample.id) for sample in table.samples]
    originals = list(map(_find_original, paths))
    counts = Counter(originals)  # a name that most files have, such as image_jpg, identifies none
    fields = {"original": [name if 2 * counts[name] <= len(paths) else "" for name in originals]}
    if not layout.levels:
        directories = [
            [name for name in path.parent.parts if name != sample.label]
            for path, sample in zip(paths, table.samples, strict=True)
        ]
        splits = [next(filter(None, map(get_directory_split, names)), "") for names in directories]
        has_splits = all(splits) and "train" in splits and len(set(splits)) > 1
        if has_splits and not any(table.get_column("split")):
            fields["split"] = splits
        if layout.needs_groups and not table.has_groups:
            fields["group"] = _find_subjects(paths, directories)
    samples = [
        sample._replace(**{name: values[index] for name, values in fields.items()})  # type: ignore[arg-type]
        for index, sample in enumerate(table.samples)
    ]
    _check_group_spellings([sample.group for sample in samples], table.source)
    return replace(table, samples=samples)


def check_unused_directories(table: SampleTable, layout: Layout) -> None:
    """Check that a manifest without groups does not have subjects in its paths.

    Args:
        table: The manifest's samples.
        layout: The layout options.

    Raises:
        MienError: If a directory level might be the subject, and no option states otherwise.
    """
    if table.has_groups or "group" in layout.columns or not (layout.detect and layout.needs_groups):
        return
    labels, paths = table.get_column("label").tolist(), table.get_column("id").tolist()
    levels = zip(*(PurePosixPath(path).parent.parts for path in paths), strict=False)
    for index, level in enumerate(levels):
        names = set(level)
        is_label = len(set(zip(level, labels, strict=True))) == len(names) <= len(set(labels))
        non_splits = [name for name in names if not get_directory_split(name)]
        is_known = all(map(RECORDING_DIRECTORY.fullmatch, non_splits))
        if _MIN_SUBJECT_COUNT <= len(names) < len(level) and not (is_label or is_known):
            raise MienError(
                f"{table.source}: the directory '{level[0]}' in {paths[0]} might be a subject; add "
                f"--data.group_pattern '^{'[^/]*/' * index}([^/]*)/' if it is, "
                "or --data.columns.group null if not"
            )


def _check_group_spellings(groups: list[str], source: object) -> None:
    """Reject names such as `P 29` and `p29`, or `01` and `1.0`, which would divide one subject."""
    name_by_key: dict[tuple[str, ...], str] = {}
    for name in dict.fromkeys(groups):
        tokens = re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=\d)[.,]0+$", "", name).casefold())
        key = tuple(token.lstrip("0") for token in tokens) or (name,)
        if (first := name_by_key.setdefault(key, name)) != name:
            problem = f"the groups '{first}' and '{name}' look like one subject"
            raise MienError(f"{source}: {problem}; use one spelling, or rename one")


def _find_original(path: PurePosixPath) -> str:
    """Return the recording or the exported image that `path` is derived from, or else ""."""
    for depth, name in enumerate(path.parts[:-1], 1):
        if RECORDING_DIRECTORY.fullmatch(name):
            return "/".join(path.parts[:depth])
    return match[1] if (match := _EXPORT_NAME.fullmatch(path.stem)) else ""


def _find_subjects(paths: list[PurePosixPath], directories: list[list[str]]) -> list[str]:
    """Return each path's subject, from a directory or else a file name prefix; "" if unknown."""
    subjects = [next(filter(SUBJECT_DIRECTORY.fullmatch, names), "") for names in directories]
    if all(subjects) and len(set(subjects)) > 1:
        return subjects
    subjects = [match[0] if (match := _SUBJECT_PREFIX.match(path.name)) else "" for path in paths]
    is_repeated = _MIN_SUBJECT_COUNT <= len(set(subjects)) < len(paths)
    return subjects if all(subjects) and is_repeated else [""] * len(paths)
