"""Confidence intervals and paired tests, against scikit-learn, SciPy and seeded simulations."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from benchmarks.coverage import Scenario, simulate
from mien.errors import MienError
from mien.metrics.classification import ClassificationJackknife
from mien.metrics.intervals import apply_holm_correction
from mien.metrics.predictions import ClassPredictions, ScoredSample
from mien.runs.comparison import ComparedModel, compare_models
from mien.tasks import CLASSIFICATION


def create_samples(y_true):
    return [ScoredSample(str(index), "", "abc"[label]) for index, label in enumerate(y_true)]


def create_predictions(is_correct, groups=None):
    """Return predictions for two alternating classes, correct where `is_correct` is true."""
    y_true = np.arange(len(is_correct)) % 2
    y_pred = np.where(is_correct, y_true, 1 - y_true)
    groups = [""] * len(is_correct) if groups is None else groups
    samples = [
        ScoredSample(str(index), str(groups[index]), "ab"[label])
        for index, label in enumerate(y_true)
    ]
    return ClassPredictions(["a", "b"], samples, np.eye(2)[y_pred] * 0.6 + 0.2)


def compute_interval(predictions, metric="accuracy"):
    return CLASSIFICATION.compute_metrics(predictions)["intervals"][metric]


def compare_pair(seeds_a, seeds_b):
    models = [ComparedModel("A", "", seeds_a), ComparedModel("B", "", seeds_b)]
    return compare_models(models, "test", "accuracy")["comparisons"][0]


@pytest.mark.parametrize("seed", range(8))
def test_jackknife_matches_scikit_learn_on_remaining_groups(seed):
    rng = np.random.default_rng(seed)
    labels, group_ids = rng.integers(3, size=90), np.arange(90) % 6
    probabilities = rng.multinomial(8, [1 / 3] * 3, size=90) / 8  # with many ties
    predictions = ClassPredictions(list("abc"), create_samples(labels), probabilities)
    values_by_metric = ClassificationJackknife([predictions], group_ids).values
    for excluded_group in range(-1, 6):
        mask = group_ids != excluded_group
        y_true, y_pred = labels[mask], probabilities[mask].argmax(axis=1)
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(
            y_true, y_pred, average="macro"
        )
        auc = metrics.roc_auc_score(y_true, probabilities[mask], multi_class="ovr")
        expected = [metrics.accuracy_score(y_true, y_pred), recall, precision, f1, auc]
        actual = [values[0, excluded_group + 1] for values in values_by_metric.values()]
        assert actual == pytest.approx(expected)


def test_ungrouped_interval_matches_wilson_interval():
    expected = stats.binomtest(700, 1000).proportion_ci(method="wilson")
    actual = compute_interval(create_predictions(np.arange(1000) < 700))
    assert actual == pytest.approx(expected, rel=2e-4)


def test_interval_width_is_independent_of_group_size():
    def compute_width(group_size):
        accuracies = (0.3, 0.5, 0.7, 0.9, 1)
        masks = [np.arange(group_size) < accuracy * group_size for accuracy in accuracies]
        groups = np.arange(5).repeat(group_size)
        low, high = compute_interval(create_predictions(np.concatenate(masks), groups))
        return high - low

    assert compute_width(1000) == pytest.approx(compute_width(10)) and compute_width(10) > 0.5


def test_perfect_accuracy_uses_group_count_as_sample_size():
    predictions = create_predictions(np.ones(500, bool), np.arange(500) % 5)
    assert compute_interval(predictions) == pytest.approx([0.5655, 1], abs=1e-4)  # Wilson, 5 of 5


def test_single_group_has_no_interval_or_significance():
    a, b = (create_predictions(np.arange(40) < count, ["p"] * 40) for count in (10, 35))
    assert compute_interval(a) == [None, None]
    comparison = compare_pair([a], [b])
    assert not comparison["significant"] and "too few groups" in comparison["verdict"]


def test_equal_group_sizes_match_paired_t_test():
    rng, groups = np.random.default_rng(0), np.arange(12).repeat(30)
    a, b = rng.random(360) < 0.6, rng.random(360) < 0.68
    comparison = compare_pair([create_predictions(a, groups)], [create_predictions(b, groups)])
    actual = comparison["accuracy"]
    expected = stats.ttest_rel(*(mask.reshape(12, 30).mean(axis=1) for mask in (b, a)))
    assert actual["p"] == pytest.approx(expected.pvalue)
    assert (actual["low"], actual["high"]) == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize(("group_count", "p_value"), [(5, 1 / 16), (8, 1 / 128)])
def test_sign_test_is_lower_bound_of_p_value(group_count, p_value):
    groups, indices = np.divmod(np.arange(group_count * 10), 10)
    a, b = (create_predictions(indices < count, groups) for count in (5, 8))
    comparison = compare_pair([a], [b])
    assert comparison["accuracy"]["p"] == p_value
    assert comparison["significant"] == (group_count == 8)
    assert ("too few groups" in comparison["verdict"]) == (group_count == 5)


def test_paired_test_includes_variance_between_seeds():
    def create_seeds(*correct_counts):
        return [create_predictions(np.arange(2000) < count) for count in correct_counts]

    one_seed = compare_pair(create_seeds(1200), create_seeds(1300))
    assert one_seed["significant"] and "one seed for each" in one_seed["verdict"]
    three_seeds = compare_pair(create_seeds(1100, 1200, 1300), create_seeds(1200, 1300, 1400))
    assert not three_seeds["significant"]
    assert "includes the variance between seeds" in three_seeds["verdict"]
    assert three_seeds["accuracy"]["value"] == pytest.approx(0.05)


def test_precision_can_differ_at_equal_accuracy():
    y_true, is_error = np.arange(600) % 3, np.arange(600) < 300
    uniform = np.where(is_error, (y_true + 1) % 3, y_true)
    skewed = np.where(is_error, y_true == 0, y_true)
    a, b = (
        ClassPredictions(list("abc"), create_samples(y_true), np.eye(3)[y_pred])
        for y_pred in (uniform, skewed)
    )
    comparison = compare_pair([a], [b])
    assert comparison["accuracy"]["p"] == 1 and comparison["macro_precision"]["p"] < 0.001


def test_rare_class_with_perfect_recall_widens_interval():
    y_true, y_pred = [1] * 3 + [0] * 600, [1] * 33 + [0] * 570
    predictions = ClassPredictions(list("ab"), create_samples(y_true), np.eye(2)[y_pred])
    # Three true positives out of three are plausible at a recall of 0.6.
    assert compute_interval(predictions, "macro_recall")[0] < (0.95 + 0.6) / 2


def test_holm_correction_matches_worked_example():
    corrected = apply_holm_correction(np.array([0.01, 0.04, 0.03, 0.005]))
    assert corrected == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_comparison_pairs_rows_by_id_and_rejects_different_samples():
    a, b = create_predictions(np.arange(50) < 20), create_predictions(np.arange(50) < 30)
    assert compare_pair([a], [b.select_rows(np.arange(50)[::-1])]) == compare_pair([a], [b])
    with pytest.raises(MienError, match="B and A were scored on different test samples"):
        compare_pair([a], [b.select_rows(np.arange(49))])


@pytest.mark.parametrize(
    "scenario",
    [Scenario(5, 40), Scenario(8, 30, unequal=True), Scenario(200, 1), Scenario(10, 20, seeds=3)],
    ids=str,
)
def test_interval_coverage_and_false_positive_rate(scenario):
    outcome = simulate(scenario, trials=200)
    # The limits are three standard errors of 200 trials from 95% and 5%.
    assert min(outcome.coverage.values()) > 0.9 and max(outcome.false_alarms.values()) < 0.1
    assert outcome.naive_coverage < 0.85 or scenario.size == 1
