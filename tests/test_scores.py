"""Classification metrics, and the escaping of names in a run's files."""

import numpy as np
import pytest
from helpers import read_csv
from sklearn import metrics

from mien.metrics.predictions import ClassPredictions, ScoredSample
from mien.runs.directory import RunDirectory
from mien.runs.results import add_results
from mien.serialization.gallery import Gallery
from mien.tasks import CLASSIFICATION


@pytest.mark.parametrize("seed", range(15))
def test_metrics_match_scikit_learn_with_ties_and_absent_classes(seed):
    rng = np.random.default_rng(seed)
    y_true = rng.integers(3 + seed % 3, size=40)
    probabilities = rng.dirichlet(np.ones(5), 40).round(1)
    classes, present_labels, y_pred = list("abcde"), np.unique(y_true), probabilities.argmax(axis=1)
    samples = [ScoredSample(str(index), "", classes[label]) for index, label in enumerate(y_true)]
    actual = CLASSIFICATION.compute_metrics(ClassPredictions(classes, samples, probabilities))
    *expected_macro, _ = metrics.precision_recall_fscore_support(
        y_true, y_pred, labels=present_labels, average="macro", zero_division=0
    )
    actual_macro = [actual[f"macro_{name}"] for name in ("precision", "recall", "f1")]
    aucs = [metrics.roc_auc_score(y_true == i, probabilities[:, i]) for i in present_labels]
    assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(y_true, y_pred))
    assert actual_macro == pytest.approx(expected_macro)
    assert actual["auc"] == pytest.approx(np.mean(aucs))
    assert actual["confusion"] == metrics.confusion_matrix(y_true, y_pred, labels=range(5)).tolist()


def test_auc_is_undefined_for_single_class():
    predictions = ClassPredictions(["a", "b"], [ScoredSample("", "", "a")], np.eye(2)[:1])
    assert CLASSIFICATION.compute_metrics(predictions)["auc"] is None


def test_names_are_escaped_in_csv_and_html(tmp_path):
    classes = ["=1+1", "<script>x</script>", "-1"]
    samples = [
        ScoredSample("@a.png", "NA", "=1+1"),
        ScoredSample("'=b,\n.png", "+g", classes[1]),
        ScoredSample("'c", "", "-1"),
    ]
    run_metadata = {
        "task": "classification",
        "protocol": "paper",
        "val": {"split": "drawn", "grouping": "ungrouped"},
    }
    run = RunDirectory(tmp_path)
    add_results(
        run, run_metadata, {"val": ClassPredictions(classes, samples, np.eye(3))}, Gallery()
    )
    rows = read_csv(run.predictions)
    assert [row["id"] for row in rows] == ["'@a.png", "''=b,\n.png", "'c"]
    assert [row["predicted"] for row in rows] == ["'=1+1", classes[1], "-1"]
    assert run.read_predictions()["val"].samples == samples
    page = run.report.read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "paper protocol" in page
