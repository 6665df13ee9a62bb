"""The Python API for training and auditing, which the command line calls too."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mien.data.audit import audit_boxes, audit_dataset
from mien.data.grouping import Grouping
from mien.datamodules import FaceBoxesDataModule
from mien.errors import MienError
from mien.runs.audit_page import write_audit_page
from mien.runs.directory import RunDirectory, create_run_path
from mien.serialization.config_file import select_evaluation_config
from mien.training.config_parser import ConfigParser, ConfigSource, expand_user, load_config
from mien.training.fit import fit_run
from mien.training.imports import restrict_imports
from mien.training.overrides import Overrides, convert_to_arguments, resolve_repeated_classes
from mien.training.tracking import NO_TRACKING, WandbOptions
from mien.training.trainers import configure_process

_CHANGEABLE_ON_RESUME = ("trainer.", "data.root", "data.num_workers")


@configure_process()
def train_model(
    config: ConfigSource,
    overrides: Overrides = None,
    run_directory: str | Path | None = None,
    *,
    wandb: WandbOptions = NO_TRACKING,
    relaunch: bool = False,
) -> dict[str, Any]:
    """Train a model and evaluate its best epoch on validation data, as `mien fit` does.

    Args:
        config: A name such as `cnn_sift/c1`, a YAML file, a list of those, or a dict of settings.
        overrides: Settings by dotted key, such as `{"data.root": ..., "trainer.max_epochs": 3}`.
        run_directory: A new or empty directory; by default `checkpoints/<config>-<time>`.
        wandb: Weights & Biases options.
        relaunch: With several devices, whether to start the other ranks by running this program
            again, as Lightning does. By default all ranks run in a subprocess.

    Returns:
        The content of results.json, and the path under `run_directory`. Empty on other ranks.

    Raises:
        MienError: For any bad input.
    """
    settings, source, name = load_config(config)
    parser = ConfigParser({"module": None} | settings, source, convert_to_arguments(overrides))
    run = RunDirectory(expand_user(run_directory or create_run_path(name)))
    return fit_run(run, parser, wandb, is_new=True, relaunch=relaunch)


@configure_process()
def resume_training(
    run_directory: str | Path,
    overrides: Overrides = None,
    *,
    allow_import: Sequence[str] = (),
    wandb: WandbOptions = NO_TRACKING,
    relaunch: bool = False,
) -> dict[str, Any]:
    """Continue a run from its last epoch, as `mien fit --resume` does.

    Args:
        run_directory: The run.
        overrides: Trainer settings, `data.root` or `data.num_workers`.
        allow_import: Modules or classes of yours that the run's config may import.
        wandb: Weights & Biases options.
        relaunch: As for `train_model`.

    Returns:
        As `train_model`.

    Raises:
        MienError: If the run cannot continue exactly, or names a class that is not allowed.
    """
    run, arguments = RunDirectory(expand_user(run_directory)), convert_to_arguments(overrides)
    if run.list_folds():
        raise MienError(f"{run.path}: holds folds; repeat its `mien crossval` command to go on")
    if "module" not in (config := run.read_config()):
        raise MienError(f"{run.path}: not the directory of a run that `fit` started")
    if not run.last.exists() and (run.results.exists() or len(run.read_metrics()) > 1):
        raise MienError(f"{run.last}: missing, so this run cannot go on; use --init_from")
    with restrict_imports(allow_import, *arguments):
        arguments = resolve_repeated_classes(config.get("trainer", {}), arguments)
        parser = ConfigParser(config, run.config, arguments)
    for key in parser.overridden_keys:
        if not key.startswith(_CHANGEABLE_ON_RESUME):
            raise MienError(f"--{key} cannot change on --resume; start a new run with --init_from")
    return fit_run(run, parser, wandb, is_new=False, relaunch=relaunch)


@configure_process()
def audit_config(config: ConfigSource, arguments: list[str], page: Path | None) -> dict[str, Any]:
    """Find duplicates, leaks and unreadable files, reading the data as `fit` would.

    Args:
        config: A config that names the data.
        arguments: Overrides of its settings.
        page: An HTML file to write the groups to.

    Returns:
        The findings, as `audit --json` prints them.
    """
    settings, name, _ = load_config(config)
    datamodule = ConfigParser(select_evaluation_config(settings), name, arguments).datamodule
    source = replace(datamodule.uncropped_source, skip_unreadable=True, is_evaluation_only=True)
    source = datamodule.add_cropper(source)
    rule = replace(source.rule, train_size=None, val_size=None)
    rule = replace(rule, fold=rule.fold or 0) if rule.folds else rule
    table = raw_table = source.raw_table
    grouping = Grouping(source.duplicate_ids)
    with suppress(MienError):  # for a class of nothing but bad files, which the audit is to list
        table, grouping = source.table, source.grouping
    findings = audit_dataset(raw_table, table, source.decoded, source.duplicate_ids, grouping, rule)
    if table.has_boxes and isinstance(datamodule, FaceBoxesDataModule):
        sizes = source.preprocessing.size, datamodule.min_face_size
        findings["boxes"] = audit_boxes(table.samples, *sizes)
    if page:
        write_audit_page(page, findings, source)
    return findings
