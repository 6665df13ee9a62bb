"""Detectors in `crossval`, `compare` and `study`."""

import json

import numpy as np
import pytest
from helpers import read_csv, read_results, run_mien
from stored_data import write_pattern_boxes

import mien
from mien import MienError
from mien.metrics.detection import DetectionJackknife
from mien.metrics.predictions import ScoredSample
from mien.tasks import DETECTION

SETTINGS = {"data.size": 64, "data.scenes": 8, "data.batch_size": 8, "data.transforms": None}
SETTINGS |= {"data.copies": "identical", "model.width": 8, "trainer.enable_progress_bar": False}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_pattern_boxes(tmp_path_factory.mktemp("boxes"))


def test_cross_validation_pools_each_fold_at_its_own_threshold(root, tmp_path, capsys):
    for name, epoch_count in (("short", 1), ("long", 10)):
        overrides = SETTINGS | {
            "data.root": root,
            "data.folds": 2,
            "trainer.max_epochs": epoch_count,
        }
        results = mien.cross_validate("demo/detector", overrides, tmp_path / name)
    folds = [read_results(tmp_path / f"long/fold_{index}") for index in range(2)]
    assert results["fold_thresholds"] == {str(i): fold["threshold"] for i, fold in enumerate(folds)}
    assert results["test"]["n"] == results["test"]["faces"] == 16
    rows = [row for row in read_csv(tmp_path / "long/predictions.csv") if row["split"] == "test"]
    accepted = [
        row["outcome"]
        for row in rows
        if float(row["score"]) >= folds[int(row["fold"])]["threshold"]
    ]
    assert results["test"]["recall"] == accepted.count("found") / 16 > 0.5
    assert results["test"]["precision"] == pytest.approx(accepted.count("found") / len(accepted))

    capsys.readouterr()
    run_mien("compare", tmp_path / "short", tmp_path / "long", "--json")
    comparison = json.loads(capsys.readouterr().out)
    [test], estimate = comparison["comparisons"], comparison["runs"][1]["ap50"]
    assert [estimate["low"], estimate["high"]] == results["test"]["intervals"]["ap50"]
    difference = results["test"]["ap50"] - read_results(tmp_path / "short")["test"]["ap50"]
    assert test["ap50"]["value"] == pytest.approx(difference, abs=1e-5) and test["significant"]
    with pytest.raises(MienError, match="one of ap50, precision, recall, not accuracy"):
        run_mien("compare", tmp_path / "short", tmp_path / "long", "--metric", "accuracy")


def test_study_ranks_detectors_by_average_precision(root, tmp_path):
    study = {
        "base": "demo/detector",
        "sweeps": {"epochs": {"trainer.max_epochs": [1, 10]}},
    } | SETTINGS
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    run_mien("study", tmp_path / "study.yaml", "--data.root", root, "--run_dir", tmp_path / "out")
    sweep = read_results(tmp_path / "out")["sweeps"]["epochs"]
    assert sweep["metric"] == "ap50" and [row["name"] for row in sweep["runs"]] == ["10", "1"]
    assert "AP at IoU 0.5 against trainer.max_epochs" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_jackknife_equals_recomputing_without_each_group(seed):
    rng = np.random.default_rng(seed)
    samples = [ScoredSample(str(index), f"g{index % 4}", "") for index in range(12)]
    targets = [np.array([[0, 0, 10, 10, 0]], float)] * 12
    outputs = [np.array([[0, 0, 10, rng.choice([9, 30]), rng.random()]]) for _ in samples]
    predictions = DETECTION.create_predictions([], samples, outputs, targets)
    predictions = DETECTION.apply_postprocessors(predictions, {"": 0.4})
    values = DetectionJackknife([predictions], predictions.group_ids).values
    for group_id in range(4):
        expected = DETECTION.compute_scores(
            predictions.select_rows(predictions.group_ids != group_id)
        )
        assert {name: row[0, 1 + group_id] for name, row in values.items()} == pytest.approx(
            expected
        )
