"""The Python API gives what the commands give."""

import logging
import sys
import warnings

import pytest
from helpers import assert_same_weights, read_results, run_fit, run_mien

import mien
from mien import MienError


def create_overrides(root, **trainer_options):
    options = {"max_epochs": 2, "accelerator": "cpu"} | trainer_options
    return {"data.root": root} | {f"trainer.{key}": value for key, value in options.items()}


def test_train_and_evaluate_match_the_command_line(fer, tmp_path):
    expected = run_fit(fer, tmp_path / "cli", "--model.widths=[4,4,4]", "--data.exclude=[fear]")
    run_mien("test", "--ckpt_path", expected)
    overrides = create_overrides(fer) | {"model.widths": (4, 4, 4), "data.exclude": ["fear"]}
    results = mien.train_model("demo/cnn", overrides, str(tmp_path / "api"))
    assert results["val"] == read_results(expected)["val"] and "test" not in results
    results = mien.evaluate_checkpoint(results["run_directory"])
    assert results["test"] == read_results(expected)["test"]
    for name in ("predictions.csv", "config.yaml"):
        assert (tmp_path / "api" / name).read_bytes() == (expected / name).read_bytes()


def test_two_devices_run_in_a_subprocess_and_match_one(fer, tmp_path):
    overrides = {"model.dropout": [0, 0, 0], "model.dense_dropout": 0, "model.optimizer": "sgd"}
    for count in (1, 2):
        options = create_overrides(fer, devices=count, precision="32-true") | overrides
        assert mien.train_model("demo/cnn", options, tmp_path / str(count))["val"]["n"] == 35
    assert_same_weights(tmp_path / "1/last.ckpt", tmp_path / "2/last.ckpt", 1e-5)


def test_training_restores_the_host_process(fer, tmp_path):
    level, filters = logging.getLogger("pytorch_lightning").level, list(warnings.filters)
    mien.train_model({"base": "demo/cnn"}, create_overrides(fer), tmp_path / "run")
    assert (logging.getLogger("pytorch_lightning").level, warnings.filters) == (level, filters)
    assert sys.float_info.min / float(len(filters) + 2) > 0  # denormals are not flushed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trainer.max_epoch": 1}, r"did you mean --trainer\.max_epochs"),
        ({"model.lr": -1}, r"model\.lr must be above 0, not -1"),
        ({"data.warp": object()}, "must be a plain value"),
    ],
)
def test_bad_override_raises_mien_error(overrides, message, fer, tmp_path):
    with pytest.raises(MienError, match=message):
        mien.train_model("demo/cnn", create_overrides(fer) | overrides, tmp_path / "run")


@pytest.mark.parametrize("in_file", [False, True])
def test_released_callback_class_path_still_works(in_file, fer, tmp_path):
    callback = "callbacks.gamma_schedule.GammaSchedule"
    (path := tmp_path / "old.yaml").write_text(
        f"base: demo/cnn\ntrainer: {{callbacks: [{callback if in_file else ''}]}}"
    )
    overrides = (
        create_overrides(fer)
        | {"model.gamma": 2}
        | ({} if in_file else {"trainer.callbacks": callback})
    )
    mien.train_model(path, overrides, tmp_path / "run")
    assert ",0.4," in (tmp_path / "run/metrics.csv").read_text()
