"""One directory per class, optionally inside `train`, `val` and `test` directories."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from mien.data.readers.layout import DEFAULT_LAYOUT, Layout
from mien.data.readers.levels import detect_levels
from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import EMOTIONS, get_directory_split, parse_split
from mien.errors import MienError
from mien.io.clips import is_clip
from mien.io.directories import (
    get_sample_id,
    list_children,
    list_subdirectories,
    log_skipped_files,
    walk_directory,
)
from mien.io.images import is_image

log = logging.getLogger(__name__)


class SampleKind(NamedTuple):
    """A sample type: its name in messages, and a predicate for the paths that are such samples."""

    name: str
    matches: Callable[[Path], bool]


IMAGES, CLIPS = SampleKind("image", is_image), SampleKind("clip", is_clip)


def read_class_directories(
    root: Path, kind: SampleKind = IMAGES, layout: Layout = DEFAULT_LAYOUT
) -> SampleTable:
    """Read a user's dataset whose directory names state the labels.

    Args:
        root: The dataset's directory. Wrapper directories with one subdirectory are skipped.
        kind: The sample type.
        layout: The role of each directory level, or whether to detect the roles.

    Returns:
        The samples, with the groups and splits that the directory levels state.

    Raises:
        MienError: If the directory structure is invalid or ambiguous.
    """
    if not root.is_dir():
        raise MienError(f"{root}: not a directory; for a CSV file use --data.dataset manifest")
    base = root
    while len(children := list_subdirectories(base)) == 1 and _is_wrapper(children[0], kind):
        base = children[0]
    reader = ClassDirectoryReader(base, root, kind)
    samples = reader.read_levels(layout) if layout.levels or layout.detect else []
    table = SampleTable(base, samples or reader.read_classes(), has_user_classes=True)
    spellings: dict[str, str] = {}
    for name in table.classes:
        if (first := spellings.setdefault(name.casefold(), name)) != name:
            raise MienError(f"{base}: class directories '{first}' and '{name}' differ only in case")
    return table


class ClassDirectoryReader:
    """Lists the samples in a directory tree.

    Args:
        base: The directory that contains the outermost class, group or split directories.
        root: The directory that sample ids are relative to.
        kind: The sample type.
    """

    def __init__(self, base: Path, root: Path, kind: SampleKind = IMAGES) -> None:
        self.base, self.root, self.kind = base, root, kind
        self._walk_cache: dict[Path, list[Path]] = {}

    def read_levels(self, layout: Layout) -> list[Sample]:
        """Read the samples by the role of each directory level.

        Args:
            layout: The roles. They are detected if `layout.levels` is empty.

        Returns:
            The samples, or an empty list if `read_classes` should read the tree instead.

        Raises:
            MienError: If the roles are ambiguous or do not fit the tree.
        """
        base, roles = self.base, list(layout.levels)
        self._walk_cache = {path: walk_directory(path)[1:] for path in list_subdirectories(base)}
        entries = list(chain.from_iterable(self._walk_cache.values()))
        paths = list(filter(self.kind.matches, entries))
        parents = dict.fromkeys(path.parent for path in paths)
        parts = {parent: parent.relative_to(base).parts for parent in parents}
        if not roles:
            outer_splits = {get_directory_split(directory.name) for directory in self._walk_cache}
            if not paths or outer_splits >= {"train", ""}:  # read_classes reports these errors
                return []
            roles = detect_levels(base, sorted(parts.values()), needs_groups=layout.needs_groups)
            if " ".join(roles).replace(" ignore", "") in ("label", "split label"):
                return []
        if path := next(filter(self.kind.matches, filter(Path.is_file, list_children(base))), None):
            raise MienError(f"{path}: this {self.kind.name} is in no class directory")
        log_skipped_files(base, entries, paths, self.kind.name)
        log.info("%s: the directory levels are %s", base, ", ".join(roles))
        fields = {parent: _parse_levels(parent, names, roles) for parent, names in parts.items()}
        if "split" in roles:
            _check_split_names({names[roles.index("split")] for names in parts.values()}, base)
        return [
            Sample(get_sample_id(path, self.root), image=path, **fields[path.parent])
            for path in paths
        ]

    def read_classes(self, exclude: Path | None = None) -> list[Sample]:
        """Read class directories, or split directories that contain class directories.

        Args:
            exclude: A subdirectory of `base` to skip.

        Returns:
            The samples, ordered by split directory and then by class directory.

        Raises:
            MienError: If a class is empty, a sample has no class, or the splits are inconsistent.
        """
        children = [path for path in list_subdirectories(self.base) if path != exclude]
        splits = {path: get_directory_split(path.name) for path in children}
        has_train = "train" in splits.values()
        if not (has_train or any(list_subdirectories(path) for path in children if splits[path])):
            return self._read_split(self.base, "", exclude)
        if unknown := [path for path in children if not splits[path]]:
            raise MienError(f"{unknown[0]}: is next to splits but is not train, val or test")
        _check_split_names({path.name for path in children}, self.base)
        return [sample for path in children for sample in self._read_split(path, splits[path])]

    def _read_split(self, parent: Path, split: str, exclude: Path | None = None) -> list[Sample]:
        children, kind = list_subdirectories(parent), self.kind
        child_splits = [get_directory_split(child.name) for child in children]
        if split and child_splits == [split] and _is_wrapper(parent, kind):
            parent = children[0]  # archives unpack into train/train
        if path := next(filter(kind.matches, list_children(parent)), None):
            raise MienError(f"{path}: this {kind.name} is in no class directory")
        if not (directories := [path for path in list_subdirectories(parent) if path != exclude]):
            raise MienError(f"{parent}: contains no class directories")
        samples, has_sessions = [], _has_session_directories(directories, kind)
        for directory in directories:
            if has_sessions or _has_emotion_subdirectories(directory):
                raise MienError(
                    f"{directory}: would be a class, but contains class directories itself; "
                    f"point data.root at it, or list the {kind.name}s in a manifest"
                )
            entries = self._list_entries(directory)
            if not (paths := list(filter(kind.matches, entries))):
                raise MienError(f"{directory}: this class has no {kind.name}s")
            log_skipped_files(directory, entries, paths, kind.name)
            label = unicodedata.normalize("NFC", directory.name)  # macOS stores accents decomposed
            for path in paths:
                samples.append(Sample(get_sample_id(path, self.root), label, path, split=split))
        return samples

    def _list_entries(self, directory: Path) -> list[Path]:
        """Return every path below a class directory, reusing the walk in `read_levels`."""
        if directory in self._walk_cache:
            return self._walk_cache[directory]
        prefix, split_entries = f"{directory}{os.sep}", self._walk_cache.get(directory.parent, [])
        entries = [path for path in split_entries if str(path).startswith(prefix)]
        # The split's walk enters a symlinked directory only once, so it may omit nested files.
        is_flat = all(is_image(path) or path.is_file() for path in entries)
        return entries if entries and is_flat else walk_directory(directory)[1:]


def _parse_levels(directory: Path, names: tuple[str, ...], roles: list[str]) -> dict[str, Any]:
    """Return the `Sample` fields that the directory `names` state, given each level's role."""
    if missing := [role for role in roles[len(names) :] if role != "ignore"]:
        hint = "correct --data.levels, or set it to null"
        raise MienError(f"{directory}: has files with no {missing[0]} directory; {hint}")
    pairs = zip(roles, names, strict=False)
    fields = {role: unicodedata.normalize("NFC", name) for role, name in pairs if role != "ignore"}
    if name := fields.get("split"):
        fields["split"] = get_directory_split(name) or parse_split(name, directory)
    return fields


def _check_split_names(names: set[str], base: Path) -> None:
    # Merging train/ with train_augmented/ would leak augmented duplicates from train into val.
    name_by_split: dict[str, str] = {}
    for name in sorted(names):
        if (first := name_by_split.setdefault(split := get_directory_split(name), name)) != name:
            raise MienError(f"{base / name}: {first}/ is already the {split} directory; keep one")


def _is_wrapper(path: Path, kind: SampleKind) -> bool:
    """Return whether the directory `path` has subdirectories and no samples directly in it."""
    return bool(list_subdirectories(path)) and not any(map(kind.matches, list_children(path)))


def _has_emotion_subdirectories(directory: Path) -> bool:
    """Return whether `directory` is not named after an emotion, but several subdirectories are."""
    if directory.name.lower() in EMOTIONS:
        return False
    return sum(path.name.lower() in EMOTIONS for path in list_subdirectories(directory)) > 1


def _has_session_directories(directories: list[Path], kind: SampleKind) -> bool:
    """Return True for day1/calm and day2/calm, but not for calm/pig1 and alert/pig1."""
    if not all(re.search(r"\d", path.name) and _is_wrapper(path, kind) for path in directories):
        return False
    child_names = [{child.name for child in list_subdirectories(path)} for path in directories]
    shared_names = set.intersection(*child_names)
    return len(shared_names) > 1 and not re.search(r"\d", "".join(shared_names))
