"""Parsing the YAML of configs, with limits and without YAML's surprising conversions."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from mien.errors import MienError
from mien.io.files import read_limited_bytes

MAX_DEPTH = 32
_MAX_VALUE_COUNT = 50_000
_STRING_VALUED_KEYS = ("exclude", "objects", "labels", "hold_out", "unseen", "columns")


class _Loader(yaml.SafeLoader):
    """Rejects a repeated key, where YAML would silently drop the earlier value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        key_nodes: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if key.value in _STRING_VALUED_KEYS:
                _tag_as_strings(value)
            if key_nodes.setdefault(str(key.value), key) is not key:
                problem = f"'{key.value}' is set twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
        return super().construct_mapping(node, deep)


def _tag_as_strings(node: yaml.Node) -> None:
    """YAML would read the class names `no` and `010` as False and 8."""
    children = node.value if isinstance(node.value, list) else [node]
    for child in chain(*children) if isinstance(node, yaml.MappingNode) else children:
        if isinstance(child, yaml.ScalarNode) and not child.tag.endswith(":null"):
            child.tag = "tag:yaml.org,2002:str"


def _construct_integer(loader: _Loader, node: Any) -> int:
    """A leading zero does not make it octal."""
    return int(node.value) if node.value.isdecimal() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_integer)


def parse_value(key: str, text: str) -> Any:
    """Return the value that a config file would give `key` for `text`.

    Args:
        key: The setting's name, which determines whether scalars stay strings.
        text: A YAML value.

    Returns:
        The parsed value.
    """
    return yaml.load(f"{json.dumps(key)}: {text}", _Loader)[key]


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the file at `path`.

    Args:
        path: A UTF-8 file of at most 1 MB.

    Returns:
        Its top-level mapping.

    Raises:
        MienError: If the file is not a YAML mapping, or exceeds a size limit.
    """
    try:
        _check_expanded_size(content := read_limited_bytes(path, 1), path)
        mapping = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise MienError(f"{path}, line {line_number}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise MienError(f"{path}: not UTF-8 text") from error
    if not isinstance(mapping, dict):
        raise MienError(f"{path}: not a config, which is a YAML mapping of settings")
    return mapping


def _check_expanded_size(content: bytes, path: Path) -> None:
    """A few lines of aliases can expand to billions of values, or to a recursive list."""
    value_count, anchor_sizes = 0, dict[str, int]()
    stack: list[tuple[str, int]] = []
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.AliasEvent):
            value_count += anchor_sizes.get(str(event.anchor), 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            stack.append((str(event.anchor), value_count))
            anchor_sizes[str(event.anchor)] = _MAX_VALUE_COUNT
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = stack.pop()
            anchor_sizes[anchor] = value_count - start_count
        value_count += 1
        if value_count > _MAX_VALUE_COUNT or len(stack) > MAX_DEPTH:
            limits = f"{_MAX_VALUE_COUNT:,} values and {MAX_DEPTH} levels"
            raise MienError(f"{path}: exceeds the limits of {limits}")
