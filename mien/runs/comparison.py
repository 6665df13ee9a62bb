"""Comparing models on the same samples: intervals, paired tests and a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mien.errors import MienError, check_option
from mien.metrics import intervals
from mien.metrics.intervals import SIGNIFICANCE_LEVEL, Interval, Jackknife, convert_to_json
from mien.metrics.predictions import Predictions
from mien.tasks import CLASSIFICATION, Task
from mien.tasks.base import Metric

Contrasts = dict[str, dict[str, float]]  # by title, a weight for each of some models


@dataclass(frozen=True)
class ComparedModel:
    """One row of a comparison.

    Args:
        name: The row's name.
        conditions: The protocol, split and grouping, as text.
        seeds: The predictions of one run per training seed.
        image_checksums: The checksums of the evaluated images, where the runs store them.
        task: The runs' task.
    """

    name: str
    conditions: str
    seeds: Sequence[Predictions]
    image_checksums: frozenset[str] = frozenset()
    task: Task[Any] = CLASSIFICATION


def compare_models(
    models: Sequence[ComparedModel],
    split: str,
    metric: str | None = None,
    contrasts: Contrasts | None = None,
) -> dict[str, Any]:
    """Compute each model's intervals, and paired tests with Holm's correction.

    Args:
        models: The models, all of one task.
        split: The split that their predictions are for.
        metric: The metric of the verdicts; by default the task's primary one.
        contrasts: The weighted sums to test; by default each model against the first.

    Returns:
        The comparison, as `compare --json` prints it.

    Raises:
        MienError: If the models were evaluated on different samples, or `metric` is unknown.
    """
    task = models[0].task
    metric = metric or task.primary_metric
    check_option(metric in task.metrics, "--metric", f"one of {', '.join(task.metrics)}", metric)
    jackknives = _pair_models(models, split)
    first, *others = jackknives
    if contrasts is None:
        contrasts = {f"{name} against {first}": {name: 1, first: -1} for name in others}
    tests: list[dict[str, Any]] = [{"name": title} for title in contrasts]
    terms = [
        [(weight, jackknives[name]) for name, weight in weights.items()]
        for weights in contrasts.values()
    ]
    for name, definition in task.metrics.items():
        span = float(np.ptp(definition.value_range))
        outcomes = [intervals.run_paired_test(term, name, span) for term in terms]
        corrected = intervals.apply_holm_correction(np.array([p_value for _, p_value in outcomes]))
        for test, (interval, p_value), p_corrected in zip(tests, outcomes, corrected, strict=True):
            test[name] = _format_estimate(interval, p=p_value, p_corrected=p_corrected)
    for test, term, weights in zip(tests, terms, contrasts.values(), strict=True):
        p_corrected = test[metric]["p_corrected"]
        test["significant"] = p_corrected is not None and p_corrected < SIGNIFICANCE_LEVEL
        min_p_value = intervals.compute_min_p_value(term, metric)
        verdict = _format_verdict(test, metric, task.metrics[metric], len(tests), min_p_value)
        unrepeated = [name for name in weights if len(jackknives[name].seeds) == 1]
        test["verdict"] = f"{verdict} {_format_seed_note(unrepeated, len(weights))}"
    runs = []
    for model in models:
        jackknife = jackknives[model.name]
        row = {name: _format_estimate(jackknife.compute_interval(name)) for name in task.metrics}
        fields = {"name": model.name, "seeds": len(model.seeds), "conditions": model.conditions}
        runs.append(fields | row)
    header = {"task": task.name, "split": split, "metric": metric}
    sizes = {"n": len(jackknives[first].group_ids), "groups": jackknives[first].group_count}
    return header | sizes | {"runs": runs, "comparisons": tests}


def _pair_models(models: Sequence[ComparedModel], split: str) -> dict[str, Jackknife[Any]]:
    by_name: dict[str, list[Predictions]] = {}
    task = models[0].task
    checksums, keys = set[str](), set[tuple[tuple[str, str], ...]]()
    for model in models:
        seeds = by_name[model.name] = [seed.sort_by_id() for seed in model.seeds]
        checksums |= model.image_checksums
        keys |= {tuple((sample.id, sample.label) for sample in seed.samples) for seed in seeds}
        check_option(model.task is task, f"{model.name}: task", task.name, model.task.name)
        if len(checksums) > 1 or len(keys) > 1:
            difference = "images" if len(checksums) > 1 else "samples or labels"
            raise MienError(
                f"{model.name} and {models[0].name} were scored on different {split} {difference}, "
                "so they cannot be paired"
            )
    # If any run knows the subjects, its grouping holds for all of them.
    group_ids = min((seed.group_ids for seeds in by_name.values() for seed in seeds), key=np.max)
    return {name: task.jackknife_type(seeds, group_ids) for name, seeds in by_name.items()}


def _format_estimate(interval: Interval, **values: float) -> dict[str, float | None]:
    return {key: convert_to_json(value) for key, value in (interval._asdict() | values).items()}


def _format_verdict(
    test: dict[str, Any], metric: str, definition: Metric, test_count: int, min_p_value: float
) -> str:
    estimate, label = test[metric], definition.label
    if estimate["p"] is None:
        return f"{test['name']}: too few groups or classes to test a difference in {label}."
    scale, spec, unit = (100, "+z.1f", "points of") if definition.is_rate else (1, "+z.3g", "in")
    value, low, high = (format(scale * estimate[key], spec) for key in Interval._fields)
    p_value = estimate["p_corrected"]
    p_text = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    if test_count > 1:
        p_text += f", corrected for {test_count} comparisons"
    verdict = (
        f"{test['name']}: {value} {unit} {label} (95% interval {low} to {high}), which is "
        f"{'' if test['significant'] else 'not '}statistically significant ({p_text})."
    )
    if min_p_value >= SIGNIFICANCE_LEVEL and estimate["value"]:
        verdict += " They differ in too few groups to rule out chance."
    return verdict


def _format_seed_note(unrepeated: list[str], model_count: int) -> str:
    if not unrepeated:
        return "This includes the variance between seeds."
    names = "each" if len(unrepeated) == model_count else " and ".join(unrepeated)
    return f"With one seed for {names}, the variance between seeds is not included."
