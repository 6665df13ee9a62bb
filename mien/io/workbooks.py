"""Reading .xlsx workbooks as rows of text."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from mien.errors import MienError, describe_cause

_MAX_MEGABYTES = 500  # once decompressed


def read_worksheet(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Read the non-blank rows of a workbook's first sheet. A formula gives its saved result.

    Args:
        path: The .xlsx file.

    Yields:
        Each row's number and its cells, stripped of whitespace.

    Raises:
        MienError: If the file is invalid or too large, or a formula has no saved result.
    """
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_MEGABYTES * 10**6:
                raise MienError(f"{path}: has over {_MAX_MEGABYTES} MB of content, the limit")
        sheets = []
        for data_only in (True, False):
            with (
                warnings.catch_warnings(action="ignore"),  # about styles and extensions
                closing(load_workbook(path, read_only=True, data_only=data_only)) as workbook,
            ):
                workbook.worksheets[0].reset_dimensions()  # some writers store a wrong size
                sheets.append(list(workbook.worksheets[0].values))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, IndexError) as error:
        raise MienError(f"{path}: not a valid .xlsx workbook ({describe_cause(error)})") from error
    pairs = zip(*map(chain.from_iterable, sheets), strict=True)
    has_results = any(value is not None and value != formula for value, formula in pairs)
    if sheets[0] != sheets[1] and not has_results:
        raise MienError(f"{path}: its formulas have no saved results; save it from a spreadsheet")
    for number, values in enumerate(sheets[0], 1):
        if any(cells := ["" if value is None else str(value).strip() for value in values]):
            yield number, cells
