"""Run directories written by released versions still open, whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_curve, read_predictions, read_results, run_mien
from stored_data import write_pattern_boxes, write_pattern_clips, write_patterns

from mien.errors import MienError
from mien.inference.loading import load_face_detector
from mien.serialization.migrations import migrate_results

STORED = sorted(Path(__file__).with_name("stored").iterdir())
STORED_RUNS = Path(__file__).with_name("stored_runs")  # written by version 0.5.1


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_scores_the_same_remembers_its_data_and_goes_on(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    data = ("--data.root", write_patterns(tmp_path))
    run_mien("test", "--ckpt_path", run, *data)
    for name, value in read_results(stored)["val"].items():
        assert read_results(run)["val"][name] == value
    np.testing.assert_allclose(
        read_predictions(run, "test")[1], read_predictions(stored, "test")[1], atol=1e-3
    )

    run_mien("fit", "--resume", run, *data)
    assert read_results(run)["test"]["confusion"] == read_results(stored)["test"]["confusion"]
    with pytest.raises(MienError, match="already exists"):
        run_mien(
            "crossval",
            "-c",
            run / "config.yaml",
            *data,
            "--folds",
            2,
            "--data.copies",
            "identical",
            "--run_dir",
            run,
        )
    run_mien("fit", "--resume", run, *data, "--trainer.max_epochs", 11)
    assert read_curve(run, "val_loss")[:-1] == read_curve(stored, "val_loss")

    sheet = tmp_path / "fer2013.csv"
    sheet.write_text(sheet.read_text().replace("Training", "PrivateTest").rpartition("\n")[0])
    trained_runs = 12 if stored.name == "format1" else 4  # later ones leave near copies out
    with pytest.raises(MienError, match=f"trained on {trained_runs} of the 15"):
        run_mien("test", "--ckpt_path", run, *data, "--run_dir", tmp_path / "new")


@pytest.mark.parametrize(
    ("name", "write_data"), [("clips", write_pattern_clips), ("detector", write_pattern_boxes)]
)
def test_stored_clip_and_detector_runs_evaluate_and_resume(name, write_data, tmp_path):
    stored = STORED_RUNS / name
    run = shutil.copytree(stored, tmp_path / "run")
    (root := tmp_path / "data").mkdir()
    data = ("--data.root", write_data(root))
    run_mien("report", run)
    run_mien("test", "--ckpt_path", run, *data)
    assert read_results(run)["fingerprint"] == read_results(stored)["fingerprint"]
    for key in read_results(stored)["test"].keys() & {
        "n",
        "ap50",
        "recall",
        "accuracy",
        "pictures",
    }:
        assert read_results(run)["test"][key] == read_results(stored)["test"][key]

    epoch_count = len(read_curve(stored, "epoch")) + 2
    run_mien("fit", "--resume", run, *data, "--trainer.max_epochs", epoch_count)
    assert read_curve(run, "val_loss")[:-2] == read_curve(stored, "val_loss")


def test_stored_cross_validation_keeps_its_folds(tmp_path):
    stored = STORED_RUNS / "crossval"
    run = shutil.copytree(stored, tmp_path / "run")
    shutil.rmtree(run / "fold_1")
    kept_bytes = (run / "fold_0/best.ckpt").read_bytes()
    options = ["--model.widths=[2,2,2]", "--model.hidden=4", "--trainer.max_epochs=2", "--folds=2"]
    options += ["--data.batch_size=4", "--data.copies=identical"]
    root = write_patterns(tmp_path)
    run_mien("crossval", "-c", "demo/cnn", *options, "--data.root", root, "--run_dir", run)
    assert (run / "fold_0/best.ckpt").read_bytes() == kept_bytes
    assert read_results(run)["fingerprint"] == read_results(stored)["fingerprint"]
    assert read_results(run)["test"]["rows"] == read_results(stored)["test"]["rows"]


def test_stored_unfinished_run_resumes_with_optimizer_and_callback_state(tmp_path):
    run = shutil.copytree(STORED_RUNS / "unfinished", tmp_path / "run")
    root = write_patterns(tmp_path)
    run_mien("fit", "--resume", run, "--data.root", root, "--trainer.precision", "32-true")
    # The same run, uninterrupted, under version 0.5.1
    expected = [0.75999, 0.753742, 0.737418, 0.714729, 0.68724]
    np.testing.assert_allclose(read_curve(run, "val_loss"), expected, atol=1e-3)
    stored_states, states = (
        torch.load(directory / "last.ckpt", weights_only=True)["callbacks"]
        for directory in (STORED_RUNS / "unfinished", run)
    )
    assert {key: state.keys() for key, state in states.items()} == {
        key: state.keys() for key, state in stored_states.items()
    }


def test_edited_predictions_of_a_stored_detector_run_are_refused(tmp_path):
    run = shutil.copytree(STORED_RUNS / "detector", tmp_path / "run")
    text = (run / "predictions.csv").read_text()
    assert ",false," in text
    (run / "predictions.csv").write_text(text.replace(",false,", ",found,"))
    with pytest.raises(MienError, match="damaged, edited or sorted"):
        run_mien("report", run)


def test_detector_loads_despite_a_damaged_gallery(tmp_path):
    run = shutil.copytree(STORED_RUNS / "detector", tmp_path / "run")
    (run / "gallery.json").write_text("{")
    assert load_face_detector(run).threshold == pytest.approx(
        read_results(run)["threshold"], abs=1e-3
    )


def test_results_of_format_4_keep_their_task():
    results = {"format": 4, "task": "regression"}
    assert migrate_results(results, Path("results.json"))["task"] == "regression"
