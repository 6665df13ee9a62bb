"""Configs: finding them by path or name, following their `base`, and merging them."""

from pathlib import Path
from typing import Any

from mien.errors import MienError
from mien.serialization.config_yaml import MAX_DEPTH, read_yaml
from mien.serialization.migrations import migrate_config

Config = dict[str, Any]

BUNDLED_CONFIGS = Path(__file__).parents[1] / "configs"
_PLACEMENT_KEYS = (
    # The fingerprint shows whether detect_layout changed the data or the split.
    *(f"data.{key}" for key in ("root", "detect_layout", "num_workers", "task")),
    *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy")),
    *(f"trainer.{key}" for key in ("enable_progress_bar", "enable_model_summary")),
)
_AUGMENTATION_KEYS = ("warp", "transforms")


def find_config(name: str | Path, directory: Path = Path()) -> Path:
    """Find a config by its path relative to `directory`, or by a name such as `cnn_sift/c2`.

    Args:
        name: A path, or the name of a bundled config.
        directory: The base of a relative path.

    Returns:
        The config's file.

    Raises:
        MienError: If there is neither.
    """
    stem = Path(name).as_posix().removeprefix("configs/").removesuffix(".yaml")
    for path in (directory / name, BUNDLED_CONFIGS / f"{stem}.yaml"):
        if path.is_file():
            return path
    raise MienError(f"{directory / name}: no such config")


def read_config(*paths: Path) -> Config:
    """Return the merged settings of `paths` and their bases. Later files take precedence.

    Args:
        *paths: The config files.

    Returns:
        The nested settings.
    """
    return merge_configs(*read_layers(*paths).values())


def read_layers(*paths: Path) -> dict[Path, Config]:
    """Return each file's own settings by resolved path, after those of its bases.

    A base that several files share is read once, so that it does not undo the earlier files.

    Args:
        *paths: The config files.

    Returns:
        The layers, in ascending precedence.

    Raises:
        MienError: If a file is invalid, or the bases form a cycle.
    """
    layers: dict[Path, Config] = {}

    def add_layer(path: Path, descendants: tuple[Path, ...]) -> None:
        if (resolved := path.resolve()) in descendants:
            raise MienError(f"{path}: is its own base")
        if len(descendants) > MAX_DEPTH:
            raise MienError(f"{descendants[0]}: its bases go more than {MAX_DEPTH} deep, the limit")
        if resolved not in layers:
            config = migrate_config(nest_keys(read_yaml(path), path), path)
            for base_path in find_base_configs(config, path.parent):
                add_layer(base_path, (*descendants, resolved))
            layers[resolved] = {key: value for key, value in config.items() if key != "base"}

    for path in paths:
        add_layer(path, ())
    return layers


def find_base_configs(config: Config, directory: Path) -> list[Path]:
    """Return the files that the `base` of `config`, which lies in `directory`, names.

    Args:
        config: One file's settings.
        directory: The base of relative paths.

    Returns:
        The files, in the order given.
    """
    names = config.get("base", [])
    names = names if isinstance(names, list) else [names]
    return [find_config(str(name), directory) for name in names]


def nest_keys(config: Config, source: object) -> Config:
    """Normalize a config, so that later layers can override each of its settings.

    Args:
        config: Settings with dotted keys such as `model.lr`, or LightningCLI's `class_path` and
            `init_args` in its `model` and `data` sections.
        source: Its name in error messages.

    Returns:
        Nested sections, with those class paths under `module` and `datamodule`.

    Raises:
        MienError: If a section is not a mapping.
    """
    for section in ("model", "data", "trainer"):
        if not isinstance(config.get(section, {}), dict):
            raise MienError(f"{source}: '{section}' must hold settings, indented below it")
    layers = []
    for name, value in config.items():
        for key in reversed(str(name).split(".")):
            value = {key: value}
        layers.append(value)
    nested = merge_configs(*layers)
    for section, class_key in (("model", "module"), ("data", "datamodule")):
        if settings := dict(nested.get(section, {})):
            if "class_path" in settings:
                nested[class_key] = settings.pop("class_path")
            if isinstance(settings.get("init_args"), dict):
                settings |= settings.pop("init_args")
            if isinstance(settings.get("network"), str):  # so that a later layer can add init_args
                settings["network"] = {"class_path": settings["network"]}
            nested[section] = settings
    return nested


def merge_configs(*layers: Config) -> Config:
    """Merge sections recursively. A section with another `class_path` replaces the old one.

    Args:
        *layers: Configs, in ascending precedence.

    Returns:
        A new config.
    """
    merged: Config = {}
    for layer in layers:
        for key, value in layer.items():
            previous = merged.get(key)
            if isinstance(value, dict) and isinstance(previous, dict):
                class_paths = {part.get("class_path") for part in (previous, value)} - {None}
                value = merge_configs(previous, value) if len(class_paths) < 2 else value
            merged[key] = value
    return merged


def flatten_config(config: Config, prefix: str = "") -> Config:
    """Return the settings by dotted key, as on the command line.

    Args:
        config: Nested settings.
        prefix: The text that precedes every key.

    Returns:
        The values that are not sections.
    """
    flat: Config = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= flatten_config(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def remove_placement_keys(config: Config) -> Config:
    """Return the flat settings that define an experiment, without those that say where it runs.

    Args:
        config: Nested settings.

    Returns:
        The remaining settings, by dotted key.
    """
    settings = flatten_config(config).items()
    return {key: value for key, value in settings if key not in _PLACEMENT_KEYS}


def select_evaluation_config(config: Config, default_datamodule: str = "expression") -> Config:
    """Return the part of `config` that finds and splits the data.

    Args:
        config: A run's settings.
        default_datamodule: The DataModule to use if `config` names none.

    Returns:
        The `datamodule` and `data` sections, without augmentation.
    """
    settings = config.get("data", {}).items()
    data = {key: value for key, value in settings if key not in _AUGMENTATION_KEYS}
    return {"datamodule": config.get("datamodule", default_datamodule), "data": data}
