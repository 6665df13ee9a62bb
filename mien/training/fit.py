"""`fit`: check everything, train, and then evaluate the best epoch on validation data."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import DDPStrategy

from mien.callbacks.recording import BestCheckpointWriter, EpochRecorder
from mien.data.split_file import restore_split
from mien.errors import MienError, check_option
from mien.lightning_modules.detection_evaluator import create_evaluator
from mien.lightning_modules.model_factory import measure_framing
from mien.runs.directory import RunDirectory
from mien.serialization.checkpoint_file import read_checkpoint
from mien.serialization.json_file import write_json
from mien.serialization.model import Model
from mien.serialization.paths import FROZEN_CHECKPOINT_NAME, resolve_checkpoint
from mien.serialization.transfer import hash_weight_sources
from mien.training import evaluation, imports, launchers, stock_callbacks
from mien.training.config_parser import ConfigParser
from mien.training.tracking import WandbOptions, track_run
from mien.training.trainers import convert_to_list, create_trainer, translate_trainer_errors

_POSITIVE_OPTIONS = ("max_epochs", "max_steps", "accumulate_grad_batches")
_BATCH_LIMITS = ("limit_train_batches", "limit_val_batches")

log = logging.getLogger(__name__)


def fit_run(
    run: RunDirectory,
    parser: ConfigParser,
    wandb: WandbOptions,
    *,
    is_new: bool,
    relaunch: bool = False,
    splits: Sequence[str] = ("val",),
) -> dict[str, Any]:
    """Train a run, or resume it from its last.ckpt. Under DDP only rank 0 writes.

    Args:
        run: The run directory.
        parser: The parsed config.
        wandb: Weights & Biases options.
        is_new: Whether the directory must be empty.
        relaunch: Whether DDP may start other ranks by running this program again.
        splits: The splits to evaluate the best epoch on.

    Returns:
        The content of results.json, and the path under `run_directory`. Empty on other ranks.
    """
    recorder = EpochRecorder(run, parser.to_dict())
    trainer, module = create_fit_trainer(parser, recorder), parser.model
    if trainer.is_global_zero:
        if is_new:
            run.check_empty()
        wandb.check(run)
    if trainer.world_size > 1 and not relaunch and launchers.count_launched_ranks() == 1:
        return _fit_subprocess(run, parser, wandb)
    # A run that was killed in its first epoch has no checkpoint, and starts again.
    last_path = run.last if not is_new and run.last.exists() else None
    if last_path:
        _restore_model(run, parser)
    else:
        _build_model(parser, recorder.config, trainer)
    stock_callbacks.adapt_module(module, parser.callbacks)
    module.is_recorded = True

    with ExitStack() as stack:
        if trainer.is_global_zero:
            stack.enter_context(run.lock(is_new=is_new))
            stack.enter_context(run.discard_failed_start())
            logger = stack.enter_context(track_run(wandb, run, recorder.config))
            trainer.loggers += convert_to_list(logger)
            log.info("%s", parser.datamodule.data.format_summary())
            log.info("Training in %s, into %s", trainer.precision, run.path)
        with translate_trainer_errors(trainer, f"go on with `mien fit --resume {run.path}`"):
            trainer.fit(module, datamodule=parser.datamodule, ckpt_path=last_path)
        if trainer.is_global_zero and stock_callbacks.finalizes_weights(parser.callbacks):
            run.delete_results()
            module.model.save(run.best, include_frozen=False)
        # Broadcast, since other machines need not see the run directory.
        best: dict[str, Any] = read_checkpoint(run.best) if trainer.is_global_zero else {}
        best = trainer.strategy.broadcast(best | {"frozen": {}})
        best["frozen"] = module.model.get_frozen_weights()
        fields = {
            "seed": parser.config.seed_everything,
            "training_seconds": round(sum(epoch["seconds"] for epoch in recorder.epochs), 2),
            "precision": trainer.precision,
        }
        return _finalize_run(run, parser, Model.from_checkpoint(best, run.best), splits, fields)


def create_fit_trainer(parser: ConfigParser, recorder: EpochRecorder | None = None) -> Trainer:
    """Create the Trainer for `parser`. Without a `recorder`, this only checks the options.

    Args:
        parser: The parsed config.
        recorder: The callback that writes each epoch into the run directory.

    Returns:
        The Trainer, with mien's callbacks around the config's.

    Raises:
        MienError: If a trainer option is invalid.
    """
    options, recorder = parser.trainer_options, recorder or EpochRecorder(RunDirectory(Path()), {})
    for name in _POSITIVE_OPTIONS + _BATCH_LIMITS:
        check_option(options[name] != 0, f"trainer.{name}", "above 0", 0)
    if options["logger"] is False and stock_callbacks.needs_logger(parser.callbacks):
        options = options | {"logger": CSVLogger(recorder.run.path)}
    callbacks = map(stock_callbacks.adapt_callback, parser.callbacks)
    writer = BestCheckpointWriter(recorder.run, _is_fold(recorder.run, parser))
    options = options | {"callbacks": [writer, *callbacks, recorder]}
    trainer = create_trainer(options | {"default_root_dir": recorder.run.path})
    if isinstance(trainer.strategy, DDPStrategy) and not parser.model.automatic_optimization:
        # Each backward pass reaches only some parameters. No public setter exists.
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True
    return trainer


def _is_fold(run: RunDirectory, parser: ConfigParser) -> bool:
    return run.path.name == f"fold_{parser.config.data.get('fold')}"


def _build_model(parser: ConfigParser, config: dict[str, Any], trainer: Trainer) -> None:
    module, datamodule = parser.model, parser.datamodule
    path = resolve_checkpoint(Path(config["init_from"])) if config["init_from"] else None
    datamodule.data  # noqa: B018, so that bad data is reported before a bad checkpoint
    module.build(datamodule, Model.load(path) if path else None, path)
    record = replace(module.model.training_record, weight_hashes=hash_weight_sources(config))
    module.model = replace(module.model, training_record=record)
    if path and trainer.is_global_zero:
        new_classes = sorted({*datamodule.data.table.classes} - {*module.transferred_classes})
        log.info("Starting from %s; new classes: %s", path, ", ".join(new_classes) or "none")


def _restore_model(run: RunDirectory, parser: ConfigParser) -> None:
    """Give `parser` the model of last.ckpt, and a DataModule with that model's crops and split."""
    model = Model.from_checkpoint(checkpoint := read_checkpoint(path := run.last), path)
    fingerprint, expected = model.training_record.fingerprint, model.metadata.preprocessing
    source = replace(parser.datamodule.uncropped_source, cropper=model.cropper)
    data = restore_split(run.splits, source, fingerprint)
    parser.datamodule = datamodule = parser.datamodule.replace_data(source, data)
    epoch_count, limit = checkpoint["epoch"] + 1, parser.config.trainer.max_epochs
    if 0 < (limit or 0) < epoch_count:
        raise MienError(f"{path}: already has {epoch_count} epochs; trainer.max_epochs is {limit}")
    if datamodule.data.fingerprint != fingerprint:
        raise MienError(f"{source.table.source}: its images or labels have changed since {path}")
    if source.preprocessing != expected:
        raise MienError(f"{run.config}: has {source.preprocessing}, expected {expected}")
    framing = model.metadata.framing or measure_framing(datamodule)
    parser.model.set_model(replace(model, metadata=replace(model.metadata, framing=framing)))
    parser.model.restored_path = path


def _finalize_run(
    run: RunDirectory, parser: ConfigParser, model: Model, splits: Sequence[str], fields: Any
) -> dict[str, Any]:
    """Evaluate the best epoch on every rank, and fit its postprocessor to validation data."""
    trainer, datamodule = evaluation.create_evaluation_trainer(parser), parser.datamodule
    evaluator = create_evaluator(model).to(trainer.strategy.root_device)
    predict = partial(evaluation.predict_split, trainer, evaluator, datamodule)
    task, previous = evaluator.task, evaluator.postprocessor
    by_split = {"val": evaluator.calibrate(datamodule.data, lambda: predict("val"))}
    by_split |= {split: predict(split) for split in splits if split != "val"}
    launchers.destroy_process_group()
    if not trainer.is_global_zero:
        return {}
    options = parser.model.postprocessor_options
    evaluator.set_postprocessor(task.fit_postprocessor(by_split["val"], **options))
    if evaluator.postprocessor != previous:
        # Any stored predictions are this epoch's too, under its earlier postprocessor.
        by_split = run.read_predictions() | by_split
        run.delete_results()
    evaluator.model.save(run.best, is_fold=_is_fold(run, parser))
    (run.path / FROZEN_CHECKPOINT_NAME).unlink(missing_ok=True)
    for split, predictions in by_split.items():
        by_split[split] = task.apply_postprocessors(predictions, {"": evaluator.postprocessor})
    return evaluation.record_results(run, evaluator, datamodule.data, by_split, fields)


def _fit_subprocess(run: RunDirectory, parser: ConfigParser, wandb: WandbOptions) -> dict[str, Any]:
    """Lightning starts ranks by running the program again, so DDP gets a program of its own."""
    config, is_resumed = parser.to_dict(), parser.source == run.config
    user_imports = imports.list_user_imports(config)
    if any(path.startswith("__main__") for path in user_imports):
        expected = "your classes in an importable module, or relaunch=True"
        raise MienError(f"several devices need {expected}")
    command = [sys.executable, "-m", "mien", "fit", f"--resume={run.path}"]
    command += [f"--allow_import={path}" for path in user_imports]
    command += parser.arguments if is_resumed else []
    command += [f"--wandb={wandb.mode}"] if wandb.mode else []
    command += ["--wandb_pictures"] if wandb.log_images else []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    with run.discard_failed_start():
        with run.lock():
            if not is_resumed:
                run.write_config(config)
            if wandb.mode and not run.wandb.exists():
                write_json(run.wandb, wandb.create_identity(run))
        if subprocess.run(command, stdout=subprocess.DEVNULL, env=environment).returncode:
            raise MienError(f"{run.path}: its training stopped, for the reason given above")
    return run.read_results() | {"run_directory": run.path}
