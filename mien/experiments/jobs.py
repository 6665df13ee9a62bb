"""Training the runs of an experiment, in sequence or in parallel."""

import atexit
import gc
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mien.data.prepared import PreparedDataset
from mien.data.source import Memo, prepare_dataset
from mien.errors import Interrupted, MienError, check_option, format_error
from mien.io.images import set_pillow_pixel_limit
from mien.lightning_modules.model_factory import check_transfer_leakage
from mien.runs.directory import RunDirectory
from mien.runtime.hardware import select_job_gpus
from mien.runtime.processes import enable_log_messages, exit_with_parent
from mien.serialization.config_file import Config, merge_configs
from mien.serialization.model import Model
from mien.serialization.paths import resolve_checkpoint
from mien.tasks import Task
from mien.training import evaluation, fit, imports, launchers, trainers
from mien.training.config_parser import ConfigParser
from mien.training.tracking import WandbOptions, track_run

_RESUME_ADVICE = "finished runs are kept, and the same command goes on from them"
_worker_memo: Memo = {}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One run to train or resume, and to evaluate.

    Args:
        run: Its run directory.
        config: Its resolved settings.
        splits: The splits to evaluate.
        wandb: Its Weights & Biases options.
        keeps_last: Whether last.ckpt stays after the run has finished.
        user_imports: The user's code that a worker must import first.
    """

    run: RunDirectory
    config: Config
    splits: tuple[Any, ...]
    wandb: WandbOptions
    keeps_last: bool
    user_imports: list[str]


class JobRunner:
    """Resolves and runs the configs of one experiment, which share the data that is read.

    Args:
        directory: The experiment's directory.
        worker_count: The number of runs to train in parallel.
        wandb: Weights & Biases options.
    """

    def __init__(self, directory: Path, worker_count: int, wandb: WandbOptions) -> None:
        check_option(worker_count > 0, "--jobs", "at least 1", worker_count)
        if launchers.count_launched_ranks() > 1:
            raise MienError("start this command once, without torchrun or srun; use --jobs instead")
        if not RunDirectory(directory).wandb.exists():
            wandb.check(RunDirectory(directory))
        self.directory, self.worker_count, self.wandb = directory, worker_count, wandb
        self.failures: dict[Path, str] = {}  # the error message of each failed run
        self._memo: Memo = {}
        self._device_count = 1
        _freeze_imported_objects()

    def resolve_config(self, config: Config, source: str, arguments: Sequence[str] = ()) -> Config:
        """Return every setting of `config` with `arguments` applied, after checking them.

        Args:
            config: The settings.
            source: Their name in error messages.
            arguments: Overrides, as command-line arguments.

        Returns:
            A config with all defaults filled in.

        Raises:
            MienError: If a setting is invalid, or `data.fold` is set.
        """
        parser = ConfigParser(config, source, arguments)
        if parser.config.data.fold is not None:
            raise MienError("data.fold cannot be set here, as every fold is run")
        self._device_count = max(self._device_count, fit.create_fit_trainer(parser).world_size)
        return parser.to_dict()

    def prepare_folds(self, config: Config) -> tuple[Task[Any], list[PreparedDataset]]:
        """Return the task, and the dataset as each fold splits it; without folds, its one split.

        Args:
            config: Resolved settings.

        Returns:
            The task and the datasets, which configs with the same data settings share.

        Raises:
            MienError: If the data is invalid, or `init_from` was trained on held-out samples.
        """
        key = repr([config[name] for name in ("datamodule", "data", "init_from")])
        if key not in self._memo:
            datamodule = ConfigParser(config, self.directory, memo=self._memo).datamodule
            source, rules = datamodule.source, [datamodule.source.rule]
            if source.rule.folds:
                fold_count = source.rule.count_folds(source.table, source.grouping.ids)
                rules = [replace(source.rule, fold=index) for index in range(fold_count)]
            folds = [prepare_dataset(source, rule) for rule in rules]
            if config["init_from"]:
                model = Model.load(path := resolve_checkpoint(Path(config["init_from"])), mmap=True)
                for data in folds:
                    check_transfer_leakage(datamodule, data, model, path)
            self._memo[key] = datamodule.task, folds
        return self._memo[key]

    def run_jobs(self, jobs: Sequence[Job]) -> None:
        """Run all `jobs`, and add the errors of those that fail to `failures`.

        Args:
            jobs: The runs to train or evaluate.

        Raises:
            MienError: If a worker is killed; `Interrupted` for a stop.
        """
        if min(self.worker_count, len(jobs)) > 1:
            outcomes = self._run_parallel_jobs(jobs)
        else:
            outcomes = ((job, _run_job(job, sys.stderr.isatty(), self._memo)) for job in jobs)
        try:
            for count, (job, failure) in enumerate(outcomes, 1):
                log.info("[%d/%d] %s: %s", count, len(jobs), job.run.path, failure or "finished")
                if failure:
                    self.failures[job.run.path] = failure
        except (Interrupted, KeyboardInterrupt) as error:
            raise Interrupted(f"{self.directory}: interrupted; {_RESUME_ADVICE}") from error

    def _run_parallel_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, str | None]]:
        """Each worker imports torch once, and then runs one job after another."""
        count = min(self.worker_count, len(jobs))
        context = multiprocessing.get_context("spawn")  # a forked process cannot use CUDA
        gpu_queue = context.SimpleQueue()
        for index in range(count):
            gpu_queue.put(select_job_gpus(index, self._device_count))
        arguments = gpu_queue, max(1, torch.get_num_threads() // count)
        other_children = set(multiprocessing.active_children())
        with ProcessPoolExecutor(count, context, _initialize_worker, arguments) as pool:
            try:
                futures = {pool.submit(_run_job, job, False): job for job in jobs}
                for future in as_completed(futures):
                    yield futures[future], future.result()
            except BaseException as error:
                for worker in set(multiprocessing.active_children()) - other_children:
                    worker.kill()  # or the pool would first finish its queue
                if isinstance(error, BrokenExecutor):
                    reason = "a job was killed, perhaps for lack of memory"
                    raise MienError(f"{self.directory}: {reason}; {_RESUME_ADVICE}") from error
                raise

    def log_derived_run(self, run: RunDirectory, variant: str) -> None:
        """Log the results of pooled folds or an ensemble, if W&B is in use.

        Args:
            run: The finished run.
            variant: Its model's name in a study; otherwise empty.
        """
        options = self.wandb.assign_group(run, self.directory, variant)
        with track_run(options, run, run.read_config()):
            pass

    def check_failures(self) -> None:
        """Report the first of `failures`.

        Raises:
            MienError: If any job has failed.
        """
        for path, reason in self.failures.items():
            others = f" and {len(self.failures) - 1} more" if len(self.failures) > 1 else ""
            reason = reason.removeprefix(f"{path}: ")
            raise MienError(f"{path}{others} failed: {reason}. {_RESUME_ADVICE.capitalize()}")


@cache
def _freeze_imported_objects() -> None:
    """Exclude them from the garbage collection that follows each job."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules would report them as leaked


def _initialize_worker(gpu_queue: Any, thread_count: int) -> None:
    if gpus := gpu_queue.get():
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # for the ranks of a DDP job
    torch.set_num_threads(thread_count)
    enable_log_messages()
    set_pillow_pixel_limit()
    _freeze_imported_objects()
    exit_with_parent()  # an orphan would keep its run locked


@trainers.configure_process()
def _run_job(job: Job, show_progress: bool, memo: Memo = _worker_memo) -> str | None:
    """Return the error message if the job failed."""
    run, config = job.run, job.config
    if not show_progress:
        config = merge_configs(config, {"trainer": {"enable_progress_bar": False}})
    overrides = {"data.root": config["data"]["root"], "trainer.enable_progress_bar": show_progress}
    overrides["trainer.accelerator"] = config["trainer"]["accelerator"]
    options: Any = {"allow_import": job.user_imports, "wandb": job.wandb, "memo": memo}
    try:
        for path in job.user_imports:
            imports.import_user_code(path)
        if "val" not in run.read_results():
            parser = ConfigParser(config, run.path, memo=memo)
            fit.fit_run(run, parser, job.wandb, is_new=False, splits=job.splits)
        for split in job.splits:
            if not run.has_results([split]):
                evaluation.evaluate_checkpoint(run.best, overrides, split=split, **options)
        if not job.keeps_last:
            run.last.unlink(missing_ok=True)
    except Interrupted:
        raise
    except (MienError, OSError, torch.OutOfMemoryError) as error:
        return format_error(error)
    except Exception as error:  # such as CUDA's, which the next job may not have
        log.exception("%s: failed", run.path)
        return f"{type(error).__name__}, as traced above"
    finally:
        gc.collect()  # a Trainer has reference cycles, which hold the weights and optimizer state
    return None
