"""Turning a config and its overrides into a module, a DataModule and Trainer arguments."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError
from pytorch_lightning import Trainer, cli
from pytorch_lightning.cli import LRSchedulerCallable, OptimizerCallable

from mien.data.source import Memo
from mien.datamodules import DATAMODULES, ImageDataModule
from mien.errors import MienError, check_option
from mien.lightning_modules import MODULES, BaseModule
from mien.lightning_modules.classifier import parse_network_option
from mien.models.backbones import get_input_size
from mien.serialization import config_file
from mien.serialization.config_file import Config, flatten_config, merge_configs, read_layers
from mien.serialization.migrations import migrate_class_paths
from mien.serialization.paths import resolve_model_name
from mien.training import imports, optimizers, overrides, stock_callbacks, trainers

ConfigSource = str | Path | Config | Sequence[str | Path]

# The run directory's files and exact resuming depend on these, so a config cannot set them.
_FIXED_TRAINER_OPTIONS = {
    *("barebones", "check_val_every_n_epoch", "default_root_dir", "enable_checkpointing"),
    *("overfit_batches", "use_distributed_sampler", "val_check_interval"),
}
_TRAINER_DEFAULTS = {
    "trainer.devices": 1,
    "trainer.logger": False,
    "trainer.enable_model_summary": False,
    "trainer.num_sanity_val_steps": 0,
    "trainer.log_every_n_steps": 1,
}


def load_config(source: ConfigSource) -> tuple[Config, str, str]:
    """Read a config from names or paths, of which later ones take precedence, or from a mapping.

    Args:
        source: A name, a path, a sequence of those, or settings.

    Returns:
        The settings, their name in error messages, and a default name for the run.

    Raises:
        MienError: If a file is missing or invalid.
    """
    if isinstance(source, Mapping):
        config = config_file.nest_keys(overrides.convert_to_plain(source, "config"), "config")
        layers = read_layers(*config_file.find_base_configs(config, Path())).values()
        config.pop("base", None)
        return merge_configs(*layers, config), "config", "run"
    names = [source] if isinstance(source, str | Path) else source
    paths = list(map(config_file.find_config, names))
    run_name = paths[0].stem if paths else "run"
    return config_file.read_config(*paths), " + ".join(map(str, paths)), run_name


def expand_user(path: str | Path) -> Path:
    """Replace a leading `~` with the home directory.

    Args:
        path: A path that no shell may have expanded.

    Returns:
        The path; unchanged for an unknown user, where `Path.expanduser` raises RuntimeError.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111


class ConfigParser(cli.LightningCLI):
    """LightningCLI's parsing and instantiation, without creating a Trainer.

    Args:
        config: The settings. Without the key `module`, only data and trainer settings exist.
        source: Their name in error messages.
        arguments: Overrides, as command-line arguments.
        memo: The data that earlier parsers' DataModules have read.

    Raises:
        MienError: If a setting is unknown or invalid.
    """

    model: BaseModule
    datamodule: ImageDataModule

    def __init__(
        self,
        config: Config,
        source: object,
        arguments: Sequence[str] = (),
        memo: Memo | None = None,
    ) -> None:
        if config.keys() & {"variants", "sweeps"}:
            raise MienError(f"{source}: is a study, so run it with `mien study`")
        self.source, self.arguments, self._memo = source, list(arguments), memo
        overridden, arguments = overrides.apply_mapping_overrides(config, self.arguments)
        before, after = flatten_config(config), flatten_config(overridden)
        self.overridden_keys = [key for key in before | after if before.get(key) != after.get(key)]
        self._file_config = config = migrate_class_paths(overridden)  # a copy, for parsing to edit
        self._class_names = {k: config.pop(k) for k in ("module", "datamodule") if k in config}
        imports.add_working_directory(overridden, arguments)
        super().__init__(
            self._find_class("module", MODULES, BaseModule) if "module" in overridden else None,
            self._find_class("datamodule", DATAMODULES, ImageDataModule),
            args=arguments,
            run=False,
            parser_kwargs={"prog": "mien", "exit_on_error": False, "allow_abbrev": False},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def _find_class[T](self, key: str, registry: Mapping[str, type[T]], base: type[T]) -> type[T]:
        name, option = str(self._class_names.get(key)), f"{self.source}: {key}"
        if "." in name:
            return imports.import_subclass(name, base, option)
        expected = f"a class path or one of {', '.join(registry)}"
        check_option(name in registry, option, expected, name)
        return registry[name]

    def add_default_arguments_to_parser(self, parser: cli.LightningArgumentParser) -> None:
        parser.add_argument("--seed_everything", type=int, default=0, help="The training seed.")

    def add_core_arguments_to_parser(self, parser: cli.LightningArgumentParser) -> None:
        if self.model_class:
            add = parser.add_argument
            add("--init_from", type=str | None, help="A run to take the initial weights from.")
            add("--optimizer", type=OptimizerCallable | None, help="Replaces the module's own.")
            add("--lr_scheduler", type=LRSchedulerCallable | None, help="Steps after each epoch.")
            parser.add_lightning_class_args(self.model_class, "model")
        parser.add_lightning_class_args(self.datamodule_class, "data")  # type: ignore[arg-type]
        options: Any = {"fail_untyped": False, "instantiate": False}
        parser.add_class_arguments(Trainer, "trainer", skip=set(_FIXED_TRAINER_OPTIONS), **options)
        parser.set_defaults(_TRAINER_DEFAULTS)

    def parse_arguments(self, parser: cli.LightningArgumentParser, args: Any) -> None:
        try:
            from_file = parser.parse_object(self._file_config)
        except ArgumentError as error:
            imports.check_import_denied(error, self.source)
            raise MienError(f"{self.source}: {_format_parser_error(error, parser)}") from error
        try:
            self.config = config = parser.parse_args(args, namespace=from_file.clone())
        except ArgumentError as error:
            raise MienError(_format_parser_error(error, parser)) from error
        self.overridden_keys += [k for k, value in config.items() if value != from_file.get(k)]
        seed = config.seed_everything
        check_option(0 <= seed < 2**32, "seed_everything", "from 0 to 2^32 - 1", seed)
        if config.get("optimizer") and "model.lr" in self.overridden_keys:
            raise MienError("model.lr has no effect with `optimizer`; set optimizer.init_args.lr")
        if config.get("data.size", 0) is None and (backbone := config.get("model.backbone")):
            config["data.size"] = get_input_size(backbone)
        # Absolute paths let config.yaml work from any directory.
        if root := config.get("data.root"):
            root = root if expand_user(root).exists() else root.replace("\\", "/")
            config["data.root"] = str(expand_user(root).absolute())
        for key in ("init_from", "model.weights", "data.detector"):
            if (name := config.get(key)) and isinstance(name, str):
                is_keyword = key == "data.detector" and name.lower() in ("auto", "none")
                config[key] = name.lower() if is_keyword else resolve_model_name(name)

    def instantiate_classes(self) -> None:
        network = self.config.get("model.network")
        if isinstance(network, str | dict) and "." in (path := parse_network_option(network)[0]):
            imports.import_user_code(path)
        try:
            objects = self.parser.instantiate(self.config)
        except ValueError as error:  # from a callback, logger or plugin that the config names
            raise MienError(f"trainer: {_format_parser_error(error, self.parser)}") from error
        self.datamodule, self.model = objects.data, objects.get("model")
        if self._memo is not None:
            objects.data.uncropped_source = replace(objects.data.uncropped_source, memo=self._memo)
        if self.model:
            self.model.check_datamodule(self.datamodule)
            optimizers.override_optimizers(self.model, objects.optimizer, objects.lr_scheduler)
        self.trainer_options: dict[str, Any] = dict(vars(objects.trainer))
        self.callbacks = trainers.convert_to_list(self.trainer_options["callbacks"])

    def to_dict(self) -> Config:
        """Return every setting, as a config that repeats the run."""
        namespace = self.config.clone()
        namespace["trainer.callbacks"] = None
        config = self._class_names | yaml.safe_load(self.parser.dump(namespace, skip_unset=False))
        callbacks = stock_callbacks.serialize_callbacks(self.config.trainer.callbacks)
        return merge_configs(config, {"trainer": {"callbacks": callbacks}})


def _format_parser_error(error: Exception, parser: cli.LightningArgumentParser) -> str:
    """Reduce jsonargparse's report, which can run to dozens of lines, to one."""
    text = " ".join(str(error).split())
    if unknown := re.match(r"unrecognized arguments: (--([^\s=]+))", text, re.IGNORECASE):
        known = [*parser.get_defaults().keys(), "run_dir", "resume", "ckpt_path", "wandb"]
        matches = difflib.get_close_matches(unknown[2], known, n=1, cutoff=0.8)
        suggestion = f"; did you mean --{matches[0]}?" if matches else ""
        return f"{unknown[1]}: no such option{suggestion}"
    text = re.sub(r'^Parser key "(.*?)"', r"\1", text)
    text = re.sub(r" (Known subclasses|Source): .*|^Validation failed: ", "", text)
    # A value that matches no class of a union gets an error for each; the first suffices.
    text = re.sub(r"Expected type: .*? Subtype errors: - \S+ (.*?)( - .*|$)", r"\1", text)
    return re.sub(r"Expected type: (.*?)\. Got value:", r"expected \1, got", text)
