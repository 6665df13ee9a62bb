"""The JSON files of a run directory."""

import json
from pathlib import Path
from typing import Any

from mien.errors import MienError, describe_cause
from mien.io.files import write_text


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if there is no such file.

    Args:
        path: The file to read.

    Returns:
        The parsed object.

    Raises:
        MienError: If the file holds anything else.
    """
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        cause = describe_cause(error)
        raise MienError(f"{path}: damaged; expected a valid JSON object ({cause})") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replace the file at `path` atomically with `content`.

    Args:
        path: The file to write.
        content: A JSON object.
    """
    write_text(path, json.dumps(content, indent=1) + "\n")
