"""A scoring scheme: what the page asks about each clip or image, read from a small YAML file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mien.errors import MienError, describe_cause
from mien.io.answers import ANIMAL_ITEM, CANNOT_SCORE, LABEL_ITEM
from mien.io.files import read_limited_bytes

BUNDLED_SCHEMES = {path.stem: path for path in Path(__file__).with_name("schemes").glob("*.yaml")}
_TASKS = {"classes": "classification", "items": "ordinal", "sliders": "regression"}
_CLASS_KEYS = "1234567890abcdefghij"
_RESERVED_NAMES = (ANIMAL_ITEM, "path", "rater", "group", "split", "box", "source", "track")
_NAME_PATTERN = re.compile(r"[^\W\d][\w -]*")  # valid in --data.targets


class Choice(NamedTuple):
    """One answer, with the key that gives it."""

    key: str
    value: str
    description: str


class Item(NamedTuple):
    """One question. A slider also accepts any number from its first choice to its last."""

    name: str
    description: str
    choices: list[Choice]
    is_slider: bool = False

    def accepts(self, value: str) -> bool:
        """Return whether `value` is a valid answer."""
        values = [choice.value for choice in self.choices]
        if self.is_slider and re.fullmatch(r"-?[0-9]+([.,][0-9]+)?", value):
            return float(values[0]) <= float(value.replace(",", ".")) <= float(values[-1])
        return value in (*values, CANNOT_SCORE)


class Scheme(NamedTuple):
    """The questions, and the task that learns from their answers."""

    task: str
    items: list[Item]


class _Loader(yaml.BaseLoader):
    """Rejects repeated keys, and gives only strings, so that a class can be `no` or `010`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
            raise ValueError(f"the mapping on line {node.start_mark.line + 1} repeats a key")
        return mapping


def read_scheme(path: Path) -> Scheme:
    """Read a scheme with exactly one of `classes`, `items` and `sliders`.

    Raises:
        MienError: If the file is missing or invalid.
    """
    if not path.is_file():
        raise MienError(f"{path}: no such scheme; name a file, or {' or '.join(BUNDLED_SCHEMES)}")
    try:
        content = yaml.load(read_limited_bytes(path, 1), _Loader)
        if not isinstance(content, dict) or len(content) != 1 or content.keys() - _TASKS.keys():
            raise ValueError(f"expected exactly one of {', '.join(_TASKS)}")
        [(kind, entries)] = content.items()
        entries = _convert_to_mapping(entries, kind)
        if kind == "classes":
            return Scheme(_TASKS[kind], [_parse_classes(entries)])
        parse_item = _parse_levels if kind == "items" else _parse_slider
        for name in entries:
            if name.lower() in _RESERVED_NAMES or not _NAME_PATTERN.fullmatch(name):
                expected = f"letters, digits and spaces, and none of {', '.join(_RESERVED_NAMES)}"
                raise ValueError(f"'{name}' cannot be a name; expected {expected}")
        return Scheme(_TASKS[kind], [parse_item(*entry) for entry in entries.items()])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise MienError(f"{path}: {describe_cause(error)}") from error


def _convert_to_mapping(entries: Any, name: str) -> dict[str, Any]:
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        entries = dict.fromkeys(entries, "")
    if not (isinstance(entries, dict) and entries and all(map(str.strip, entries))):
        raise ValueError(f"{name} must be a list of names, or a mapping from names")
    if len({" ".join(key.casefold().split()) for key in entries}) < len(entries):
        raise ValueError(f"{name} has a name in two spellings")
    return {key.strip(): value for key, value in entries.items()}


def _check_texts(values: list[Any], name: str) -> None:
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"each description in {name} must be text; quote any that has a colon")


def _parse_classes(entries: dict[str, Any]) -> Item:
    if not 2 <= len(entries) <= len(_CLASS_KEYS) or CANNOT_SCORE in entries:
        raise ValueError(f"expected 2 to {len(_CLASS_KEYS)} classes, besides '{CANNOT_SCORE}'")
    _check_texts(list(entries.values()), "classes")
    return Item(LABEL_ITEM, "", list(map(Choice, _CLASS_KEYS, entries, entries.values())))


def _parse_levels(name: str, entry: Any) -> Item:
    fields = entry if isinstance(entry, dict) else {"levels": entry}
    levels, description = fields.get("levels", []), fields.get("description", "")
    is_valid = isinstance(levels, list) and 2 <= len(levels) <= 10
    if not is_valid or fields.keys() - {"levels", "description"}:
        raise ValueError(f"{name} needs `levels`, a list of 2 to 10 descriptions from level 0 up")
    _check_texts([*levels, description], name)
    return Item(name, description, [Choice(str(i), str(i), text) for i, text in enumerate(levels)])


def _parse_slider(name: str, entry: Any) -> Item:
    defaults = {"min": "1", "max": "9", "low": "", "high": "", "description": ""}
    if not isinstance(fields := entry or {}, dict) or fields.keys() - defaults.keys():
        raise ValueError(f"{name} may have only {', '.join(defaults)}")
    _check_texts(list((fields := defaults | fields).values()), name)
    low, high = float(fields["min"]), float(fields["max"])
    if not -1e4 <= low <= high - 0.1 <= 1e4:
        raise ValueError(f"{name} needs a min below its max, both within 10,000 of 0")
    # The keys give the whole numbers of a short scale, or else nine evenly spaced values.
    is_short = low.is_integer() and high.is_integer() and 0 <= low <= high - 4 and high <= 9
    keys = range(int(low), int(high) + 1) if is_short else range(1, 10)
    values = (round(low + (high - low) * index / (len(keys) - 1), 3) for index in range(len(keys)))
    texts = [fields["low"], *[""] * (len(keys) - 2), fields["high"]]
    choices = [Choice(str(k), f"{v:g}", t) for k, v, t in zip(keys, values, texts, strict=True)]
    return Item(name, fields["description"], choices, is_slider=True)
