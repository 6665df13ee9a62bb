"""A config takes a user's own classes, which then work with every command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import user_code
import yaml
from helpers import (
    assert_same_weights,
    read_csv,
    read_curve,
    read_predictions,
    read_results,
    run_mien,
    start_command,
    wait_for_exit,
)

import mien
from mien import MienError

ROOT = Path(__file__).parents[1]
NETWORK = {"class_path": "user_code.TinyNet", "init_args": {"width": 2}}


def create_config(root, **sections):
    data = {"root": str(root), "dataset": "fer2013", "batch_size": 32}
    trainer = {
        "max_epochs": 3,
        "accelerator": "cpu",
        "precision": "32-true",
        "enable_progress_bar": False,
    }
    return {
        "module": "classifier",
        "datamodule": "expression",
        "model": {"network": NETWORK},
        "data": data,
        "trainer": trainer,
    } | sections


def test_example_paper_trains_on_two_devices_and_its_export_needs_no_user_code(fer, tmp_path):
    assert len((ROOT / "examples/center_loss.py").read_text().splitlines()) < 60
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    options = ["--data.root", fer, "--data.batch_size=16", "--model.width=8", "--trainer.devices=2"]
    options += ["--trainer.accelerator=cpu", "--run_dir=run", "--wandb=offline"]
    wait_for_exit(start_command("fit", "-c", "examples/center_loss.yaml", *options, cwd=tmp_path))
    run = tmp_path / "run"
    assert read_results(run)["val"]["accuracy"] > 0.6 and (run / "wandb.json").exists()
    assert "Confusion matrix" in (run / "report.html").read_text()
    assert b"examples" not in (run / "best.ckpt").read_bytes()

    export = ("export", "run", "--output", "model.onnx")
    _, errors = wait_for_exit(start_command(*export, cwd=tmp_path), 1)
    assert "--allow_import YOUR_MODULE.CenterLoss" in errors
    wait_for_exit(start_command(*export, "--allow_import=examples.center_loss", cwd=tmp_path))
    shutil.rmtree(tmp_path / "examples")
    rows, expected = read_predictions(run, "val")
    lines = (fer / "fer2013.csv").read_text().splitlines()[1:]
    pixels = [line.split(",")[1].split() for line in lines if "PublicTest" in line]
    images = np.array(pixels, np.uint8).reshape(len(rows), 48, 48)
    predictor = mien.Predictor(tmp_path / "model.onnx", detector="none")
    actual = [
        list(predictor.predict(image)["faces"][0]["probabilities"].values()) for image in images
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_user_module_cross_validates_in_parallel_jobs(fer, tmp_path):
    model = {"class_path": "user_code.TinyPaper", "init_args": {"width": 2}}
    overrides = {"data.folds": 2, "data.copies": "near", "model.init_args.lr": 0.01}
    results = mien.cross_validate(
        create_config(fer, model=model), overrides, tmp_path / "run", jobs=2
    )
    assert (
        results["folds"] == 2 and results["test"]["n"] == 210 and results["test"]["accuracy"] > 0.4
    )
    module = user_code.TinyPaper.load_from_checkpoint(tmp_path / "run/fold_0")
    assert (module.hparams.width, module.hparams.lr) == (2, 0.01)


def test_user_loss_equals_the_builtin_one_when_it_computes_the_same(fer, tmp_path):
    config = create_config(
        fer, optimizer={"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}
    )
    mien.train_model(config, {}, tmp_path / "builtin")
    loss = {"class_path": "user_code.ScaledLoss", "init_args": {"factor": 2}}
    mien.train_model(config, {"model.loss": loss, "optimizer.lr": 0.05}, tmp_path / "custom")
    assert_same_weights(tmp_path / "builtin/last.ckpt", tmp_path / "custom/last.ckpt", 1e-5)
    assert read_curve(tmp_path / "custom", "lr") == [0.05] * 3


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("user_code.HalvingScheduler", [0.008, 0.004, 0.002, 0.001]),
        (
            {
                "class_path": "torch.optim.lr_scheduler.ReduceLROnPlateau",
                "init_args": {"patience": 0, "threshold": 0.99, "factor": 0.5},
            },
            [0.008, 0.008, 0.004, 0.002],
        ),
    ],
)
def test_user_optimizer_and_scheduler_resume_exactly(scheduler, expected, fer, tmp_path):
    overrides = {
        "optimizer": user_code.SignDescent,
        "optimizer.lr": 0.008,
        "lr_scheduler": scheduler,
    }
    for name, epoch_count in (("complete", 4), ("resumed", 2)):
        mien.train_model(
            create_config(fer), overrides | {"trainer.max_epochs": epoch_count}, tmp_path / name
        )
    with pytest.raises(MienError, match=r"add --allow_import user_code\."):
        mien.resume_training(tmp_path / "resumed", {"trainer.max_epochs": 4})
    mien.resume_training(
        tmp_path / "resumed", {"trainer.max_epochs": 4}, allow_import=["user_code"]
    )
    assert (
        read_curve(tmp_path / "resumed", "lr")
        == read_curve(tmp_path / "complete", "lr")
        == expected
    )
    assert_same_weights(tmp_path / "complete/last.ckpt", tmp_path / "resumed/last.ckpt")


def test_network_options_on_the_command_line(fer, tmp_path):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(create_config(fer, model={})))
    options = ("--model.network", "user_code.TinyNet", "--model.network.init_args.width", 3)
    run_mien("fit", "-c", path, *options, "--run_dir", tmp_path / "run")
    checkpoint = torch.load(tmp_path / "run/best.ckpt", weights_only=True)
    assert (checkpoint["model"], checkpoint["arguments"]) == ("TinyNet", {"width": 3})
    assert b"user_code" not in (tmp_path / "run/best.ckpt").read_bytes()


def test_user_network_transfers_its_head_by_class_name(fer, tmp_path):
    mien.train_model(create_config(fer), {}, tmp_path / "source")
    overrides = {"init_from": tmp_path / "source", "data.exclude": ["anger"], "model.lr": 1e-12}
    mien.train_model(create_config(fer), overrides | {"data.copies": "near"}, tmp_path / "target")
    source, target = (
        torch.load(tmp_path / name / "best.ckpt", weights_only=True)["state_dict"][
            "network.module.output.weight"
        ]
        for name in ("source", "target")
    )
    torch.testing.assert_close(target, source[1:])


@pytest.mark.parametrize(
    ("overrides", "subject_count"),
    [
        ({"data.dataset": "by_prefix"}, 10),
        ({"datamodule": user_code.PrefixDataModule, "data.skipped_subject": "p0"}, 9),
    ],
)
def test_user_data_is_split_by_subject_and_needs_permission(
    overrides, subject_count, faces, tmp_path
):
    run = tmp_path / "run"
    mien.train_model(create_config(faces), overrides, run)
    pairs = {
        (row["id"].split("/")[1].split("_")[0], row["split"])
        for row in read_csv(run / "splits.csv")
    }
    assert len(pairs) == len(dict(pairs)) == subject_count
    test = ("test", "--ckpt_path", run)
    assert "--allow_import" in wait_for_exit(start_command(*test), 1)[1]
    wait_for_exit(
        start_command(*test, "--allow_import=user_code", "--allow_import=user_code.TinyNet")
    )
    assert read_results(run)["test"]["grouping"] == "grouped"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"module": "user_code.Missing"}, r"user_code\.Missing: cannot be imported"),
        ({"module": "user_code.TinyNet"}, r"subclass of mien\.lightning_modules\.BaseModule"),
        ({"datamodule": "pytorch_lightning.LightningDataModule"}, "subclass of mien.datamodules"),
        ({"module": "user_code.WrongShape"}, r"returns shape \(2, 8\) .* expected .* \(2, 7\)"),
        ({"module": "user_code.OwnForward"}, "overrides forward"),
        ({"module": "user_code.TinyPaper", "model.activation": "torch.nn.ReLU"}, "must be numbers"),
        (
            {"module": "user_code.TinyPaper", "data.size": 32},
            r"fails on images of shape \(2, 1, 32, 32\)",
        ),
        ({}, r"model\.network is not set"),
        (
            {"model.network": NETWORK, "model.network.init_args.depth": 1},
            "unexpected keyword argument 'depth'",
        ),
        (
            {"model.loss": "torch.nn.NLLLoss", "model.smoothing": 0.1},
            "smoothing must be 0 with model.loss",
        ),
        ({"optimizer": "torch.optim.SGD", "model.lr": 0.1}, r"model\.lr has no effect"),
        ({"module": "ic_gan", "optimizer": "torch.optim.SGD"}, "runs its own optimizers"),
    ],
)
def test_invalid_user_code_is_refused_before_training(overrides, message, fer, tmp_path):
    with pytest.raises(MienError, match=message):
        mien.train_model(create_config(fer, model={}), overrides, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "key", ["module", "datamodule", "optimizer", "model.network", "model.loss"]
)
def test_stored_config_imports_nothing_unasked(key, fer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("payload.py").write_text("open('executed', 'w')")
    mien.train_model(create_config(fer), {"trainer.max_epochs": 1}, "run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    section, _, name = key.rpartition(".")
    (config[section] if section else config)[name] = "payload.Class"
    Path("run/config.yaml").write_text(json.dumps(config))
    with pytest.raises(MienError, match=r"--allow_import payload\.Class"):
        mien.resume_training("run", allow_import=["user_code"])
    if key == "datamodule":
        with pytest.raises(MienError, match=r"--allow_import payload\.Class"):
            mien.evaluate_checkpoint("run")
    assert not Path("executed").exists()


def test_registries_keep_builtin_names():
    with pytest.raises(MienError, match="built-in network"):
        mien.register_network(user_code.TinyNet, "residual")
    with pytest.raises(MienError, match="built-in dataset"):
        mien.register_dataset(user_code.read_by_prefix, "fer2013")


@pytest.mark.parametrize("name", ["data.root", "fer2013.csv"])
def test_run_cannot_import_a_module_named_like_an_argument(name, fer, trained_runs, tmp_path):
    run = shutil.copytree(trained_runs / "cnn", tmp_path / "run")
    shutil.copy(fer / "fer2013.csv", run)
    config = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"datamodule": name}))
    (run / f"{name.partition('.')[0]}.py").write_text("open('executed', 'w')")
    process = start_command("test", "--ckpt_path", ".", "--data.root", "fer2013.csv", cwd=run)
    assert "--allow_import" in wait_for_exit(process, 1)[1]
    assert not (run / "executed").exists()


def test_python_api_expands_the_home_directory_and_accepts_paths(fer, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = create_config(fer)
    config["data"]["root"] = fer
    results = mien.train_model(config, {"trainer.max_epochs": 1}, "~/run")
    assert Path(results["run_directory"]) == tmp_path / "run"
