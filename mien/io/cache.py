"""An on-disk cache of NumPy arrays, keyed by a content hash of their inputs."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from mien.io.cache_directory import get_cache_directory
from mien.io.files import attach_error_path

_VERSION = 4  # increment when the same inputs would produce different arrays
_ENTRY_PATTERN = re.compile(r"\w+-\d+-[0-9a-f]{32,64}(\.part)?")
_STAMP_FILE = "stamp"
_WRITE_ERROR_HINT = "free space with `mien cache --clear`, or set MIEN_CACHE to another directory"


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_content(*parts: object) -> str:
    """Compute a cache key.

    Args:
        *parts: Numeric arrays, hashed by shape, dtype and data, or other values, hashed by `repr`.

    Returns:
        The first 32 hexadecimal digits of the SHA-256 digest.
    """
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(repr((part.shape, part.dtype.str)).encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()[:32]


def iterate_sorted_weights(weights: Mapping[str, Any]) -> Iterator[np.ndarray]:
    """Yield the tensors of the state dict `weights` as arrays in key order, for `hash_content`."""
    return (weights[name].cpu().numpy() for name in sorted(weights))


def load_cached_arrays(kind: str, key: str, build: Callable[[Path], None]) -> dict[str, np.ndarray]:
    """Memory-map the arrays of a cache entry, building it first if it is missing or corrupt.

    Args:
        kind: The prefix of the entry's name.
        key: A hash of all inputs, from `hash_content`.
        build: Writes `.npy` files into the given directory. A file lock ensures that only one
            process calls it.

    Returns:
        The arrays by file stem. They are copy-on-write, because torch requires writable memory;
        the files never change.

    Raises:
        OSError: If the entry cannot be written.
    """
    entry = get_cache_directory() / f"{kind}-{_VERSION}-{key}"
    if not _is_valid_entry(entry):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with attach_error_path(entry.parent), FileLock(entry.with_suffix(".lock")):
                if not _is_valid_entry(entry):
                    _build_entry(entry, build)
        except OSError as error:
            if Path(error.filename).is_relative_to(entry.parent):
                error.add_note(_WRITE_ERROR_HINT)
            raise
    return {path.stem: np.load(path, mmap_mode="c") for path in entry.glob("*.npy")}


def load_cached_array(kind: str, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Like `load_cached_arrays`, for the single array that `compute` returns."""
    arrays = load_cached_arrays(kind, key, lambda entry: np.save(entry / "array.npy", compute()))
    return arrays["array"]


@contextmanager
def open_array_writer(
    path: Path, shape: tuple[int, ...], dtype: type = np.uint8
) -> Iterator[Callable[[np.ndarray], object]]:
    """Write a `.npy` file in chunks, so that the array need not fit in memory.

    Args:
        path: The output file.
        shape: The shape of the complete array.
        dtype: The type to which each chunk is cast.

    Yields:
        A function that appends one chunk, in C order.
    """
    with path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda chunk: file.write(chunk.astype(dtype, copy=False).tobytes())


def get_array_path(array: np.ndarray) -> Path:
    """Return the file that backs `array`, which must come from `load_cached_arrays`."""
    assert isinstance(array, np.memmap) and array.filename
    return Path(array.filename)


def list_cache_entries() -> list[Path]:
    """List the cache entries, including incomplete ones. Unrelated files are excluded."""
    paths = get_cache_directory().glob("*")
    return sorted(path for path in paths if _ENTRY_PATTERN.fullmatch(path.name))


def remove_cache_entry(entry: Path) -> bool:
    """Delete `entry` unless a process is building it, and return whether it was deleted."""
    try:
        with FileLock(entry.with_suffix(".lock"), blocking=False):
            shutil.rmtree(entry)
    except Timeout:
        return False
    return True


def _compute_stamp(directory: Path) -> str:
    """Return a value that changes if a file is truncated, modified or deleted, as by a cleaner."""
    stats = {path.name: path.stat() for path in directory.iterdir() if path.name != _STAMP_FILE}
    return repr(sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()))


def _is_valid_entry(entry: Path) -> bool:
    try:
        return (entry / _STAMP_FILE).read_bytes() == _compute_stamp(entry).encode()
    except OSError:
        return False


def _build_entry(entry: Path, build: Callable[[Path], None]) -> None:
    temporary_directory = entry.with_suffix(".part")
    shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir()
    try:
        build(temporary_directory)
        for path in temporary_directory.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        (temporary_directory / _STAMP_FILE).write_text(_compute_stamp(temporary_directory))
        temporary_directory.rename(entry)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
