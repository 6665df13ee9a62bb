"""Coverage of mien's 95% intervals and type I error of its paired test, on synthetic predictions.

The true class's logit has a group effect that all models share, a group-by-model interaction and a
seed effect. The two models are equally accurate, so every significant result is a false alarm.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from scipy.special import softmax
from scipy.stats import binomtest

from mien.metrics.predictions import ClassPredictions, ScoredSample
from mien.runs.comparison import ComparedModel, compare_models
from mien.tasks import CLASSIFICATION

CLASSES = ["a", "b", "c", "d"]
METRICS = list(CLASSIFICATION.metrics)
MEAN_MARGIN, GROUP_STD, INTERACTION_STD, SEED_STD = 1.5, 0.6, 0.3, 0.2  # in logits


@dataclass(frozen=True)
class Scenario:
    """The parameters of a simulated test set."""

    group_count: int
    size: int  # the median number of samples per group
    unequal: bool = False  # whether group sizes are log-normal, with a geometric std of about 2
    seeds: int = 1  # the number of runs per model
    minority_fraction: float = 0.1  # the prior probability of the last class


class SimulationResult(NamedTuple):
    """Rates over all trials, by metric."""

    coverage: dict[str, float]
    false_alarms: dict[str, float]
    naive_coverage: float  # of the Wilson interval for accuracy, which assumes independent samples


def sample_models(scenario: Scenario, rng: np.random.Generator) -> list[ComparedModel]:
    """Draw a test set, and the predictions of two models on it."""
    sizes = scenario.size * rng.lognormal(0, 0.7 * scenario.unequal, scenario.group_count)
    group_ids = np.arange(scenario.group_count).repeat(np.ceil(sizes).astype(int))
    priors = [0.5 - scenario.minority_fraction, 0.3, 0.2, scenario.minority_fraction]
    y_true = rng.choice(len(CLASSES), len(group_ids), p=priors)
    samples = [
        ScoredSample(str(index), str(group_ids[index]), CLASSES[label])
        for index, label in enumerate(y_true)
    ]
    group_margins = rng.normal(MEAN_MARGIN, GROUP_STD, scenario.group_count)
    shared_noise = rng.normal(0, 0.8, (len(group_ids), len(CLASSES)))

    def sample_predictions(margins: np.ndarray) -> ClassPredictions:
        margins = margins + rng.normal(0, SEED_STD * (scenario.seeds > 1))
        logits = shared_noise + rng.normal(0, 0.6, shared_noise.shape)
        logits[np.arange(len(y_true)), y_true] += margins[group_ids]
        return ClassPredictions(CLASSES, samples, softmax(logits, axis=1))

    model_margins = {name: rng.normal(group_margins, INTERACTION_STD) for name in "AB"}
    return [
        ComparedModel(name, "", [sample_predictions(margins) for _ in range(scenario.seeds)])
        for name, margins in model_margins.items()
    ]


def estimate_population_metrics(
    scenario: Scenario, draw_count: int, rng: np.random.Generator
) -> dict[str, float]:
    """Average the metrics over `draw_count` test sets of 1,000 independent samples."""
    population = replace(scenario, group_count=1000, size=1, unequal=False)
    scores = [
        CLASSIFICATION.compute_scores(cast(ClassPredictions, predictions))
        for _ in range(draw_count)
        for model in sample_models(population, rng)
        for predictions in model.seeds
    ]
    return {name: float(np.mean([row[name] for row in scores])) for name in METRICS}


def simulate(scenario: Scenario, trials: int) -> SimulationResult:
    """Compare two models on each of `trials` test sets."""
    rng = np.random.default_rng(0)
    expected = estimate_population_metrics(scenario, trials // 4, rng)
    is_covered, is_significant, is_covered_by_wilson = [], [], []
    for _ in range(trials):
        comparison = compare_models(sample_models(scenario, rng), "test", "accuracy")
        run, test = comparison["runs"][0], comparison["comparisons"][0]
        is_covered.append(
            [run[name]["low"] <= expected[name] <= run[name]["high"] for name in METRICS]
        )
        is_significant.append([test[name]["p"] < 0.05 for name in METRICS])
        correct_count = round(run["accuracy"]["value"] * comparison["n"])
        low, high = binomtest(correct_count, comparison["n"]).proportion_ci(method="wilson")
        is_covered_by_wilson.append(low <= expected["accuracy"] <= high)
    coverage, false_alarms = (
        dict(zip(METRICS, np.mean(flags, axis=0).tolist(), strict=True))
        for flags in (is_covered, is_significant)
    )
    return SimulationResult(coverage, false_alarms, float(np.mean(is_covered_by_wilson)))


def main() -> None:
    for scenario in (
        Scenario(5, 40),
        Scenario(5, 40, unequal=True),
        Scenario(7, 40),
        Scenario(10, 20),
        Scenario(10, 20, unequal=True),
        Scenario(10, 20, seeds=3),
        Scenario(300, 1),
        Scenario(300, 1, seeds=3),
        Scenario(300, 1, minority_fraction=0.02),
    ):
        coverage, false_alarms, naive_coverage = simulate(scenario, trials=2000)
        print(scenario, f"naive coverage {naive_coverage:.1%}")
        for name in METRICS:
            print(f"  {name:16} covers {coverage[name]:.1%}, false alarms {false_alarms[name]:.1%}")


if __name__ == "__main__":
    main()
