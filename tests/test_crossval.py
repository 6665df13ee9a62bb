import json
import shutil
import signal
import time

import numpy as np
import pytest
from helpers import (
    assert_same_weights,
    create_callback_options,
    create_fit_arguments,
    read_predictions,
    read_results,
    read_uncalibrated,
    run_mien,
    start_command,
    start_interpreter,
    wait_for_exit,
)
from sklearn.metrics import accuracy_score, f1_score

from mien.data import synthetic
from mien.data.decoding import compute_digest
from mien.errors import MienError
from mien.runtime.hardware import select_job_gpus
from mien.serialization.model import Model


def create_crossval_arguments(root, run, *options):
    _, *fit_options = create_fit_arguments(root, run, "--data.dataset", "manifest")
    return ["crossval", *fit_options, "--folds", 3, *options]


def run_crossval(root, run, *options):
    run_mien(*create_crossval_arguments(root, run, *options))
    return run


def read_mtimes(run, pattern="**/*"):
    return {path: path.stat().st_mtime_ns for path in run.glob(pattern) if path.is_file()}


@pytest.fixture(scope="module")
def finished_crossval(tmp_path_factory):
    directory = tmp_path_factory.mktemp("crossval")
    root = synthetic.write_class_directories(directory / "faces")
    return root, run_crossval(root, directory / "run")


def test_samples_are_tested_once_by_a_fold_without_their_subject(finished_crossval):
    _, run = finished_crossval
    rows, probabilities = read_predictions(run, "test")
    assert len({row["id"] for row in rows}) == len(rows) == 90
    subjects = {f"p{index}" for index in range(10)}
    for fold in "012":
        is_in_fold = [row["fold"] == fold for row in rows]
        test_subjects = {row["group"] for row in rows if row["fold"] == fold}
        val_subjects = {row["group"] for row in read_predictions(run / f"fold_{fold}", "val")[0]}
        assert test_subjects.isdisjoint(
            {row["group"] for row in rows if row["fold"] != fold} | val_subjects
        )
        # The training record has a digest for every training subject.
        digests = Model.load(run / f"fold_{fold}/best.ckpt").training_record.digests
        train_subjects = {
            name for name in subjects if compute_digest(f"group {name}".encode()) in digests
        }
        assert train_subjects == subjects - test_subjects - val_subjects
        # Per subject: 1 group digest, 9 image digests, and at most 9 perceptual hashes.
        assert 10 * len(train_subjects) <= len(digests) <= 19 * len(train_subjects)
        assert (
            probabilities[is_in_fold] == read_predictions(run / f"fold_{fold}", "test")[1]
        ).all()
    y_true, y_pred = ([row[key] for row in rows] for key in ("label", "predicted"))
    scores = read_results(run)["test"]
    assert scores["accuracy"] == pytest.approx(accuracy_score(y_true, y_pred))
    assert scores["macro_f1"] == pytest.approx(f1_score(y_true, y_pred, average="macro"))
    assert (scores["groups"], scores["grouping"], read_results(run)["folds"]) == (10, "grouped", 3)


def test_pooled_model_is_the_ensemble_of_its_folds(finished_crossval, tmp_path):
    root, run = finished_crossval
    unseen_root = synthetic.write_class_directories(tmp_path / "unseen", subjects=range(20, 22))
    probabilities = []
    for name in ("fold_0", "fold_1", "fold_2", "."):
        output_directory = tmp_path / f"output{len(probabilities)}"
        run_mien(
            "test",
            "--ckpt_path",
            run / name,
            "--data.root",
            unseen_root,
            "--run_dir",
            output_directory,
        )
        probabilities.append(read_uncalibrated(output_directory, "test"))
    np.testing.assert_allclose(probabilities[3], np.mean(probabilities[:3], axis=0), atol=1e-4)
    with pytest.raises(MienError, match="was trained on"):
        run_mien("test", "--ckpt_path", run, "--data.root", root)
    with pytest.raises(MienError, match="holds folds"):
        run_mien("fit", "--resume", run)


def test_rerun_is_a_no_op_even_on_moved_data(finished_crossval, tmp_path):
    root, run = finished_crossval
    before = read_mtimes(run)
    run_crossval(shutil.copytree(root, tmp_path / "moved"), run, "--jobs", 2)
    assert read_mtimes(run) == before


def test_rerun_rejects_changed_settings_or_data(finished_crossval, tmp_path):
    root, run = finished_crossval
    before = read_mtimes(run)
    for option, message in (
        (("--model.lr", 0.1), r"model\.lr 0\.002, not 0\.1"),
        (("--folds", 2), r"data\.folds 3, not 2"),
        (("--seed_everything", 1), "seed_everything"),
    ):
        with pytest.raises(MienError, match=message):
            run_crossval(root, run, *option)
    edited = shutil.copytree(root, tmp_path / "edited")
    synthetic.draw_face(77, "fear").save(edited / "sadness/p0_0.png")
    with pytest.raises(MienError, match="images or labels have changed"):
        run_crossval(edited, run)
    assert read_mtimes(run) == before


def test_edited_predictions_are_rejected_and_deleted_ones_are_regenerated(
    finished_crossval, tmp_path
):
    root, expected_run = finished_crossval
    run = shutil.copytree(expected_run, tmp_path / "run")
    for csv_path in (run / "predictions.csv", run / "fold_1/predictions.csv"):
        header, *rows = csv_path.read_text().splitlines()
        csv_path.write_text("\n".join([header, *sorted(rows, reverse=True)]))
        with pytest.raises(MienError, match="edited or sorted"):
            run_mien("report", csv_path.parent)
        csv_path.unlink()
    run_crossval(root, run)
    np.testing.assert_allclose(
        read_predictions(run, "test")[1], read_predictions(expected_run, "test")[1], atol=1e-5
    )


def test_retrained_fold_triggers_pooling(finished_crossval, tmp_path):
    root, expected_run = finished_crossval
    run = shutil.copytree(expected_run, tmp_path / "run")
    shutil.rmtree(run / "fold_1")
    before = read_mtimes(run, "results.json")
    assert read_mtimes(run_crossval(root, run), "results.json") != before
    assert read_results(run)["test"] == read_results(expected_run)["test"]


def test_compare_rejects_different_images_with_equal_ids(finished_crossval, tmp_path):
    root, run = finished_crossval
    edited = shutil.copytree(root, tmp_path / "edited")
    synthetic.draw_face(77, "fear").save(edited / "sadness/p0_0.png")
    with pytest.raises(MienError, match="scored on different test images"):
        run_mien("compare", run, run_crossval(edited, tmp_path / "other", "--folds", 2))


def test_failed_fold_is_retrained_without_the_other_folds(finished_crossval, tmp_path, monkeypatch):
    root, expected_run = finished_crossval
    run, save = tmp_path / "run", Model.save

    def save_or_raise_disk_full(model, path, **options):
        if path.parent.name == "fold_1":
            raise OSError("No space left on device")
        save(model, path, **options)

    with monkeypatch.context() as patch, pytest.raises(MienError, match="fold_1 failed: No space"):
        patch.setattr(Model, "save", save_or_raise_disk_full)
        run_crossval(root, run)
    before = read_mtimes(run, "fold_[02]/*")
    assert (run / "fold_2/results.json").exists() and not (run / "results.json").exists()
    run_crossval(root, run)
    assert read_mtimes(run, "fold_[02]/*") == before
    assert_same_weights(run / "best.ckpt", expected_run / "best.ckpt")


def test_sigterm_stops_crossval_and_rerun_matches_parallel_run(faces, tmp_path):
    fault_options = ("--data.batch_size", 8, *create_callback_options("CorruptHead", epochs=[]))
    command = create_crossval_arguments(faces, tmp_path / "run", *fault_options)
    _, stderr = wait_for_exit(start_command(*command, env={"KILL_AT": f"1,{signal.SIGTERM:d}"}), 1)
    assert "the same command goes on" in stderr and not (tmp_path / "run/fold_1").exists()
    wait_for_exit(start_command(*command))
    wait_for_exit(
        start_interpreter(
            *create_crossval_arguments(faces, tmp_path / "parallel", *fault_options, "--jobs", 2)
        )
    )
    assert_same_weights(tmp_path / "run/best.ckpt", tmp_path / "parallel/best.ckpt")


def test_setting_missing_from_stored_config_uses_its_default(faces, tmp_path):
    run = run_crossval(shutil.copytree(faces, tmp_path / "data"), tmp_path / "run")
    for path in run.glob("**/config.yaml"):
        text = path.read_text()
        assert "  smoothing: 0.0\n" in text
        path.write_text(text.replace("  smoothing: 0.0\n", ""))
    before = (run / "fold_0/best.ckpt").stat().st_mtime_ns
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    with pytest.raises(MienError, match=r"was run with model\.smoothing 0\.0, not 0\.1"):
        run_crossval(moved, run, "--model.smoothing", 0.1)
    run_crossval(moved, run)
    assert (run / "fold_0/best.ckpt").stat().st_mtime_ns == before


def test_workers_exit_when_the_parent_is_killed(faces, tmp_path):
    run = tmp_path / "run"
    process = start_interpreter(
        *create_crossval_arguments(faces, run, "--jobs", 2, "--trainer.max_epochs", 100_000)
    )
    while process.poll() is None and len(list(run.glob("fold_*/last.ckpt"))) < 2:
        time.sleep(0.1)
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)  # the pipes close only after all workers exit


def test_two_device_folds_match_single_device_folds(faces, tmp_path):
    deterministic_options = (
        "--folds",
        2,
        "--trainer.precision",
        "32-true",
        "--model.dense_dropout",
        0,
    )
    deterministic_options += ("--model.dropout", "[0, 0, 0]")
    expected_run = run_crossval(faces, tmp_path / "one_device", *deterministic_options)
    wait_for_exit(
        start_command(
            *create_crossval_arguments(
                faces, tmp_path / "two_devices", *deterministic_options, "--trainer.devices", 2
            )
        )
    )
    np.testing.assert_allclose(
        read_predictions(tmp_path / "two_devices", "test")[1],
        read_predictions(expected_run, "test")[1],
        atol=2e-3,
    )


def test_jobs_get_visible_gpus_round_robin(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,6,7")
    assert [select_job_gpus(index, 1) for index in range(5)] == ["2", "3", "6", "7", "2"]
    assert [select_job_gpus(index, 2) for index in range(2)] == ["2,3", "6,7"]


def test_repeats_add_predictions_but_no_groups(faces, tmp_path, capsys):
    run = run_crossval(faces, tmp_path / "run", "--folds", 2, "--repeats", 2)
    assert "2 folds drawn 2 times" in capsys.readouterr().out
    rows, _ = read_predictions(run, "test")
    subjects = [{row["group"] for row in rows if row["fold"] == fold} for fold in "0123"]
    assert len(subjects[0] | subjects[1]) == len(subjects[2] | subjects[3]) == 10
    assert subjects[2] not in subjects[:2]
    assert (read_results(run)["test"]["n"], read_results(run)["test"]["groups"]) == (180, 10)


def test_leave_one_group_out_tests_one_subject_per_fold(tmp_path):
    root = synthetic.write_class_directories(tmp_path / "faces", subjects=range(4))
    rows, _ = read_predictions(run_crossval(root, tmp_path / "run", "--folds", "groups"), "test")
    expected = {(f"{index}", f"p{index}") for index in range(4)}
    assert {(row["fold"], row["group"]) for row in rows} == expected


def test_crossval_runs_support_ensemble_and_compare(finished_crossval, tmp_path, capsys):
    root, run = finished_crossval
    other = run_crossval(root, tmp_path / "other", "--model.lr", 0.004)
    run_mien("ensemble", run, other, "--run_dir", tmp_path / "ensemble")
    run_mien("ensemble", run / "fold_1", other / "fold_1", "--run_dir", tmp_path / "one_fold")
    rows, probabilities = read_predictions(tmp_path / "ensemble", "test")
    is_in_fold = [row["fold"] == "1" for row in rows]
    expected = read_predictions(tmp_path / "one_fold", "test")[1]
    np.testing.assert_allclose(probabilities[is_in_fold], expected, atol=1e-4)
    capsys.readouterr()
    run_mien("compare", run, other, tmp_path / "ensemble", "--json")
    comparison = json.loads(capsys.readouterr().out)
    assert (comparison["n"], comparison["groups"], len(comparison["comparisons"])) == (90, 10, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--folds", 11), "has 10 people or animals, too few for 11 folds"),
        (("--folds", 3), "class 'rare' has 2 people or animals, too few for 3 folds"),
        (("--folds", 1), "folds must be at least 2"),
        (("--folds", "five"), "--folds must be a number or `groups`"),
        (("--data.group_pattern", r"(p\d)_[01]"), "finds no group in 'happiness/p0_2.png'"),
        (
            ("--data.dataset", "folder", "--data.detect_layout", "false", "--folds", "groups"),
            "names no people or animals",
        ),
        (("--trainer.precision", "64"), "trainer.precision must be"),
        (("--jobs", 0), "--jobs must be at least 1"),
    ],
)
def test_invalid_options_are_rejected_before_writing(faces, tmp_path, options, message):
    csv_path = faces / "manifest.csv"
    for subject in "01":
        csv_path.write_text(
            csv_path.read_text().replace(f"surprise,p{subject}", f"rare,p{subject}")
        )
    with pytest.raises(MienError, match=message):
        run_crossval(faces, tmp_path / "run", *options)
    assert not (tmp_path / "run").exists()
