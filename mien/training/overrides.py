"""Overrides of a config's settings, as command-line arguments or as a mapping of dotted keys."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from os import PathLike
from typing import Any

import yaml

from mien.errors import MienError
from mien.serialization.config_file import Config, merge_configs, nest_keys
from mien.serialization.config_yaml import parse_value
from mien.serialization.migrations import migrate_class_paths
from mien.training.imports import find_import_paths
from mien.training.trainers import convert_to_list

Overrides = Mapping[str, Any] | Sequence[str] | None

_MAPPING_KEY = re.compile(
    r"(data)?module|(model|data)\.class_path|model\.network(\..+)?"
    r"|data\.(exclude|objects|(labels|sources|columns)(\..+)?)"
)


def convert_to_plain(value: Any, source: str) -> Any:
    """Return `value` in YAML's types. A class becomes its import path.

    Args:
        value: Settings, or the value of one.
        source: Their name in error messages.

    Returns:
        A copy with only dicts, lists and scalars.

    Raises:
        MienError: If it holds any other object.
    """
    if isinstance(value, Mapping):
        return {key: convert_to_plain(item, source) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_plain(item, source) for item in value]
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, PathLike | str | int | float | None):
        raise MienError(f"{source}: {value!r} must be a plain value, a path or a class")
    return str(value) if isinstance(value, PathLike) else value


def convert_to_arguments(overrides: Overrides) -> list[str]:
    """Return `overrides` as command-line arguments. A class stands for its import path.

    Args:
        overrides: Values by dotted key, or command-line arguments.

    Returns:
        The arguments, with released class paths migrated.

    Raises:
        MienError: If a value is not a plain value, a path or a class.
    """
    if isinstance(overrides, Mapping):
        values = convert_to_plain(overrides, "overrides").items()
        overrides = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in values]
    return migrate_class_paths(list(overrides or ()))


def apply_mapping_overrides(config: Config, arguments: list[str]) -> tuple[Config, list[str]]:
    """Apply the overrides that jsonargparse cannot, with the rules of a config file.

    These are class names, lists of names, and keys within a mapping: for
    --data.sources.web.cap 9, jsonargparse would drop that source's other settings.

    Args:
        config: The settings.
        arguments: All overrides.

    Returns:
        The changed settings, and the remaining arguments.
    """
    others, remaining = [], iter(arguments)
    for argument in remaining:
        argument = re.sub(r"^(--(model|data))\.init_args\.", r"\1.", argument)
        key, separator, text = argument.removeprefix("--").partition("=")
        if not (argument.startswith("--") and _MAPPING_KEY.fullmatch(key)):
            others.append(argument)
            continue
        try:
            value = parse_value(key.rpartition(".")[2], text if separator else next(remaining))
        except (yaml.YAMLError, StopIteration) as error:
            raise MienError(f"--{key} needs a value, as a config would give it") from error
        section, _, name = key.partition(".")
        if name in config.get(section, {}):  # an entire mapping is replaced, not merged
            config = merge_configs(config, {section: {name: None}})
        config = merge_configs(config, nest_keys({key: value}, key))
    return config, others


def resolve_repeated_classes(trainer_config: Config, arguments: list[str]) -> list[str]:
    """Return `arguments`, and edit `trainer_config`, so that no class is instantiated twice.

    Args:
        trainer_config: The stored `trainer` section, which is edited in place.
        arguments: The overrides of a resumed run.

    Returns:
        The arguments, without those that repeat a stored callback or plugin.
    """
    prefixes = ("--trainer.callbacks", "--trainer.plugins")
    tokens = [t for a in arguments for t in (a.split("=", 1) if a.startswith(prefixes) else [a])]
    for key in ("callbacks", "plugins"):
        if f"--trainer.{key}" in tokens:  # a list that is replaced need not be imported
            trainer_config.pop(key, None)
        for entry in list(stored := convert_to_list(trainer_config.get(key))):
            class_path = entry.get("class_path") if isinstance(entry, dict) else entry
            for index, (option, value) in enumerate(pairwise(tokens)):
                if option == f"--trainer.{key}+" and class_path in find_import_paths(value):
                    if value == class_path:
                        del tokens[index : index + 2]  # the stored entry has its arguments
                    else:
                        stored.remove(entry)
                    break
    return tokens
