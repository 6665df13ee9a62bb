"""Lightning's built-in callbacks and Trainer options work with mien's modules."""

import json
import multiprocessing

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    read_csv,
    read_curve,
    read_results,
    read_weights,
    run_fit,
    run_mien,
)
from pytorch_lightning import Callback, Trainer
from torch.nn.utils import prune

from mien import MienError
from mien.data import synthetic
from mien.lightning_modules import MODULES
from mien.serialization.model import Model


def create_stock_callback_options(name, **arguments):
    return "--trainer.callbacks", json.dumps([{"class_path": name, "init_args": arguments}])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("DeviceStatsMonitor", {}),
        ("EarlyStopping", {"monitor": "val_loss"}),
        ("EMAWeightAveraging", {"decay": 0.5}),
        ("LearningRateMonitor", {}),
        ("ModelCheckpoint", {"monitor": "val_loss", "save_last": True}),
        ("ModelPruning", {"pruning_fn": "l1_unstructured", "amount": 0.1}),
        ("ModelSummary", {}),
        ("RichProgressBar", {}),
        ("SpikeDetection", {}),
        ("StochasticWeightAveraging", {"swa_lrs": 0.001, "swa_epoch_start": 1}),
        ("ThroughputMonitor", {"batch_size_fn": "faults.get_batch_size"}),
        ("Timer", {"duration": "00:01:00:00"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_stock_callback_trains_and_resumes(fer, tmp_path, name, arguments):
    run = run_fit(fer, tmp_path / "run", *create_stock_callback_options(name, **arguments))
    run_mien(
        "fit", "--resume", run, "--trainer.max_epochs", 3, "--allow_import=faults.get_batch_size"
    )
    assert read_curve(run, "epoch") == [1, 2, 3] and read_results(run)["val"]["n"] == 35


@pytest.mark.parametrize("name", ["BackboneFinetuning", "BatchSizeFinder", "LearningRateFinder"])
def test_unsupported_callback_is_rejected_with_an_alternative(fer, tmp_path, name):
    with pytest.raises(MienError, match=f"{name} cannot be used; .*(model|data)\\."):
        run_fit(fer, tmp_path / "run", *create_stock_callback_options(name))
    assert not (tmp_path / "run").exists()


def test_failure_in_the_first_step_leaves_no_files(fer, tmp_path):
    callback = create_stock_callback_options(
        "LambdaCallback", on_train_batch_start="faults.raise_error"
    )
    with pytest.raises(ZeroDivisionError):
        run_fit(fer, tmp_path / "runs/first", *callback)
    assert not list(tmp_path.iterdir())


def test_early_stopping_counts_epochs_across_a_resume(fer, tmp_path):
    callback = create_stock_callback_options("EarlyStopping", monitor="lr", patience=3)
    run = run_fit(fer, tmp_path / "run", *callback)
    run_mien("fit", "--resume", run, "--trainer.max_epochs", 9)
    assert read_curve(run, "epoch") == [1, 2, 3, 4]


def test_stochastic_weight_averaging_updates_batch_norm_under_muon(fer, tmp_path):
    callback = create_stock_callback_options(
        "StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=1
    )
    small_network_options = ("--model.stem=4", "--model.widths=[4, 4]")
    run = run_fit(fer, tmp_path / "run", *callback, *small_network_options, config="fast/quick")
    assert read_results(run)["val"]["n"]


def test_pruned_network_is_saved_with_plain_weights(trained_runs, tmp_path):
    model = Model.load(trained_runs / "cnn/best.ckpt")
    prune.l1_unstructured(model.network.head, "weight", 0.5)
    model.save(tmp_path / "a.ckpt")
    assert torch.equal(
        Model.load(tmp_path / "a.ckpt").network.head.weight, model.network.head.weight
    )


def test_learning_rate_monitor_logs_the_scheduled_rate(fer, tmp_path):
    monitor = create_stock_callback_options("LearningRateMonitor", logging_interval="step")
    run = run_fit(fer, tmp_path / "run", *monitor, "--model.cooldown", 1)
    rows = read_csv(run / "lightning_logs/version_0/metrics.csv")
    learning_rates = [float(row["lr-Adam/pg1"]) for row in rows if not row["epoch"]]
    assert learning_rates == pytest.approx(0.002 * (1 - np.arange(10) / 10))


def test_weight_averaging_determines_the_saved_weights(fer, tmp_path):
    run = run_fit(fer, tmp_path / "averaged", *create_stock_callback_options("WeightAveraging"))
    assert_same_weights(run / "best.ckpt", run / "last.ckpt")
    current_weight = torch.load(run / "last.ckpt")["current_model_state"]["network.head.weight"]
    assert not torch.equal(current_weight, read_weights(run / "best.ckpt")["network.head.weight"])


@pytest.mark.parametrize("name", ["elrcn", "ic_gan_encoder", "stc_nlstm"])
@pytest.mark.parametrize(("clip_value", "is_fused"), [(None, True), (1.0, False)])
def test_gradient_clipping_disables_fused_optimizers(name, clip_value, is_fused):
    module = MODULES[name](**{"optimizer": "adamw"} if name == "stc_nlstm" else {})
    module.network = torch.nn.Linear(1, 1)
    module.trainer = Trainer(gradient_clip_val=clip_value, logger=False, accelerator="cpu")
    assert module.configure_optimizers().defaults["fused"] == is_fused


@pytest.mark.parametrize("config", ["demo/cnn", "smtcnn/paper"])
def test_gradient_clipping_works_under_mixed_precision(fer, boxed_pigs, tmp_path, config):
    options = ["--trainer.gradient_clip_val=1", "--trainer.precision=bf16-mixed"]
    if config == "smtcnn/paper":
        options += ["--model.optimizer=adamw", "--trainer.limit_train_batches=1"]
        options += ["--data.root", boxed_pigs, "--data.scene=64", "--data.val_fraction=0.05"]
    run = run_fit(fer, tmp_path / "run", *options, config=config)
    assert np.isfinite(read_curve(run, "val_loss")).all()


class RecordWorkers(Callback):
    process_ids = set()  # noqa: RUF012

    def on_train_batch_end(self, *_):
        self.process_ids.update(child.pid for child in multiprocessing.active_children())


def test_loader_workers_persist_and_do_not_change_results(fer, tmp_path):
    options = ("--data.transforms=[GaussNoise]", "--trainer.max_epochs=3")
    worker_options = ("--data.num_workers=1", f"--trainer.callbacks+={__name__}.RecordWorkers")
    existing_process_ids = {child.pid for child in multiprocessing.active_children()}
    run = run_fit(fer, tmp_path / "workers", *options, *worker_options)
    assert len(RecordWorkers.process_ids - existing_process_ids) == 1
    assert_same_weights(run / "last.ckpt", run_fit(fer, tmp_path / "none", *options) / "last.ckpt")


def test_evaluation_matches_class_name_synonyms(trained_runs, tmp_path):
    def compute_confusion(root):
        options = ("--data.dataset", "folder", "--data.root", root, "--run_dir", f"{root}-run")
        run_mien("test", "--ckpt_path", trained_runs / "cnn", *options)
        return read_results(root.with_name(f"{root.name}-run"))["test"]["confusion"]

    root = synthetic.write_class_directories(
        tmp_path / "a", range(50, 53), ("anger", "happiness"), manifest=False
    )
    expected = compute_confusion(root)
    (root / "anger").rename(root / "angry")
    (root / "happiness").rename(root / "Happy")
    assert compute_confusion(root.rename(tmp_path / "b")) == expected
