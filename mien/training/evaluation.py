"""`validate` and `test`, and the evaluation that ends `fit`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from pytorch_lightning import Trainer

from mien.data.prepared import PreparedDataset
from mien.data.source import Memo
from mien.datamodules import DATAMODULES, ImageDataModule
from mien.datamodules.evaluation import CROPPING_DEFAULTS, adapt_to_model
from mien.errors import MienError, check_option
from mien.lightning_modules.detection_evaluator import create_evaluator
from mien.lightning_modules.evaluator import Evaluator
from mien.metrics.targets import parse_levels
from mien.runs.directory import EVALUATED_SPLITS, RunDirectory
from mien.runs.results import add_results
from mien.serialization.config_file import merge_configs, select_evaluation_config
from mien.serialization.gallery import Gallery
from mien.serialization.model import Model
from mien.serialization.paths import resolve_checkpoint
from mien.tasks import DETECTION, ORDINAL, TARGET_TASKS, TASKS
from mien.training import imports, launchers, trainers
from mien.training.config_parser import ConfigParser, ConfigSource, expand_user, load_config
from mien.training.overrides import Overrides, convert_to_arguments
from mien.training.tracking import NO_TRACKING, WandbOptions, track_run

_PLACEMENT_KEYS = ("accelerator", "devices", "num_nodes")
_DISPLAY_KEYS = ("enable_progress_bar", "enable_model_summary")
_SPLIT_OPTION = re.compile(r"data\.(?!root|batch_size|num_workers)")
_TRAINING_OPTION = re.compile(
    r"trainer\.(limit_|fast_dev)|data\.(size|grey|crop|frames|warp|transforms)"
)


@trainers.configure_process()
def evaluate_checkpoint(
    checkpoint: str | Path,
    overrides: Overrides = None,
    run_directory: str | Path | None = None,
    *,
    split: Literal["val", "test"] = "test",
    config: ConfigSource = (),
    allow_import: Sequence[str] = (),
    wandb: WandbOptions = NO_TRACKING,
    memo: Memo | None = None,
) -> dict[str, Any]:
    """Evaluate a model, as `mien test` and `mien validate` do.

    Args:
        checkpoint: A run directory, a checkpoint, `ferplus` or `faces`.
        overrides: Data and trainer settings by dotted key, such as `{"data.root": ...}`.
        run_directory: A new directory for the results. By default they go into the checkpoint's
            own run, which is possible only for that run's data.
        split: The split to evaluate on.
        config: Configs whose data settings replace the run's.
        allow_import: Modules or classes of yours that the run needs.
        wandb: Weights & Biases options.
        memo: A dict to pass to several calls, so that they read the same data once.

    Returns:
        The content of results.json, and the path under `run_directory`. Empty on other ranks.

    Raises:
        MienError: For any bad input, or if the model was trained on this data.
    """
    check_option(split in EVALUATED_SPLITS, "split", "val or test", split)
    arguments = convert_to_arguments(overrides)
    setup = load_evaluation_setup(checkpoint, arguments, config, allow_import, memo)
    path, model, parser, split_path = setup
    source_run = RunDirectory(path.parent)

    trainer = create_evaluation_trainer(parser)
    run = RunDirectory(expand_user(run_directory or source_run.path))
    is_new = run.path.resolve() != source_run.path.resolve()
    if not is_new and not (path == source_run.best and source_run.config.is_file()):
        raise MienError(f"{path}: not a run's best.ckpt, so its scores need a new --run_dir")
    if trainer.is_global_zero:
        wandb.check(run)
        if is_new:
            run.check_empty()

    stored, given = source_run.read_config().get("data", {}), parser.config.data
    changed = [k for k, v in CROPPING_DEFAULTS.items() if given.get(k, v) != stored.get(k, v)]
    if changed and not is_new:
        raise MienError(f"{run.path}: scores with another data.{changed[0]} need a new --run_dir")
    datamodule = adapt_to_model(parser.datamodule, model, split, path, split_path, changed)
    data, previous = datamodule.data, source_run.read_results() if path == source_run.best else {}
    fingerprint = previous.get("fingerprint", model.training_record.fingerprint)
    if not is_new and data.fingerprint != fingerprint:
        reason = f"not the data or split of {run.path}"
        raise MienError(f"{data.table.source}: {reason}, so its scores need a new --run_dir")

    evaluator = create_evaluator(model)
    with run.lock(is_new=is_new) if trainer.is_global_zero else nullcontext():
        predictions = predict_split(trainer, evaluator, datamodule, split)
        launchers.destroy_process_group()
        if not trainer.is_global_zero:
            return {}
        if is_new:
            settings = select_evaluation_config(parser.to_dict())
            run.write_config({"checkpoint": str(path.resolve())} | settings)
            (model.replace_cropper(datamodule.source.cropper) if changed else model).save(run.best)
        run_metadata = {key: previous.get(key) for key in ("seed", "training_seconds")}
        results = record_results(run, evaluator, data, {split: predictions}, run_metadata)
        with track_run(wandb, run, run.read_config()):
            return results


def load_evaluation_setup(
    checkpoint: str | Path,
    arguments: list[str],
    config: ConfigSource,
    allow_import: Sequence[str],
    memo: Memo | None = None,
) -> tuple[Path, Model, ConfigParser, Path | None]:
    """Load a model and its data settings. The arguments are as for `evaluate_checkpoint`.

    Returns:
        The checkpoint's path, the model, the parsed settings, and the run's splits.csv unless
        the settings ask for another split.

    Raises:
        MienError: If a setting does not apply to evaluation or to this model.
    """
    given_config, config_name, _ = load_config(config)
    path = resolve_checkpoint(expand_user(checkpoint))
    source_run = RunDirectory(path.parent)
    # The run's config is untrusted, so it may import only what the caller names.
    with imports.restrict_imports(allow_import, given_config, *arguments):
        model = Model.load(path)
        default = _select_default_datamodule(model)
        stored_config = source_run.read_config()
        settings = select_evaluation_config(merge_configs(stored_config, given_config), default)
        settings["data"] = _add_task_options(settings["data"], model)
        config_name = config_name or str(source_run.config if source_run.config.is_file() else path)
        parser = ConfigParser(settings, config_name, arguments, memo)
    if key := next(filter(_TRAINING_OPTION.match, parser.overridden_keys), None):
        raise MienError(f"--{key} does not apply: every sample is scored, as the model needs it")
    if (modality := parser.datamodule.modality) != DATAMODULES[default].modality:
        raise MienError(f"{path}: cannot be scored on {modality}, which this config reads")
    is_resplit = given_config or any(map(_SPLIT_OPTION.match, parser.overridden_keys))
    return path, model, parser, None if is_resplit else source_run.splits


def _select_default_datamodule(model: Model) -> str:
    name = "pig_clips" if model.metadata.takes_clips else "expression"
    return "face_boxes" if model.metadata.task == DETECTION.name else name


def _add_task_options(options: dict[str, Any], model: Model) -> dict[str, Any]:
    """Default `data.task` and `data.targets` to the model's, as a lone checkpoint has no config."""
    task, classes = TASKS[model.metadata.task], model.metadata.classes
    if task is DETECTION or options.get("task"):
        return options
    targets = list(parse_levels(classes)) if task is ORDINAL else classes
    has_columns = task.name in TARGET_TASKS and targets != ["label"]
    return options | {"task": task.name} | ({"targets": targets} if has_columns else {})


def create_evaluation_trainer(parser: ConfigParser) -> Trainer:
    """Return a Trainer that evaluates every sample in fp32, on the devices that `parser` names.

    Args:
        parser: The parsed config.

    Returns:
        A Trainer without loggers or the config's callbacks.
    """
    placement = {name: parser.trainer_options[name] for name in _PLACEMENT_KEYS + _DISPLAY_KEYS}
    return trainers.create_trainer(placement | {"precision": "32-true", "logger": False})


def predict_split(trainer: Trainer, evaluator: Evaluator, data: ImageDataModule, split: str) -> Any:
    """Return the predictions of `evaluator` on one split, on every rank.

    Args:
        trainer: The result of `create_evaluation_trainer`.
        evaluator: The module to run.
        data: The DataModule.
        split: `val` or `test`.

    Returns:
        The task's `Predictions`.
    """
    advice = f"the {split} scores are not written yet, so score the run again"
    with trainers.translate_trainer_errors(trainer, advice):
        evaluate = trainer.validate if split == "val" else trainer.test
        evaluate(evaluator, datamodule=data, verbose=False)
    evaluator.to(trainer.strategy.root_device)  # Lightning moves it to the CPU
    return evaluator.predictions


def record_results(
    run: RunDirectory,
    evaluator: Evaluator,
    data: PreparedDataset,
    by_split: Mapping[str, Any],
    fields: dict[str, Any],
) -> dict[str, Any]:
    """Write predictions and their metrics into a run.

    Args:
        run: The locked run.
        evaluator: The module that made the predictions.
        data: The dataset that they are for.
        by_split: The predictions on each split.
        fields: Further fields of results.json.

    Returns:
        The content of results.json, and the path under `run_directory`.
    """
    task = evaluator.task
    fields = fields | {split: data.describe_split(split) for split in by_split}
    fields |= {"task": task.name, task.postprocessor_name: evaluator.postprocessor}
    fields["backbone"] = evaluator.network.backbone_name
    fields |= {"protocol": data.rule.protocol, "fingerprint": data.fingerprint}
    gallery = Gallery.merge([evaluator.create_gallery(data, *item) for item in by_split.items()])
    return add_results(run, fields, by_split, gallery) | {"run_directory": run.path}
