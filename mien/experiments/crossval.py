"""Cross-validation: a run for each fold, and their pooled predictions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mien.data.prepared import sum_digests
from mien.errors import MienError, check_option
from mien.experiments.ensemble import merge_run_metadata, write_derived_run
from mien.experiments.jobs import Job, JobRunner
from mien.io.cache import hash_content
from mien.runs.directory import EVALUATED_SPLITS, RunDirectory, create_run_path
from mien.serialization.checkpoint_file import read_checkpoint
from mien.serialization.config_file import Config, merge_configs, remove_placement_keys
from mien.serialization.transfer import hash_weight_sources
from mien.training.config_parser import ConfigParser, ConfigSource, expand_user, load_config
from mien.training.imports import list_user_imports
from mien.training.overrides import Overrides, convert_to_arguments
from mien.training.tracking import NO_TRACKING, WandbOptions
from mien.training.trainers import configure_process

_DEFAULT_FOLD_COUNT = 5


@configure_process()
def cross_validate(
    config: ConfigSource,
    overrides: Overrides = None,
    run_directory: str | Path | None = None,
    *,
    jobs: int = 1,
    wandb: WandbOptions = NO_TRACKING,
) -> dict[str, Any]:
    """Train a run for each fold and pool their predictions, as `mien crossval` does.

    Args:
        config: As for `train_model`.
        overrides: Settings by dotted key. `data.folds` is 5 unless this or `config` sets it.
        run_directory: A new directory, or that of an unfinished call with the same settings.
        jobs: The number of folds to train in parallel.
        wandb: Weights & Biases options.

    Returns:
        The pooled results.json, and the path under `run_directory`.

    Raises:
        MienError: For any bad input, or if a fold fails. Finished folds are kept.
    """
    settings, source, name = load_config(config)
    if settings.get("data", {}).get("folds") is None:
        settings = merge_configs(settings, {"data": {"folds": _DEFAULT_FOLD_COUNT}})
    run = RunDirectory(expand_user(run_directory or create_run_path(name)))
    runner = JobRunner(run.path, jobs, wandb)
    arguments = convert_to_arguments(overrides)
    settings = runner.resolve_config({"module": None} | settings, source, arguments)
    check_option(settings["data"]["folds"] is not None, "--folds", "a number or groups", "null")
    experiment = Experiment(run, settings, runner)
    with run.lock():
        runner.run_jobs(experiment.list_jobs(EVALUATED_SPLITS, keeps_last=True))
    runner.check_failures()
    experiment.pool_folds(EVALUATED_SPLITS)
    return run.read_results() | {"run_directory": run.path}


@dataclass
class Experiment:
    """One config, on its folds or its single split. Creating it checks it, and writes nothing.

    Args:
        run: Its directory.
        config: Its resolved settings.
        runner: Runs its jobs.
        variant: Its name in a study.
    """

    run: RunDirectory
    config: Config
    runner: JobRunner
    variant: str = ""

    def __post_init__(self) -> None:
        self.task, folds = self.runner.prepare_folds(self.config)
        self.has_folds = self.config["data"]["folds"] is not None
        self.fingerprints = [data.fingerprint for data in folds]
        self.held_out_hashes = {
            split: hash_content([[item.id for item in data.get_samples(split)] for data in folds])
            for split in EVALUATED_SPLITS
            if split in folds[0].splits
        }
        fold_runs = list(map(self.run.get_fold, range(len(folds))))
        self.runs = fold_runs if self.has_folds else [self.run]
        self._check_stored_configs()
        self._check_stored_inputs()

    def _check_stored_configs(self) -> None:
        started_folds = self.run.list_folds()
        if self.has_folds and not started_folds:
            self.run.check_empty()
        for run in (self.run, *started_folds):
            # A run with no usable epoch has nothing to lose, so its settings may be corrected.
            if not (run.best.exists() and (stored := run.read_config())):
                continue
            _check_same_settings(run, stored, self.config)
            if remove_placement_keys(self.config).keys() - remove_placement_keys(stored).keys():
                # It ran at the default of any newer setting. Its class paths have been compared
                # with this command's, except for these two.
                placement = {"trainer": {"strategy": "auto", "accelerator": "auto"}}
                parser = ConfigParser(merge_configs(stored, placement), run.config)
                _check_same_settings(run, parser.to_dict(), self.config)

    def _check_stored_inputs(self) -> None:
        is_started = any(run.path.exists() for run in self.runs)
        hashes = hash_weight_sources(self.config) if is_started else []
        for run, fingerprint in zip(self.runs, self.fingerprints, strict=True):
            stored = run.read_results()
            if (hashes or not stored) and run.best.exists():
                stored = read_checkpoint(run.best, mmap=True)
            if hashes and stored.get("origin", hashes) != hashes:
                raise MienError(
                    f"{run.path}: started from other weights than init_from, model.weights or "
                    "data.detector now holds; choose another --run_dir"
                )
            if stored.get("fingerprint", fingerprint) != fingerprint:
                raise MienError(
                    f"{self.config['data']['root']}: its images or labels have changed since "
                    f"{run.path}; choose another --run_dir"
                )

    def list_jobs(self, splits: tuple[str, ...], *, keeps_last: bool) -> list[Job]:
        """Return a job for each run that has not been evaluated on all of `splits`.

        Args:
            splits: The splits to evaluate.
            keeps_last: Whether last.ckpt stays after a run has finished.

        Returns:
            The jobs, in fold order.
        """
        jobs, user_imports = [], list_user_imports(self.config)
        for index, run in enumerate(self.runs):
            if not run.has_results(splits):
                fold = {"data": {"fold": index}} if self.has_folds else {}
                config = merge_configs(self.config, fold)
                wandb = self.runner.wandb.assign_group(run, self.runner.directory, self.variant)
                jobs.append(Job(run, config, splits, wandb, keeps_last, user_imports))
        return jobs

    def pool_folds(self, splits: tuple[str, ...]) -> None:
        """Write the pooled run of the finished folds, unless there are none or it is up to date.

        Args:
            splits: The splits to pool, on which every fold has been evaluated.
        """
        run, folds = self.run, self.runs
        if not self.has_folds or (run.has_results(splits) and run.is_newer_than(folds)):
            return
        results = [fold.read_results() for fold in folds]
        predictions = [fold.read_predictions() for fold in folds]
        repeat_count = self.config["data"]["repeats"]
        run_metadata = merge_run_metadata(results, splits) | {
            "fingerprint": self.fingerprints[0] | {"split": hash_content(self.fingerprints)},
            "seed": self.config["seed_everything"],
            "folds": len(folds) // repeat_count,
            "repeats": repeat_count,
        }
        by_split = {}
        for split in splits:
            checksum = sum_digests(int(result[split]["pictures"], 16) for result in results)
            run_metadata[split] = run_metadata[split] | {"pictures": checksum}
            by_split[split] = self.task.predictions_type.pool_folds([p[split] for p in predictions])
        with run.lock():
            run.delete_results()
            has_model = self.task.supports_ensembles
            write_derived_run(run, folds, self.config, run_metadata, by_split, has_model)
        self.runner.log_derived_run(run, self.variant)


def _check_same_settings(run: RunDirectory, stored: Config, config: Config) -> None:
    current = remove_placement_keys(config)
    for key, value in remove_placement_keys(stored).items():
        is_replaced = value is None and any(name.startswith(f"{key}.") for name in current)
        if key != "data.fold" and (current.get(key) != value or is_replaced):
            raise MienError(
                f"{run.path}: was run with {key} {value}, not {current.get(key, 'this one')}; "
                "repeat the earlier settings, delete that run, or choose another --run_dir"
            )
