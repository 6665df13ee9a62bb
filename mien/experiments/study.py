"""Running a study: every variant, sweep and ensemble on the same samples, into one table."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

from mien.errors import MienError, check_option
from mien.experiments.comparison import load_compared_model
from mien.experiments.crossval import Experiment
from mien.experiments.ensemble import write_ensemble
from mien.experiments.jobs import JobRunner
from mien.experiments.study_file import Study, replace_values
from mien.runs.comparison import Contrasts, compare_models
from mien.runs.directory import RunDirectory
from mien.runs.study_summary import write_study_summary
from mien.serialization.config_file import Config
from mien.serialization.json_file import write_json
from mien.serialization.migrations import RUN_FORMAT

Seeds = list[Experiment]  # one model, once for each seed
RunsByName = dict[str, list[RunDirectory]]


class StudyRunner:
    """Creating it checks every setting and split, and writes nothing.

    Args:
        study: The study file's content.
        runner: Runs the jobs, in the study's directory.
        arguments: Overrides for every variant.
        patterns: Glob patterns for the models to train; none selects all.
    """

    def __init__(
        self, study: Study, runner: JobRunner, arguments: Sequence[str], patterns: Sequence[str]
    ) -> None:
        self.study, self.runner, path = study, runner, runner.directory
        self.directory = RunDirectory(path)
        if not any([*path.glob("*/seed_*"), *path.glob("*/*/seed_*")]):
            self.directory.check_empty()
        stored_path = Path(self.directory.read_results().get("study", study.path))
        if stored_path.name != study.path.name:
            raise MienError(f"{path}: holds the study {stored_path}; choose another --run_dir")
        self.selected_names = _select_models(study, patterns)
        self.models: dict[str, Seeds] = {}
        for name, config in study.variants.items():
            config = runner.resolve_config(config, f"{study.path}: variant '{name}'", arguments)
            self.models[name] = self._plan_seeds(name, config)
        self.sweep_points = {name: self._plan_sweep(name, arguments) for name in study.sweeps}
        first, *others = self._list_experiments(*study.variants, *study.sweeps)
        for other in others:
            if other.held_out_hashes != first.held_out_hashes:
                raise MienError(
                    f"{study.path}: '{other.variant}' holds out other samples than "
                    f"'{first.variant}'; all models of a study need the same split"
                )
        self.splits, self.task = tuple(first.held_out_hashes), first.task
        self.metric, metrics = study.metric or self.task.primary_metric, self.task.metrics
        expected = f"one of {', '.join(metrics)}"
        check_option(self.metric in metrics, f"{study.path}: metric", expected, self.metric)
        for name, members in study.ensembles.items():
            self._check_ensemble(f"{study.path}: ensemble '{name}'", members)

    def _plan_seeds(self, name: str, config: Config) -> Seeds:
        experiments = []
        for seed in self.study.seeds:
            seeded = config | {"seed_everything": (config["seed_everything"] + seed) % 2**32}
            experiments.append(Experiment(self._get_run(name, seed), seeded, self.runner, name))
        return experiments

    def _get_run(self, name: str, seed: int) -> RunDirectory:
        return RunDirectory(self.directory.path / name / f"seed_{seed}")

    def _plan_sweep(self, name: str, arguments: Sequence[str]) -> dict[str, tuple[Config, Seeds]]:
        sweep, source = self.study.sweeps[name], f"{self.study.path}: sweep '{name}'"
        base_config, points = self.runner.resolve_config(sweep.config, source, arguments), {}
        for values in sweep.points:
            label = "_".join(re.sub(r"[^\w.+-]+", "-", str(v)).strip("-.") for v in values.values())
            if not label or label in points:
                raise MienError(f"{source}: {values} is empty, or is there twice")
            config = self.runner.resolve_config(replace_values(base_config, values, source), source)
            points[label] = values, self._plan_seeds(f"{name}/{label}", config)
        return points

    def _list_experiments(self, *names: str) -> list[Experiment]:
        """Return every seed of each variant, and of every point of each sweep."""
        experiments = []
        for name in names:
            if points := self.sweep_points.get(name):
                experiments += [item for _, seeds in points.values() for item in seeds]
            else:
                experiments += self.models[name]
        return experiments

    def _check_ensemble(self, source: str, members: list[str]) -> None:
        if not self.task.supports_ensembles:
            raise MienError(f"{source}: {self.task.name} outputs cannot be averaged")
        first, *others = self._list_experiments(*members)
        for other in others:
            if other.fingerprints != first.fingerprints:
                reason = f"trains on other samples than '{first.variant}'"
                raise MienError(f"{source}: '{other.variant}' {reason}")

    def run(self) -> dict[str, Any]:
        """Run what is missing. Only a sweep's best point is tested.

        Returns:
            The content of results.json; empty if no model has finished.
        """
        with self.directory.lock():
            selected_sweeps = [name for name in self.sweep_points if name in self.selected_names]
            self._train_experiments(self._list_experiments(*selected_sweeps), ("val",))
            sweeps = {name: self._rank_sweep(name) for name in self.sweep_points}
            selected = [seeds for name, seeds in self.models.items() if name in self.selected_names]
            self._train_experiments([item for seeds in selected for item in seeds], self.splits)
            finished = _select_finished(self.models, self.splits)
            for name, members in self.study.ensembles.items():
                if finished.keys() >= set(members):
                    finished[name] = self._write_ensembles(name, [finished[m] for m in members])
            if not finished:
                return {}
            results = {
                "format": RUN_FORMAT,
                "study": str(self.study.path),
                "seeds": self.study.seeds,
                "folders": self._list_run_paths(finished),
                "tables": [self._create_table(finished, split) for split in reversed(self.splits)],
                "sweeps": {name: table for name, table in sweeps.items() if table},
            }
            write_json(self.directory.results, results)
            write_study_summary(self.directory, results)
        return results

    def _list_run_paths(self, finished: RunsByName) -> dict[str, list[str]]:
        root, names = self.directory.path, filter(finished.__contains__, self.study.model_names)
        return {k: [run.path.relative_to(root).as_posix() for run in finished[k]] for k in names}

    def _train_experiments(self, experiments: list[Experiment], splits: tuple[str, ...]) -> None:
        jobs = [job for item in experiments for job in item.list_jobs(splits, keeps_last=False)]
        self.runner.run_jobs(jobs)
        for experiment in experiments:
            if not any(run.path in self.runner.failures for run in experiment.runs):
                experiment.pool_folds(splits)

    def _rank_sweep(self, name: str) -> dict[str, Any] | None:
        points, train_key = self.sweep_points[name], f"train_{self.task.primary_metric}"
        if not (runs := _select_finished({k: seeds for k, (_, seeds) in points.items()}, ("val",))):
            return None
        table = self._compare_models(runs, list(points), "val", {})
        for row in table["runs"]:
            row["settings"], seeds = points[row["name"]]
            if "not_run" in row:
                row["not_run"] = self._explain_missing(seeds)
                continue
            last_epochs = [curve[-1] for item in seeds for curve in item.run.read_curves()]
            if all(train_key in epoch for epoch in last_epochs):
                row[train_key] = fmean(float(epoch[train_key]) for epoch in last_epochs)

        def compute_rank(row: dict[str, Any]) -> list[float]:
            # A small validation set often ties, and AUC resolves finer differences.
            signs = {k: -1 if m.higher_is_better else 1 for k, m in self.task.metrics.items()}
            keys = [key for key in (self.metric, "auc") if key in row]
            return ["not_run" in row, *(signs[key] * (row[key]["value"] or 0) for key in keys)]

        table["runs"].sort(key=compute_rank)
        self.models[name] = points[table["runs"][0]["name"]][1]
        return table

    def _write_ensembles(self, name: str, members: list[list[RunDirectory]]) -> list[RunDirectory]:
        runs = [self._get_run(name, seed) for seed in self.study.seeds]
        for run, *parts in zip(runs, *members, strict=True):
            names = [Path(os.path.relpath(part.path, run.path)).as_posix() for part in parts]
            is_current = run.has_results(self.splits) and run.is_newer_than(parts)
            if is_current and run.read_config()["members"] == names:  # a sweep's best may change
                continue
            with run.lock():
                run.delete_results()
                # Copying every fold of every member for each ensemble would fill the disk.
                write_ensemble(parts, names, run, has_model=not parts[0].list_folds())
            self.runner.log_derived_run(run, name)
        return runs

    def _create_table(self, finished: RunsByName, split: str) -> dict[str, Any]:
        contrasts = self.study.contrasts if split == self.splits[-1] else {}
        if contrasts:
            contrasts = {k: terms for k, terms in contrasts.items() if finished.keys() >= {*terms}}
        table = self._compare_models(finished, self.study.model_names, split, contrasts)
        for row in table["runs"]:
            if "not_run" in row:
                names = self.study.ensembles.get(row["name"], [row["name"]])
                row["not_run"] = self._explain_missing(self._list_experiments(*names))
        return table

    def _compare_models(
        self, runs: RunsByName, names: list[str], split: str, contrasts: Contrasts | None
    ) -> dict[str, Any]:
        """Return a table with a row for each of `names`, including those without runs."""
        models = [load_compared_model(name, runs[name], split) for name in names if name in runs]
        table = compare_models(models, split, self.metric, contrasts)
        rows = {row["name"]: row for row in table["runs"]}
        return table | {"runs": [rows.get(name, {"name": name, "not_run": ""}) for name in names]}

    def _explain_missing(self, experiments: list[Experiment]) -> str:
        failures = (self.runner.failures.get(run.path) for item in experiments for run in item.runs)
        return next(filter(None, failures), "left out by --only")


def _select_finished(models: dict[str, Seeds], splits: Sequence[str]) -> RunsByName:
    runs = {name: [experiment.run for experiment in seeds] for name, seeds in models.items()}
    return {name: runs[name] for name in runs if all(run.has_results(splits) for run in runs[name])}


def _select_models(study: Study, patterns: Sequence[str]) -> set[str]:
    """Return the models that match `patterns`, with ensembles replaced by their members."""
    selected = set()
    for pattern in patterns or ["*"]:
        if not (matches := [name for name in study.model_names if fnmatchcase(name, pattern)]):
            raise MienError(f"--only {pattern}: {study.path} has {', '.join(study.model_names)}")
        selected |= {member for name in matches for member in study.ensembles.get(name, [name])}
    return selected
