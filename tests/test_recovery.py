"""Loss spikes, NaN, and runs that are killed."""

import shutil
import signal

import pytest
import torch
from helpers import (
    ALLOW_FAULTS,
    assert_same_weights,
    create_callback_options,
    create_fit_arguments,
    read_curve,
    read_results,
    run_fit,
    run_mien,
    start_command,
    wait_for_exit,
)
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException

from mien.callbacks.loss_spike import LossSpike
from mien.errors import MienError
from mien.runs.directory import RunDirectory
from mien.serialization.model import Model

WORKER_OPTIONS = ("--data.transforms", "[{GaussNoise: {p: 0.5}}]", "--data.num_workers", 1)


def test_loss_spike_reproduces_the_example_schedule_of_the_paper(fer, tmp_path):
    callback = create_callback_options(
        "ScriptedLoss", losses=[1, 0.8, 0.87, 0.9, 0.7, 0.8], dump=str(tmp_path)
    )
    run = run_fit(fer, tmp_path / "run", *callback, "--model.lr", 0.01, "--trainer.max_epochs", 6)
    assert read_curve(run, "rolled_back") == [0, 0, 0, 1, 0, 1]
    assert read_curve(run, "lr") == [0.01] * 4 + [0.009] * 2  # in effect during the epoch
    [optimizer] = torch.load(run / "last.ckpt")["optimizer_states"]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.0081) and not optimizer["state"]
    assert_same_weights(run / "last.ckpt", tmp_path / "epoch4.pt")


def test_learning_rate_reaches_the_floor_at_the_44th_spike():
    module, callback = torch.nn.Linear(1, 1), LossSpike()
    trainer = Trainer(accelerator="cpu", logger=False)
    trainer.optimizers = [torch.optim.Adam(module.parameters(), 0.01)]
    trainer.state.fn = "fit"
    learning_rates = []
    for loss in [1.0] + [2.0] * 45:
        trainer.callback_metrics["val_loss"] = torch.tensor(loss)
        callback.on_validation_end(trainer, module)
        learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])
    assert learning_rates[43] > learning_rates[44] == learning_rates[45] == 1e-4


def test_nan_is_rolled_back_and_training_continues(fer, tmp_path):
    callback = create_callback_options("CorruptHead", epochs=[1], factor="nan")
    run = run_fit(fer, tmp_path / "run", *callback, "--trainer.max_epochs", 4)
    assert read_curve(run, "rolled_back") == [0, 1, 0, 0]
    assert read_curve(run, "val_loss")[3] < read_curve(run, "val_loss")[0]


def test_repeated_nan_stops_the_run_and_keeps_the_best_checkpoint(fer, tmp_path):
    expected_run = run_fit(fer, tmp_path / "healthy")
    callback = create_callback_options("CorruptHead", epochs=list(range(2, 9)), factor="nan")
    with pytest.raises(MienError, match=r"NaN .* epoch 6 .* best\.ckpt is intact"):
        run_fit(fer, tmp_path / "run", *callback, "--trainer.max_epochs", 9)
    assert_same_weights(tmp_path / "run/best.ckpt", expected_run / "best.ckpt")
    run_mien("test", "--ckpt_path", tmp_path / "run")
    assert read_results(tmp_path / "run")["test"]["n"] == 35


def test_nan_in_the_first_epoch_stops_the_run(fer, tmp_path):
    with pytest.raises(MienError, match="no epoch was usable"):
        run_fit(fer, tmp_path / "run", "--model.lr", 1e30)
    assert not list((tmp_path / "run").glob("*.ckpt"))


@pytest.mark.parametrize(
    "extra_options", [("--model.cooldown", 0.5), WORKER_OPTIONS], ids=["cooldown", "workers"]
)
def test_repeatedly_killed_run_resumes_bit_exactly(fer, tmp_path, extra_options):
    options = (
        *create_callback_options("CorruptHead", epochs=[1, 3]),
        "--trainer.max_epochs",
        5,
        *extra_options,
    )
    expected_run, resumed_run = tmp_path / "uninterrupted", tmp_path / "resumed"
    uninterrupted_process = start_command(
        *create_fit_arguments(fer, expected_run, *options, config="demo/cnn_sift")
    )
    fit_arguments = create_fit_arguments(fer, resumed_run, *options, config="demo/cnn_sift")
    wait_for_exit(
        start_command(*fit_arguments, env={"KILL_AT": f"0,{signal.SIGKILL:d}"}), -signal.SIGKILL
    )
    resume_arguments = ("fit", "--resume", resumed_run, *ALLOW_FAULTS)
    wait_for_exit(
        start_command(*resume_arguments, env={"KILL_AT": f"1,{signal.SIGKILL:d}"}), -signal.SIGKILL
    )
    _, stderr = wait_for_exit(
        start_command(*resume_arguments, env={"KILL_AT": f"3,{signal.SIGTERM:d}"}), 1
    )
    assert f"--resume {resumed_run}" in stderr.splitlines()[-1]
    wait_for_exit(start_command(*resume_arguments))
    wait_for_exit(uninterrupted_process)
    assert read_curve(expected_run, "rolled_back") == [0, 1, 0, 1, 0]
    for name in ("best.ckpt", "last.ckpt"):
        assert_same_weights(expected_run / name, resumed_run / name)
    for name in ("epoch", "train_loss", "val_loss", "lr"):
        assert read_curve(expected_run, name) == read_curve(resumed_run, name)
    assert (expected_run / "predictions.csv").read_bytes() == (
        resumed_run / "predictions.csv"
    ).read_bytes()


def test_extending_a_finished_run_deletes_stale_test_results(fer, tmp_path):
    long_run = run_fit(fer, tmp_path / "long", "--trainer.max_epochs", 4)
    short_run = run_fit(fer, tmp_path / "short")
    run_mien("test", "--ckpt_path", short_run)
    before = read_results(short_run)
    run_mien("fit", "--resume", short_run)
    assert read_results(short_run) == before
    run_mien("fit", "--resume", short_run, "--trainer.max_epochs", 4)
    assert_same_weights(long_run / "last.ckpt", short_run / "last.ckpt")
    assert "test" not in read_results(short_run)


def test_resume_accepts_moved_data_and_rejects_changes(faces, tmp_path):
    (faces / "manifest.csv").unlink()
    run = run_fit(faces, tmp_path / "run", "--data.dataset", "folder", "--data.ungrouped", "true")
    resume_arguments = ("fit", "--resume", run, "--data.root", faces.rename(tmp_path / "moved"))
    run_mien(*resume_arguments, "--trainer.max_epochs", 3)
    assert read_curve(run, "epoch") == [1, 2, 3]
    with pytest.raises(MienError, match=r"--model\.lr cannot change"):
        run_mien(*resume_arguments, "--model.lr", 0.1)
    with pytest.raises(MienError, match="already has 3 epochs"):
        run_mien(*resume_arguments, "--trainer.max_epochs", 2)
    with RunDirectory(run).lock(), pytest.raises(MienError, match="another mien command"):
        run_mien(*resume_arguments)
    (tmp_path / "moved/sadness/p0_0.png").unlink()
    with pytest.raises(MienError, match="have changed"):
        run_mien(*resume_arguments)


def test_resume_rejects_finished_epochs_without_last_checkpoint(fer, tmp_path):
    run = RunDirectory(run_fit(fer, tmp_path / "run"))
    run.delete_results()
    run.last.unlink()
    with pytest.raises(MienError, match=r"last\.ckpt: missing"):
        run_mien("fit", "--resume", run.path)


def test_cooldown_stays_linear_when_resumed_with_fewer_steps(fer, tmp_path):
    run = run_fit(fer, tmp_path / "run", "--model.cooldown", 1)
    run_mien(
        "fit", "--resume", run, "--trainer.max_epochs", 4, "--trainer.accumulate_grad_batches", 5
    )
    assert read_curve(run, "lr")[2:] == pytest.approx([0.002 * 6 / 20, 0.002 / 20])


def test_sigterm_during_evaluation_raises_an_error(trained_runs, monkeypatch):
    def raise_sigterm(*_):
        raise SIGTERMException

    monkeypatch.setattr(Model, "predict_probabilities", raise_sigterm)
    with pytest.raises(MienError, match="interrupted; the test scores are not written"):
        run_mien("test", "--ckpt_path", trained_runs / "cnn")


def test_failed_save_keeps_the_previous_checkpoint(trained_runs, tmp_path, monkeypatch):
    path = shutil.copy(trained_runs / "cnn/best.ckpt", tmp_path / "best.ckpt")

    def raise_disk_full(_, file):
        file.write(b"partial")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", raise_disk_full)
    with pytest.raises((OSError, MienError), match="No space"):
        Model.load(path).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same_weights(path, trained_runs / "cnn/best.ckpt")
