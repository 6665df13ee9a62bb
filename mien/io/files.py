"""Atomic writes, which leave the old or the new content after a crash, and file checks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mien.errors import MienError


@contextmanager
def attach_error_path(path: Path) -> Iterator[None]:
    """Set `path` as the file name of any `OSError` that has none, such as a disk-full error."""
    try:
        yield
    except OSError as error:
        error.strerror, error.filename = error.strerror or str(error), error.filename or path
        raise


def read_limited_bytes(path: Path, max_megabytes: int) -> bytes:
    """Return the content of `path`, after `check_file_size` with `max_megabytes`."""
    check_file_size(path, max_megabytes)
    return path.read_bytes()


def check_file_size(path: Path, max_megabytes: int) -> None:
    """Raise `MienError` if the file at `path` is larger than `max_megabytes`."""
    if path.stat().st_size > max_megabytes * 10**6:
        raise MienError(f"{path}: is over {max_megabytes:,} MB, the limit for this file type")


@contextmanager
def open_atomic(target: Path) -> Iterator[BinaryIO]:
    """Open a file for an atomic write.

    Args:
        target: The file to create or replace.

    Yields:
        A temporary file in the same directory, which replaces `target` if the block succeeds.
    """
    temporary_path = target.with_name(f".{target.name}.part")
    try:
        with attach_error_path(target), temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomic(target: Path) -> Iterator[Path]:
    """Create a directory and its contents atomically.

    Args:
        target: The directory to create.

    Yields:
        A temporary directory, which is renamed to `target` if the block succeeds.

    Raises:
        MienError: If `target` exists and is not an empty directory.
    """
    if target.is_file() or any(target.glob("*")):
        raise MienError(f"{target}: already exists and is not empty; choose another --output")
    target = target.resolve()
    temporary_directory = target.with_name(f".{target.name}.{os.getpid()}.part")
    temporary_directory.mkdir(parents=True)
    try:
        with attach_error_path(target):
            yield temporary_directory
        temporary_directory.replace(target)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def check_output_path(target: Path, *, overwrite: bool, directory: bool = False) -> None:
    """Validate an output path before anything is written.

    Args:
        target: The output path.
        overwrite: Whether existing output may be replaced.
        directory: Whether the output is a directory. One with no visible files counts as new.

    Raises:
        MienError: If `target` has the wrong type, or exists and `overwrite` is false.
    """
    if target.exists() and target.is_dir() != directory:
        actual, expected = ("file", "directory") if directory else ("directory", "file")
        raise MienError(f"{target}: is a {actual}, expected a {expected}; choose another output")
    if not overwrite and (any(target.glob("[!.]*")) if directory else target.exists()):
        raise MienError(f"{target}: already exists; choose another name, or add --overwrite")


def write_text(target: Path, text: str) -> None:
    """Write `text` to `target` atomically, as UTF-8."""
    with open_atomic(target) as file:
        file.write(text.encode(errors="backslashreplace"))  # file names need not be valid UTF-8
