"""The metrics of numeric targets and of raters, against scikit-learn and published examples."""

import numpy as np
import pytest
import torch
from scipy.special import rel_entr
from scipy.stats import pearsonr
from sklearn import metrics

from mien.metrics.agreement import compute_agreement
from mien.metrics.predictions import ScoredSample
from mien.metrics.targets import TargetPredictions
from mien.models.output_heads import MultilabelHead, OrdinalHead, RegressionHead
from mien.tasks import DISTRIBUTION, MULTILABEL, ORDINAL, REGRESSION

# Krippendorff (2011), "Computing Krippendorff's Alpha-Reliability": 4 observers, 12 units
KRIPPENDORFF_UNITS = [[1, 1, 1], [2, 2, 3, 2], [3] * 4, [3] * 4, [2] * 4, [1, 2, 3, 4], [4] * 4]
KRIPPENDORFF_UNITS += [[1, 1, 2, 1], [2] * 4, [5] * 3, [1, 1], [3]]
# Shrout and Fleiss (1979), table 2: 6 targets, 4 judges
SHROUT_FLEISS = [
    [9, 2, 5, 8],
    [6, 1, 3, 2],
    [8, 4, 6, 8],
    [7, 1, 2, 6],
    [10, 5, 6, 9],
    [6, 2, 4, 7],
]


def create_predictions(task, classes, outputs, targets, group_size=1):
    samples = [ScoredSample(f"{i:04}", f"g{i // group_size:04}", "") for i in range(len(outputs))]
    return task.create_predictions(classes, samples, list(outputs), targets)


def compute_icc_by_anova(ratings):
    """ICC(2,1), from the mean squares of a two-way ANOVA."""
    n, k = ratings.shape
    rows, columns = k * ratings.mean(axis=1).var(ddof=1), n * ratings.mean(axis=0).var(ddof=1)
    error = (ratings.var() * n * k - rows * (n - 1) - columns * (k - 1)) / (n - 1) / (k - 1)
    return (rows - error) / (rows + (k - 1) * error + k * (columns - error) / n)


@pytest.mark.parametrize(
    ("scale", "expected"), [("nominal", 0.743), ("ordinal", 0.815), ("interval", 0.849)]
)
def test_alpha_matches_krippendorffs_example(scale, expected):
    assert round(compute_agreement(KRIPPENDORFF_UNITS, scale)["alpha"], 3) == expected


def test_icc_matches_shrout_and_fleiss():
    assert round(compute_agreement(SHROUT_FLEISS, "interval")["icc"], 2) == 0.17
    assert round(compute_icc_by_anova(np.array(SHROUT_FLEISS)), 2) == 0.29


@pytest.mark.parametrize("seed", range(3))
def test_regression_metrics_mask_missing_targets(seed):
    from torchmetrics.functional import concordance_corrcoef

    rng = np.random.default_rng(seed)
    targets = rng.normal([1000, 0], [3, 1], (2000, 2)).astype(np.float32)
    outputs = (targets + rng.normal(0.5, 1, targets.shape)).astype(np.float32)
    targets[rng.random(targets.shape) < 0.3] = np.nan
    scores = REGRESSION.compute_metrics(
        create_predictions(REGRESSION, ["a", "b"], outputs, targets)
    )
    for index, name in enumerate("ab"):
        mask = ~np.isnan(targets[:, index])
        x, y = targets[mask, index].astype(float), outputs[mask, index].astype(float)
        expected = {
            "n": mask.sum(),
            "ccc": float(concordance_corrcoef(torch.tensor(y), torch.tensor(x))),
            "pearson": pearsonr(x, y).statistic,
            "mae": metrics.mean_absolute_error(x, y),
            "rmse": metrics.root_mean_squared_error(x, y),
        }
        target = scores["per_target"][name]
        assert {key: target[key] for key in expected} == pytest.approx(expected, abs=2e-4)
        interval = pearsonr(x, y).confidence_interval()
        assert target["intervals"]["pearson"] == pytest.approx(interval, abs=0.006)
    assert scores["mae"] == pytest.approx(np.mean([scores["per_target"][k]["mae"] for k in "ab"]))


@pytest.mark.parametrize("seed", range(3))
def test_ordinal_metrics_match_scikit_learn_and_anova(seed):
    rng, classes = np.random.default_rng(seed), [f"{i}={k}" for i in ("ear", "eye") for k in "012"]
    y_true = rng.integers(0, 3, (80, 2))
    y_pred = (y_true + rng.choice([-1, 0, 0, 1, 1], y_true.shape)).clip(0, 2)
    targets, outputs = (np.eye(3)[values].reshape(80, 6) for values in (y_true, y_pred))
    targets[:10, 3:] = np.nan
    scores = ORDINAL.compute_metrics(create_predictions(ORDINAL, classes, outputs, targets))
    cases = [
        (scores["per_target"]["ear"], y_true[:, 0], y_pred[:, 0]),
        (scores["per_target"]["eye"], y_true[10:, 1], y_pred[10:, 1]),
        (scores["sum"], y_true[10:].sum(axis=1), y_pred[10:].sum(axis=1)),
    ]
    for actual, x, y in cases:
        kappa = metrics.cohen_kappa_score(x, y, labels=range(5), weights="quadratic")
        icc = compute_icc_by_anova(np.stack([x, y], axis=1))
        expected = len(x), kappa, metrics.mean_absolute_error(x, y), icc
        assert [actual[key] for key in ("n", "qwk", "mae", "icc")] == pytest.approx(expected)
    assert cases[1][0]["confusion"] == metrics.confusion_matrix(*cases[1][1:]).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_multilabel_threshold_has_the_best_f1_and_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    targets = (rng.random((300, 2)) < [0.1, 0.5]).astype(float)
    outputs = (0.3 * targets + 0.7 * rng.random(targets.shape)).round(2).astype(np.float32)
    targets[:40, 0] = np.nan
    predictions = create_predictions(MULTILABEL, ["a", "b"], outputs, targets)
    thresholds = MULTILABEL.fit_postprocessor(predictions)
    predictions = MULTILABEL.apply_postprocessors(predictions, {"": thresholds})
    scores = MULTILABEL.compute_metrics(predictions)["per_target"]
    for name, x, y in (
        ("a", targets[40:, 0], outputs[40:, 0]),
        ("b", targets[:, 1], outputs[:, 1]),
    ):
        best_f1 = max(metrics.f1_score(x, y >= threshold) for threshold in np.unique(y))
        assert scores[name]["f1"] == pytest.approx(best_f1)
        assert scores[name]["ap"] == pytest.approx(metrics.average_precision_score(x, y))
    baseline = MULTILABEL.compute_metrics(MULTILABEL.create_baseline(predictions))["per_target"]
    rate = targets[:, 1].mean()
    assert (baseline["b"]["f1"], baseline["b"]["ap"]) == pytest.approx(
        (2 * rate / (1 + rate), rate)
    )


def test_distribution_metrics_count_either_tied_class():
    targets = np.array([[0.5, 0.5, 0], [0.1, 0.2, 0.7], [1, 0, 0]])
    outputs = np.array([[0.2, 0.7, 0.1], [0.5, 0.25, 0.25], [0.8, 0.1, 0.1]])
    predictions = create_predictions(DISTRIBUTION, list("abc"), outputs, targets)
    expected = {"kl_divergence": rel_entr(targets, outputs).sum() / 3, "top1_agreement": 2 / 3}
    assert DISTRIBUTION.compute_scores(predictions) == pytest.approx(expected)


@pytest.mark.parametrize("task", [REGRESSION, MULTILABEL], ids=lambda task: task.name)
def test_jackknife_equals_deleting_each_group(task):
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 2, (40, 2)).astype(float)
    predictions = create_predictions(task, ["a", "b"], rng.random((40, 2)), targets, group_size=8)
    jackknife = task.jackknife_type([predictions], predictions.group_ids)
    for group in range(5):
        expected = task.compute_scores(predictions.select_rows(predictions.group_ids != group))
        actual = {name: jackknife.values[name][0, 1 + group] for name in expected}
        assert actual == pytest.approx(expected)


def test_conformal_half_width_is_the_textbook_order_statistic():
    def fit(count):
        errors = np.arange(1.0, count + 1)[:, None]
        predictions = create_predictions(REGRESSION, ["a"], errors, 0 * errors)
        assert isinstance(predictions, TargetPredictions)
        return REGRESSION.fit_postprocessor(predictions)

    assert (fit(8), fit(9), fit(19), fit(100)) == ([None], [9], [18], [91])


@pytest.mark.parametrize(
    ("head", "targets"),
    [
        (RegressionHead(mean=[0, 0, 0, 0], std=[1, 1, 1, 1]), [2, 0]),
        (MultilabelHead(), [1, 0]),
        (OrdinalHead(sizes=[2, 2]), [1, 0]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_missing_targets_get_no_gradient(head, targets):
    logits = torch.randn(1, 4, requires_grad=True)
    head.compute_loss(logits, torch.tensor([[*targets, torch.nan, torch.nan]])).sum().backward()
    assert logits.grad[0, 1].abs() > 0 and logits.grad[0, 2:].tolist() == [0, 0]


def test_ordinal_loss_grows_with_the_distance_from_the_true_level():
    logits = torch.tensor([[0.0, -4, -4, -4]]).expand(4, 4)  # level 0 is the most probable
    assert (OrdinalHead(sizes=[4]).compute_loss(logits, torch.eye(4)).diff() > 0).all()


def test_regression_gain_restores_the_variance_within_limits():
    head, y_true = RegressionHead(mean=[5] * 3, std=[2] * 3), np.tile([[3.0], [7.0]], (10, 3))
    head.match_variance(y_true, 5 + (y_true - 5) * [0.8, 0.1, 2])
    assert head.activate(torch.ones(1, 3)).tolist() == [[7.5, 8, 7]]
