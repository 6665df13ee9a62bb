"""A study's YAML file: a config that also names variants, seeds, sweeps and ensembles."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from mien.errors import MienError, check_option
from mien.runs.comparison import Contrasts
from mien.serialization import config_file
from mien.serialization.config_file import Config, merge_configs, nest_keys, read_layers

_STUDY_KEYS = ("variants", "seeds", "sweeps", "ensembles", "contrasts", "metric")
_DIRECTORY_NAME = re.compile(r"\w([\w +=-]|\.(?=\d)){0,79}(?<! )")  # valid on any system
_MAX_POINT_COUNT = 1000


class Sweep(NamedTuple):
    """A grid search. Each of `points` has values by dotted key, which replace those of `config`."""

    config: Config
    points: list[dict[str, Any]]


@dataclass(frozen=True)
class Study:
    """A validated study file. Without a `metric`, the task's primary one ranks the models."""

    path: Path
    variants: dict[str, Config]
    sweeps: dict[str, Sweep]
    ensembles: dict[str, list[str]]
    seeds: list[int]
    metric: str | None
    contrasts: Contrasts | None

    @property
    def model_names(self) -> list[str]:
        """The rows of the study's table."""
        return [*self.variants, *self.sweeps, *self.ensembles]


def read_study(path: Path, override_paths: Sequence[Path] = ()) -> Study:
    """Read a study file.

    Args:
        path: The file. A variant is its settings, then the variant's `base`, and then its own.
        override_paths: Configs that take precedence over all of those.

    Returns:
        The study.

    Raises:
        MienError: If the file is not a valid study.
    """
    layers = read_layers(path)
    content = merge_configs(*layers.values())

    def read_section(key: str, value_type: type, description: str) -> dict[str, Any]:
        entries = content.get(key) or {}
        if not isinstance(entries, dict):
            raise MienError(f"{path}: '{key}' must hold names, indented below it")
        for name, entry in entries.items():
            if not isinstance(name, str | int) or isinstance(name, bool):
                raise MienError(f"{path}: {key}: YAML reads a name as {name}; put it in quotes")
            if entry is not None and not isinstance(entry, value_type):
                raise MienError(f"{path}: {key}: '{name}' must hold {description}")
        return {str(name): entry or value_type() for name, entry in entries.items()}

    def create_config(variant: Config, directory: Path) -> Config:
        bases = read_layers(path, *config_file.find_base_configs(variant, directory))
        overrides = [layer for k, layer in read_layers(*override_paths).items() if k not in bases]
        shared = {k: v for k, v in merge_configs(*bases.values()).items() if k not in _STUDY_KEYS}
        variant = nest_keys({key: value for key, value in variant.items() if key != "base"}, path)
        return merge_configs({"module": None}, shared, variant, *overrides)

    entries = read_section("variants", dict, "settings")
    # A variant's base is relative to the file that names it, which this one may inherit from.
    directories = {
        str(name): layer_path.parent
        for layer_path, layer in layers.items()
        if isinstance(layer.get("variants"), dict)
        for name, entry in layer["variants"].items()
        if isinstance(entry, dict) and "base" in entry
    }
    variants = {k: create_config(v, directories.get(k, path.parent)) for k, v in entries.items()}
    sweeps = {}
    for name, grid in read_section("sweeps", dict, "settings with their values").items():
        source, config = f"{path}: sweep '{name}'", create_config({}, path.parent)
        if "variant" in grid:
            config = variants[_check_known(grid["variant"], list(variants), source)]
        axes = {str(key): values for key, values in grid.items() if key != "variant"}
        sweeps[name] = Sweep(config, _expand_grid(axes, source))
    if not (trained := [*variants, *sweeps]):
        raise MienError(f"{path}: not a study, as it has neither variants nor sweeps")
    ensembles = {}
    for name, members in read_section("ensembles", list, "a list of variants").items():
        source = f"{path}: ensemble '{name}'"
        ensembles[name] = [_check_known(member, trained, source) for member in members or [""]]
    _check_directory_names(names := [*trained, *ensembles], path)
    contrasts = {
        title: _parse_weights(weights, names, f"{path}: contrast '{title}'")
        for title, weights in read_section("contrasts", dict, "a weight for each model").items()
    }
    seeds = content.get("seeds", [0])
    is_valid = isinstance(seeds, list) and all(type(seed) is int for seed in seeds)
    is_valid = is_valid and len(set(seeds)) == len(seeds) > 0
    check_option(is_valid, f"{path}: seeds", "a list of different integers", seeds)
    metric = str(content["metric"]) if content.get("metric") else None
    return Study(path, variants, sweeps, ensembles, seeds, metric, contrasts or None)


def replace_values(config: Config, values: dict[str, Any], source: object) -> Config:
    """Return a copy of `config` with `values` set by dotted key. A number indexes a list.

    Args:
        config: Resolved settings.
        values: The new values by dotted key.
        source: The sweep's name in error messages.

    Returns:
        A deep copy with those values.

    Raises:
        MienError: If a key does not exist. The message starts with `source`.
    """
    config = copy.deepcopy(config)
    for name, value in values.items():
        node: Any = config
        try:
            for part in name.split("."):
                parent, key = node, int(part) if isinstance(node, list) else part
                node = parent[key]
        except (LookupError, TypeError, ValueError) as error:
            raise MienError(f"{source}: there is no setting {name}") from error
        parent[key] = value
    return config


def _expand_grid(axes: dict[str, Any], source: str) -> list[dict[str, Any]]:
    for key, values in (axes or {"a setting": None}).items():
        if not isinstance(values, list) or not values:
            example = "model.lr: [0.001, 0.01]"
            raise MienError(f"{source}: {key} needs a list of values, as in {example}")
    count, expected = prod(map(len, axes.values())), f"at most {_MAX_POINT_COUNT}"
    check_option(count <= _MAX_POINT_COUNT, f"{source}: its points", expected, count)
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _check_known(name: object, names: list[str], source: str) -> str:
    if str(name) not in names:
        raise MienError(f"{source}: '{name}' is not one of {', '.join(names)}")
    return str(name)


def _parse_weights(weights: dict[Any, Any], names: list[str], source: str) -> dict[str, float]:
    is_numeric = all(type(weight) in (int, float) for weight in weights.values())
    if not (is_numeric and any(weights.values()) and abs(sum(weights.values())) < 1e-6):
        example = "{B: 1, A: -1}"
        raise MienError(f"{source}: its weights must be numbers that sum to 0, as in {example}")
    return {_check_known(name, names, source): weight for name, weight in weights.items()}


def _check_directory_names(names: list[str], path: Path) -> None:
    counts = Counter(name.casefold() for name in names)
    for name in names:
        if not _DIRECTORY_NAME.fullmatch(name):
            expected = "letters, digits, spaces and _ + - ="
            raise MienError(f"{path}: '{name}' cannot name a directory; use {expected}")
        if counts[name.casefold()] > 1:
            raise MienError(f"{path}: two models are called '{name}'")
