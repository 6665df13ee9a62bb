"""Directory traversal that skips hidden files and operating system metadata."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from mien.errors import MienError, format_names

_IGNORED = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")

log = logging.getLogger(__name__)


def list_children(directory: Path) -> list[Path]:
    """List the entries of `directory` by name, without hidden files and system metadata."""
    children = (path for path in directory.iterdir() if not path.name.startswith(_IGNORED))
    return sorted(children, key=lambda path: path.name)


def list_subdirectories(directory: Path) -> list[Path]:
    """List the subdirectories of `directory` by name.

    Run directories are excluded: they are created among the data if mien is started there.

    Raises:
        MienError: If a symlink to a directory is broken.
    """
    paths = filter(Path.is_dir, _check_symlinks(list_children(directory)))
    return [p for p in paths if p.name != "checkpoints" and not (p / "best.ckpt").exists()]


def walk_directory(root: Path, unreadable: list[Path] | None = None) -> list[Path]:
    """List a directory tree in breadth-first order, following symlinks.

    Args:
        root: The directory to traverse.
        unreadable: If given, collects unreadable directories and broken symlinks, which then
            raise no error.

    Returns:
        `root` and every path below it.

    Raises:
        MienError: If a symlink to a directory is broken.
        OSError: If a directory cannot be read.
    """
    paths = [path for level in _iterate_levels(root, unreadable) for path in level]
    return _check_symlinks(paths, unreadable)


def log_skipped_files(root: Path, paths: Iterable[Path], used: Iterable[Path], kind: str) -> None:
    """Log a warning that counts and names the files that were not used, if there are any.

    Args:
        root: The directory to which the logged names are relative.
        paths: All paths below `root`.
        used: The paths that were read. A directory includes its direct children.
        kind: The expected file type, without an article, such as "clip".
    """
    used = set(used)
    unused = (path for path in paths if used.isdisjoint((path, path.parent)))
    if names := [get_sample_id(path, root) for path in unused if not os.path.isdir(path)]:  # noqa: PTH112
        subject = "1 file that is" if len(names) == 1 else f"{len(names)} files that are"
        noun = f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"
        log.warning("%s: skipping %s not %s: %s", root, subject, noun, format_names(names, 5))


def find_path(root: Path, predicate: Callable[[Path], bool]) -> Path | None:
    """Search a directory tree in breadth-first order.

    Args:
        root: The directory to search, which may itself match.
        predicate: Returns whether a path matches.

    Returns:
        The match at the lowest depth, or None.

    Raises:
        MienError: If several paths match at that depth.
    """
    for level in _iterate_levels(root):
        if len(paths := list(filter(predicate, level))) > 1:
            raise MienError(f"{root}: found both {paths[0]} and {paths[1]}; set data.root to one")
        if paths:
            return paths[0]
    return None


def find_file(root: Path, name: str) -> Path | None:
    """Like `find_path`, for a file whose lowercase name is `name`."""
    return find_path(root, lambda path: path.name.lower() == name and path.is_file())


def index_by_stem(paths: list[Path]) -> dict[str, Path]:
    """Map file stems to `paths`, for a dataset whose file names are unique.

    Raises:
        MienError: If two paths have the same stem, as when the dataset was extracted twice.
    """
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        if (first := paths_by_stem.setdefault(path.stem, path)) != path:
            raise MienError(f"{path}: duplicate of {first}; set data.root to contain only one")
    return paths_by_stem


def get_sample_id(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, with forward slashes on every platform."""
    return path.relative_to(root).as_posix()


def _iterate_levels(root: Path, unreadable: list[Path] | None = None) -> Iterator[list[Path]]:
    """Yield the paths at each depth, starting with `[root]`. Symlink cycles are visited once."""
    level, visited = [root], set()
    while level:
        yield level
        parents, level = level, []
        for directory in filter(Path.is_dir, parents):
            if directory.resolve() not in visited:
                visited.add(directory.resolve())
                try:
                    level += list_children(directory)
                except OSError:
                    if unreadable is None:
                        raise
                    unreadable.append(directory)


def _check_symlinks(paths: list[Path], unreadable: list[Path] | None = None) -> list[Path]:
    """Return `paths`, reporting broken symlinks so that an unmounted drive is not just skipped."""
    for path in paths:
        if not path.suffix and path.is_symlink() and not path.exists():
            if unreadable is None:
                raise MienError(f"{path}: is a link to {path.readlink()}, which does not exist")
            unreadable.append(path)
    return paths
