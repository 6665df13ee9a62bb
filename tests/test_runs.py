"""fit, validate, test, ensemble and --init_from, end to end on synthetic faces."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    read_curve,
    read_predictions,
    read_results,
    read_uncalibrated,
    read_weights,
    run_fit,
    run_mien,
)
from pytorch_lightning import Trainer

from mien.data import synthetic
from mien.datamodules import ExpressionDataModule
from mien.errors import MienError
from mien.lightning_modules import CnnSift
from mien.serialization.model import Model

CLASS_DIRECTORY_OPTIONS = ("--data.dataset", "folder")
RUN_FILES = {
    "config.yaml",
    "splits.csv",
    "best.ckpt",
    "last.ckpt",
    "metrics.csv",
    "predictions.csv",
    "results.json",
    "report.html",
    "gallery.json",
}


@pytest.fixture
def run(trained_runs, tmp_path):
    return shutil.copytree(trained_runs / "cnn_sift", tmp_path / "run")


def test_fit_learns_and_records_the_best_epoch(run):
    assert {path.name for path in run.glob("[!.]*")} == RUN_FILES
    results, (rows, _) = read_results(run), read_predictions(run, "val")
    assert list(rows[0]) == ["id", "group", "split", "fold", "label", "predicted"]
    assert [row["id"] for row in rows] == [str(index) for index in range(140, 175)]
    assert "test" not in results
    accuracy = np.mean([row["label"] == row["predicted"] for row in rows])
    assert results["val"]["accuracy"] == accuracy > 0.7
    y_true = [results["classes"].index(row["label"]) for row in rows]
    loss = -np.log(read_uncalibrated(run, "val")[range(35), y_true]).mean()
    assert loss == pytest.approx(min(read_curve(run, "val_loss")), abs=0.01)


def test_evaluation_adds_results_independent_of_batch_size(run, capsys):
    before = read_results(run)
    run_mien("test", "--ckpt_path", run / "best.ckpt")
    after, (rows, probabilities) = read_results(run), read_predictions(run, "test")
    assert {key: after[key] for key in before} == before
    assert [row["id"] for row in rows] == [str(index) for index in range(175, 210)]
    stdout_lines = capsys.readouterr().out.splitlines()
    assert len(stdout_lines) == 3 and f"accuracy {after['test']['accuracy']:.2%}" in stdout_lines[0]
    run_mien("test", "--ckpt_path", run / "best.ckpt", "--data.batch_size", 1)
    run_mien("validate", "--ckpt_path", run / "best.ckpt", "--data.batch_size", 3)
    np.testing.assert_allclose(read_predictions(run, "test")[1], probabilities, atol=1e-5)
    assert read_results(run)["val"]["confusion"] == before["val"]["confusion"]


def test_stored_config_reproduces_the_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_mien("fit", "--config", run / "config.yaml")
    [repeated_run] = (tmp_path / "checkpoints").iterdir()
    assert_same_weights(run / "best.ckpt", repeated_run / "best.ckpt")


def test_seed_changes_training_but_not_the_split(faces, tmp_path):
    (faces / "manifest.csv").unlink()
    options = (*CLASS_DIRECTORY_OPTIONS, "--data.ungrouped", "true")
    first_run, second_run = (
        run_fit(faces, tmp_path / str(seed), *options, "--seed_everything", seed) for seed in (1, 2)
    )
    assert read_results(first_run)["fingerprint"] == read_results(second_run)["fingerprint"]
    assert read_curve(first_run, "train_loss") != read_curve(second_run, "train_loss")
    assert read_results(first_run)["val"]["grouping"] == "ungrouped"


def test_checkpoint_needs_no_run_directory_or_cache(run, fer, tmp_path, monkeypatch):
    checkpoint_path = shutil.copy(run / "best.ckpt", tmp_path / "model.ckpt")
    monkeypatch.setenv("MIEN_CACHE", str(tmp_path / "empty"))
    data_options = ("--data.root", fer, "--data.dataset", "fer2013")
    run_mien(
        "validate", "--ckpt_path", checkpoint_path, *data_options, "--run_dir", tmp_path / "new"
    )
    np.testing.assert_allclose(
        read_predictions(tmp_path / "new", "val")[1], read_predictions(run, "val")[1], atol=1e-6
    )


def test_external_dataset_is_fully_evaluated_by_class_name(run, tmp_path):
    other_root = synthetic.write_class_directories(
        tmp_path / "other", range(100, 104), manifest=False
    )
    command = (
        "test",
        "--ckpt_path",
        run / "best.ckpt",
        "--data.root",
        other_root,
        *CLASS_DIRECTORY_OPTIONS,
    )
    with pytest.raises(MienError, match="new --run_dir"):
        run_mien(*command)
    run_mien(*command, "--run_dir", tmp_path / "new")
    results = read_results(tmp_path / "new")["test"]
    assert results["n"] == 36 and results["accuracy"] > 0.6
    assert list(results["per_class"]) == ["happiness", "sadness", "surprise"]
    assert "test" not in read_results(run)
    (other_root / "sadness").rename(other_root / "glum")
    with pytest.raises(MienError, match="no class 'glum'"):
        run_mien(*command, "--run_dir", tmp_path / "newer")


def test_leakage_check_covers_fine_tuned_models_and_ensembles(run, trained_runs, tmp_path):
    other_root = synthetic.write_class_directories(
        tmp_path / "other", range(100, 104), manifest=False
    )
    fine_tuned_run = run_fit(
        other_root,
        tmp_path / "fine_tuned",
        *CLASS_DIRECTORY_OPTIONS,
        "--init_from",
        run,
        config="demo/cnn_sift",
    )
    run_mien("ensemble", trained_runs / "cnn", run, "--run_dir", tmp_path / "ensemble")
    synthetic.draw_face(0, "sadness").convert("RGB").save(other_root / "sadness" / "renamed.bmp")
    options = (
        "--data.root",
        other_root,
        *CLASS_DIRECTORY_OPTIONS,
        "--run_dir",
        tmp_path / "output",
    )
    for model_path in (run, fine_tuned_run, tmp_path / "ensemble"):
        with pytest.raises(MienError, match=r"trained on \d+ of the 37 test images"):
            run_mien("test", "--ckpt_path", model_path, *options)
    source_record = Model.load(run / "best.ckpt").training_record
    fine_tuned_record = Model.load(fine_tuned_run / "best.ckpt").training_record
    assert np.isin(source_record.digests, fine_tuned_record.digests).all()


def test_leakage_check_rejects_new_images_of_training_subjects(tmp_path):
    run = run_fit(
        synthetic.write_ckplus(tmp_path / "tree"), tmp_path / "run", "--data.dataset", "ckplus"
    )
    crop_root = synthetic.write_ckplus48(tmp_path / "crops")
    options = ("--data.root", crop_root, "--run_dir", tmp_path / "output")
    with pytest.raises(MienError, match=r"trained on 'S0\d\d'"):
        run_mien("test", "--ckpt_path", run, *options)
    run_mien("test", "--ckpt_path", run, *options, "--data.protocol", "paper")
    assert read_results(tmp_path / "output")["test"]["grouping"] == "ungrouped"


def test_leakage_check_rejects_another_split_of_the_same_data(faces, tmp_path):
    source_run = run_fit(faces, tmp_path / "first", *CLASS_DIRECTORY_OPTIONS)
    with pytest.raises(MienError, match="was trained on"):
        run_mien(
            "test",
            "--ckpt_path",
            source_run,
            "--data.split_seed",
            1,
            "--run_dir",
            tmp_path / "output",
        )
    with pytest.raises(MienError, match="was trained on"):
        run_fit(
            faces,
            tmp_path / "output",
            *CLASS_DIRECTORY_OPTIONS,
            "--data.split_seed",
            1,
            "--init_from",
            source_run,
        )
    assert not (tmp_path / "output").exists()


def test_published_leakage_is_accepted_only_by_the_paper_protocol(tmp_path, capsys):
    csv_path = synthetic.write_fer2013(tmp_path / "fer") / "fer2013.csv"
    text = csv_path.read_text()
    csv_path.write_text(text + text.splitlines()[1].replace("Training", "PrivateTest"))
    run = run_fit(csv_path, tmp_path / "leaky", "--data.protocol", "paper")
    run_mien("test", "--ckpt_path", run)
    assert capsys.readouterr().out.count("paper protocol") == 2
    with pytest.raises(MienError, match="trained on 1 of the 15"):
        run_mien(
            "test",
            "--ckpt_path",
            run,
            "--data.protocol",
            "default",
            "--run_dir",
            tmp_path / "output",
        )


def test_init_from_copies_head_rows_by_name_and_keeps_the_codebook(run, tmp_path, caplog):
    caplog.set_level("INFO")
    emotions = ("surprise", "contempt", "anger")
    other_root = synthetic.write_class_directories(tmp_path / "other", range(100, 105), emotions)
    options = (*CLASS_DIRECTORY_OPTIONS, "--init_from", run, "--model.lr", 1e-12)
    new_run = run_fit(other_root, tmp_path / "new", *options, config="demo/cnn_sift")
    weights, source_weights = read_weights(new_run / "best.ckpt"), read_weights(run / "best.ckpt")
    assert "new classes: contempt" in caplog.text
    for name in source_weights:
        rows, source_rows = ([0, 2], [0, 6]) if ".head." in name else (..., ...)
        torch.testing.assert_close(weights[name][rows], source_weights[name][source_rows])
    with pytest.raises(MienError, match="network differs"):
        run_fit(other_root, tmp_path / "output", *options)


def test_ensemble_averages_its_members_and_is_self_contained(trained_runs, tmp_path):
    members = [
        shutil.copytree(trained_runs / name, tmp_path / name) for name in ("cnn", "cnn_sift")
    ]
    ensemble_run = tmp_path / "ensemble"
    run_mien("ensemble", *members, "--run_dir", ensemble_run)
    assert "test" not in read_results(ensemble_run)
    for member in members:
        run_mien("test", "--ckpt_path", member)
    means = {
        split: np.mean([read_uncalibrated(member, split) for member in members], axis=0)
        for split in ("val", "test")
    }
    for member in members:
        shutil.rmtree(member)
    run_mien("test", "--ckpt_path", ensemble_run / "best.ckpt")
    for split, mean in means.items():
        np.testing.assert_allclose(read_uncalibrated(ensemble_run, split), mean, atol=1e-5)


def test_temperature_scales_a_model_but_not_its_ensemble(run, tmp_path):
    uncalibrated = read_uncalibrated(run, "val")
    model = Model.load(run / "best.ckpt")
    replace(model, metadata=replace(model.metadata, temperature=2.0)).save(run / "best.ckpt")
    run_mien("validate", "--ckpt_path", run)
    expected = np.sqrt(uncalibrated) / np.sqrt(uncalibrated).sum(axis=1, keepdims=True)
    # The tolerance allows for the rounding of `uncalibrated` in predictions.csv.
    np.testing.assert_allclose(read_predictions(run, "val")[1], expected, atol=1e-3)
    run_mien("ensemble", run, "--run_dir", tmp_path / "ensemble")
    np.testing.assert_allclose(
        read_uncalibrated(tmp_path / "ensemble", "val"), uncalibrated, atol=1e-5
    )


def test_ensemble_rejects_members_with_different_splits(faces, tmp_path):
    members = [
        run_fit(faces, tmp_path / str(seed), *CLASS_DIRECTORY_OPTIONS, "--data.split_seed", seed)
        for seed in (0, 1)
    ]
    with pytest.raises(MienError, match="data or split"):
        run_mien("ensemble", *members, "--run_dir", tmp_path / "output")


@pytest.mark.parametrize(
    ("config", "write_dataset", "class_count"),
    [
        ("ckplus", synthetic.write_ckplus, 6),
        ("ckplus", synthetic.write_ckplus48, 6),
        ("jaffe", synthetic.write_jaffe, 7),
    ],
)
def test_ckplus_and_jaffe_are_split_by_subject(tmp_path, config, write_dataset, class_count):
    run = run_fit(
        write_dataset(tmp_path / "data"), tmp_path / "run", "--config", f"cnn_sift/{config}"
    )
    run_mien("test", "--ckpt_path", run)
    val_groups, test_groups = (
        {row["group"] for row in read_predictions(run, split)[0]} for split in ("val", "test")
    )
    assert val_groups and test_groups and not val_groups & test_groups
    assert len(read_results(run)["classes"]) == class_count
    assert read_results(run)["test"]["grouping"] == "grouped"


def test_ferplus_loss_uses_vote_distributions(fer, tmp_path):
    run = run_fit(
        fer, tmp_path / "run", "--data.dataset", "ferplus", "--trainer.precision", "32-true"
    )
    rows, _ = read_predictions(run, "val")
    classes, log_probabilities = read_results(run)["classes"], np.log(read_uncalibrated(run, "val"))
    label_log_probabilities = log_probabilities[
        range(len(rows)), [classes.index(row["label"]) for row in rows]
    ]
    loss = -(
        0.8 * label_log_probabilities + 0.2 * log_probabilities[:, classes.index("neutral")]
    ).mean()
    assert loss == pytest.approx(min(read_curve(run, "val_loss")), abs=1e-4)


def test_cooldown_decays_the_learning_rate_linearly(fer, tmp_path):
    options = ("--trainer.max_epochs", 4, "--model.cooldown", 0.5, "--trainer.callbacks", "[]")
    run = run_fit(fer, tmp_path / "run", *options, "--model.keep", "last")
    expected = [0.002, 0.002, 0.0012, 0.0002]  # steps 4, 9, 14 and 19 of 20
    assert read_curve(run, "lr") == pytest.approx(expected)
    assert_same_weights(run / "best.ckpt", run / "last.ckpt")


@pytest.mark.parametrize(
    "option",
    [
        ("--trainer.max_steps", 3),
        ("--trainer.limit_val_batches", 1),
        ("--trainer.gradient_clip_val", 1),
        ("--trainer.fast_dev_run", "true"),
        ("--trainer.num_sanity_val_steps", 2),
    ],
)
def test_trainer_options_do_not_limit_the_final_evaluation(fer, tmp_path, option):
    assert read_results(run_fit(fer, tmp_path / "run", *option))["val"]["n"] == 35


def test_module_and_datamodule_work_with_a_plain_trainer(fer, tmp_path):
    datamodule = ExpressionDataModule(root=str(fer), dataset="fer2013", batch_size=16)
    module = CnnSift(widths=(8, 16, 32), hidden=64, lr=0.002)
    trainer = Trainer(max_epochs=8, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.fit(module, datamodule)
    assert trainer.callback_metrics["val_accuracy"] > 0.5
    assert len(Model.load(next(tmp_path.glob("**/*.ckpt"))).metadata.classes) == 7
