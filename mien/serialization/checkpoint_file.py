"""Reading and writing checkpoint files, which hold tensors and plain values only."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from mien.errors import MienError, describe_cause
from mien.io.files import open_atomic


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Replace the file at `path` atomically with `checkpoint`.

    Args:
        checkpoint: Tensors and plain values.
        path: The file to write.
    """
    with open_atomic(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # closing the archive masks the error that stopped the write
            raise error.__context__ or error from None


def read_checkpoint(path: Path, *, mmap: bool = False) -> dict[str, Any]:
    """Load a checkpoint without importing or running anything that it names.

    Args:
        path: The file.
        mmap: Whether to leave the tensors on disk, so that many models need not fit in memory.

    Returns:
        Its content, not yet migrated.

    Raises:
        MienError: If the file is missing or damaged, or mien did not write it.
    """
    if not path.is_file():
        raise MienError(f"{path}: no such checkpoint")
    try:
        with zipfile.ZipFile(path) as archive:
            # torch compresses nothing, so a larger content is a decompression bomb.
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                raise zipfile.BadZipFile("the archive is compressed")
            if name := archive.testzip():  # torch skips checksums, and would load wrong weights
                raise zipfile.BadZipFile(f"the checksum of {name} does not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise MienError(
            f"{path}: contains pickled Python objects, which mien never loads"
        ) from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, ValueError) as error:
        cause = describe_cause(error)
        raise MienError(f"{path}: damaged, truncated, or not a checkpoint ({cause})") from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("format"), int):
        raise MienError(f"{path}: not a checkpoint written by mien")
    return checkpoint
