"""From run directories to the models that `compare` tests against each other."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mien.errors import MienError
from mien.runs.comparison import ComparedModel, compare_models
from mien.runs.directory import RunDirectory
from mien.runs.tables import format_conditions
from mien.serialization.config_file import remove_placement_keys
from mien.tasks import TASKS


def compare_runs(paths: Sequence[Path], split: str | None, metric: str | None) -> dict[str, Any]:
    """Compare finished runs. Those that differ only in their seed count as one model.

    Args:
        paths: Run directories, or a study's directories of seeds.
        split: The split; by default test if every run was evaluated on it, and otherwise val.
        metric: The metric of the verdicts; by default the task's primary one.

    Returns:
        The result of `compare_models`.
    """
    groups = _group_seeds(paths)
    results = [run.read_finished_results() for runs in groups.values() for run in runs]
    split = split or ("test" if all("test" in result for result in results) else "val")
    models = [load_compared_model(name, runs, split) for name, runs in groups.items()]
    return compare_models(models, split, metric)


def load_compared_model(name: str, runs: Sequence[RunDirectory], split: str) -> ComparedModel:
    """Read the predictions of one model.

    Args:
        name: The model's name in tables.
        runs: Its runs, one for each seed.
        split: `val` or `test`.

    Returns:
        The input of `compare_models`.

    Raises:
        MienError: If a run has not been evaluated on `split`.
    """
    results, seeds = [run.read_finished_results() for run in runs], []
    for run in runs:
        if split not in (by_split := run.read_predictions()):
            command = "test" if split == "test" else "validate"
            raise MienError(f"{run.path}: has no {split} scores; run `mien {command}` on it")
        seeds.append(by_split[split])
    checksums = frozenset(filter(None, (result[split].get("pictures") for result in results)))
    conditions = format_conditions(results[0], split)
    return ComparedModel(name, conditions, seeds, checksums, TASKS[results[0]["task"]])


def _group_seeds(paths: Sequence[Path]) -> dict[str, list[RunDirectory]]:
    separate: dict[str, list[RunDirectory]] = {}
    for path in paths:
        if any(path.resolve() == Path(name).resolve() for name in separate):
            raise MienError(f"{path}: is given twice")
        separate[str(path)] = list(map(RunDirectory, _list_seed_directories(path)))
    grouped: dict[str, list[RunDirectory]] = {}
    for name, runs in separate.items():
        key = next((key for key in grouped if _differ_only_in_seed(grouped[key] + runs)), name)
        grouped[key] = grouped.get(key, []) + runs
    return grouped if len(grouped) > 1 else separate


def _list_seed_directories(path: Path) -> list[Path]:
    if any(path.glob("*/seed_*")):  # a sweep stands for its best point
        study = RunDirectory(path.resolve().parent)
        if best := study.read_results().get("folders", {}).get(path.resolve().name):
            return [study.path / name for name in best]
    return sorted(path.glob("seed_*")) or [path]


def _differ_only_in_seed(runs: list[RunDirectory]) -> bool:
    configs = [remove_placement_keys(run.read_config()) for run in runs]
    seeds = {config.pop("seed_everything", None) for config in configs}
    fingerprints = [run.read_finished_results()["fingerprint"] for run in runs]
    is_same = all(items.count(items[0]) == len(runs) for items in (configs, fingerprints))
    return is_same and len(seeds) == len(runs)
