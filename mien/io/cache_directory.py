"""The location of mien's cache."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Return `$MIEN_CACHE`, or else the platform's user cache directory for mien."""
    return Path(os.environ.get("MIEN_CACHE") or user_cache_path("mien"))


def redirect_library_caches() -> None:
    """Store Matplotlib's font list and the CUDA driver's compiled kernels in mien's cache.

    They would otherwise be written elsewhere in the home directory. This sets environment
    variables, so only commands call it.
    """
    os.environ.setdefault("MPLCONFIGDIR", str(get_cache_directory() / "matplotlib"))
    os.environ.setdefault("CUDA_CACHE_PATH", str(get_cache_directory() / "cuda"))
