"""Classification metrics with each group left out, in one pass instead of one per group.

Macro metrics average over the classes that have samples in the split. A class that is never
predicted has precision 0. AUC is one-vs-rest.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np

from mien.metrics.intervals import Jackknife
from mien.metrics.predictions import ClassPredictions

MACRO_METRICS = {"macro_recall": "recall", "macro_precision": "precision", "macro_f1": "f1"}
PER_CLASS_METRICS = (*MACRO_METRICS.values(), "auc")


class ClassificationJackknife(Jackknife[ClassPredictions]):
    """Accuracy, macro recall, macro precision, macro F1 and AUC."""

    @np.errstate(invalid="ignore")
    def compute_values(self, predictions: ClassPredictions) -> dict[str, np.ndarray]:
        by_class = compute_per_class_metrics(predictions, self.group_ids)
        is_present = by_class["support"] > 0
        accuracy = by_class["true_positives"].sum(axis=1) / by_class["support"].sum(axis=1)
        return {"accuracy": accuracy} | {
            name: by_class[key].sum(axis=1, where=is_present) / is_present.sum(axis=1)
            for name, key in (MACRO_METRICS | {"auc": "auc"}).items()
        }

    @cached_property
    def _correct_fractions(self) -> np.ndarray:
        return np.mean([seed.y_pred == seed.y_true for seed in self.seeds], axis=0)

    @cached_property
    def _predicted_labels(self) -> np.ndarray:
        return np.array([np.array(seed.classes)[seed.y_pred] for seed in self.seeds])

    @classmethod
    def find_differences(cls, terms: Sequence[tuple[float, Self]], metric: str) -> np.ndarray:
        if metric in ("accuracy", "macro_recall"):
            weighted = [weight * model._correct_fractions for weight, model in terms]
            return np.abs(np.sum(weighted, axis=0)) > 1e-9
        if metric == "auc":
            return super().find_differences(terms, metric)
        # Precision and F1 also depend on which wrong class was predicted.
        labels = np.concatenate([model._predicted_labels for _, model in terms])
        return (labels != labels[0]).any(axis=0)

    def bound_variance(self, metric: str, variance: float) -> tuple[float, float]:
        """Add the binomial variance of a rare class whose samples happen to be all correct."""
        if metric not in MACRO_METRICS:
            return super().bound_variance(metric, variance)
        labels = self.seeds[0].get_column("label")
        actual = labels == np.unique(labels)[:, None]
        predicted = (self._predicted_labels == np.unique(labels)[:, None, None]).mean(axis=1)
        denominators = {"macro_precision": predicted, "macro_f1": (actual + predicted) / 2}
        successes = (actual @ self._correct_fractions) * self.sample_count / len(labels)
        trials = denominators.get(metric, actual).sum(axis=1) * self.sample_count / len(labels)
        rates, trials = (successes + 1) / (trials + 2), trials.clip(min=1)
        min_variance = np.mean(rates * (1 - rates) / trials) / len(trials)
        return max(variance, min_variance), len(trials) / np.mean(1 / trials)


@np.errstate(invalid="ignore")
def compute_per_class_metrics(
    predictions: ClassPredictions, group_ids: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute each class's metrics by subtracting each group's counts from the totals.

    Args:
        predictions: The labels and probabilities.
        group_ids: Each sample's group, numbered from 0.

    Returns:
        By name, arrays shaped (1 + groups, classes). Row 0 is for all samples.
    """

    def count_without_groups(mask: np.ndarray) -> np.ndarray:
        by_group = np.bincount(group_ids, mask)
        return np.r_[by_group.sum(), by_group.sum() - by_group]

    columns, y_pred = [], predictions.y_pred
    for index, scores in enumerate(predictions.outputs.T):
        is_positive, is_predicted = predictions.y_true == index, y_pred == index
        masks = (is_positive, ~is_positive, is_predicted, is_positive & is_predicted)
        pair_counts = _count_concordant_pairs(scores, is_positive, group_ids)
        columns.append([*map(count_without_groups, masks), pair_counts])
    support, negatives, predicted, true_positives, concordant = np.transpose(columns, (1, 2, 0))
    return {
        "support": support,
        "true_positives": true_positives,
        "recall": true_positives / support,
        "precision": true_positives / predicted.clip(min=1),
        "f1": 2 * true_positives / (support + predicted),
        "auc": concordant / (support * negatives),
    }


def compute_auc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Return the AUC of `scores`, or None without both positive and negative samples.

    Args:
        scores: A score per sample, which should be higher for positives.
        is_positive: A mask of the positive samples.

    Returns:
        The fraction of concordant pairs, in which ties count half.
    """
    concordant_count = _count_concordant_pairs(scores, is_positive, np.zeros(len(scores), int))[0]
    pair_count = is_positive.sum() * (~is_positive).sum()
    return float(concordant_count / pair_count) if pair_count else None


def _count_concordant_pairs(
    scores: np.ndarray, is_positive: np.ndarray, group_ids: np.ndarray
) -> np.ndarray:
    """Count the pairs in which a positive outranks a negative, in all and without each group."""

    def count_lower(keys: np.ndarray, mask: np.ndarray) -> np.ndarray:  # ties count half
        ordered = np.sort(keys[mask])
        return (ordered.searchsorted(keys, "left") + ordered.searchsorted(keys, "right")) / 2

    ranks = np.unique(scores, return_inverse=True)[1]
    negatives_below = count_lower(ranks, ~is_positive)
    positives_above = is_positive.sum() - count_lower(ranks, is_positive)
    # A pair within one group is in both of its samples' counts, but is removed only once.
    offsets = group_ids * len(ranks)
    in_earlier_groups = np.sort(offsets[~is_positive]).searchsorted(offsets)
    within_group = count_lower(offsets + ranks, ~is_positive) - in_earlier_groups
    by_sample = np.where(is_positive, negatives_below - within_group, positives_above)
    total = negatives_below[is_positive].sum()
    return np.r_[total, total - np.bincount(group_ids, by_sample)]
