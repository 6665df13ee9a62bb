"""Columns of numbers, as people type them and spreadsheets save them."""

import re
from collections.abc import Mapping

from mien.errors import MienError

_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "#nv", "<na>", "nan", "null", "none", "-", ".", "?"}
_BOOLEANS = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]{1,3})?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_MAX_MAGNITUDE = 1e12


def parse_numbers(
    name: str, cells: Mapping[str, str], *, allow_booleans: bool = False
) -> list[float | None]:
    """Parse a column whose decimal separator is a point or a comma.

    Args:
        name: The column's name.
        cells: Its text, by location for error messages.
        allow_booleans: Whether words such as `yes` and `false` are 1 and 0.

    Returns:
        Each cell's value, or None for an empty cell or a marker such as `NA`.

    Raises:
        MienError: If a cell is no number, or its decimal separator could be a thousands separator.
    """
    texts = {}
    for location, cell in cells.items():
        text = cell.strip().removeprefix("'").lower().replace("\u2212", "-").replace("\u2013", "-")
        text = _BOOLEANS.get(text, text) if allow_booleans else text
        if text in _MISSING:
            continue
        if not (_NUMBER.fullmatch(text) and abs(float(text.replace(",", "."))) < _MAX_MAGNITUDE):
            raise MienError(f"{location}: {name} is '{cell}', expected a number, or NA if missing")
        texts[location] = text
    separated = {key: text for key, text in texts.items() if "," in text or "." in text}
    if separated and all(map(_THOUSANDS.fullmatch, separated.values())):
        location, text = next(iter(separated.items()))
        # Points in every cell are a fixed number of decimals.
        if "," in text or len(separated) < len(texts):
            decimal, integer = (re.sub("[.,]", separator, text) for separator in (".", ""))
            raise MienError(
                f"{location}: {name} is '{text}', which could separate decimals or thousands; "
                f"write {decimal}0 or {integer}"
            )
    return [float(texts[key].replace(",", ".")) if key in texts else None for key in cells]
