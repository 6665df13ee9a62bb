"""DDP on CPU processes, compared with single-process runs."""

import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ALLOW_FAULTS,
    assert_same_weights,
    create_callback_options,
    create_fit_arguments,
    find_free_port,
    read_curve,
    read_predictions,
    read_results,
    run_fit,
    run_mien,
    start_command,
    start_interpreter,
    wait_for_exit,
)
from pytorch_lightning import Callback

from mien.errors import MienError
from mien.tasks import DETECTION
from mien.training import launchers
from mien.training.trainers import translate_trainer_errors

# No dropout and fp32, so that ranks can match one process.
# 140 samples in batches of 139 leave one rank without a sample in the last batch.
DETERMINISTIC_OPTIONS = (
    *("--model.dropout", "[0, 0, 0]", "--model.dense_dropout", 0),
    *("--trainer.precision", "32-true", "--data.batch_size", 139),
)
CPU_OPTIONS = ("--trainer.accelerator", "cpu")


def launch_with_devices(*arguments):
    return [start_command(*arguments, "--trainer.devices", 2)]


def launch_with_torchrun(*arguments):
    launcher = ("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1")
    rendezvous = ("--master-addr=127.0.0.1", f"--master-port={find_free_port()}")
    return [
        start_interpreter(*arguments, launcher=(*launcher, *rendezvous, f"--node-rank={rank}"))
        for rank in (0, 1)
    ]


def launch_with_torchrun_variables(*arguments):
    """Set the variables that torchrun sets, for one process on each of two nodes."""
    environment = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    environment |= {
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    return [
        start_command(*arguments, env=environment | {"RANK": rank, "GROUP_RANK": rank})
        for rank in "01"
    ]


def launch_with_srun_variables(*arguments):
    """Set the variables that srun sets, for one task on each of two nodes, in a shell's job."""
    environment = {
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "2",
        "SLURM_STEP_ID": "0",
        "SLURM_LOCALID": "0",
    }
    environment |= {
        "SLURM_JOB_NAME": "bash",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    return [
        start_command(*arguments, env=environment | {"SLURM_PROCID": rank, "SLURM_NODEID": rank})
        for rank in "01"
    ]


def launch_with_sbatch_variables(*arguments):
    """Emulate a batch script that has four tasks and calls mien without srun."""
    environment = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}
    return [start_command(*arguments, "--trainer.devices", 2, env=environment)]


@pytest.fixture(autouse=True)
def restrict_gloo_to_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(
    "launch", [launch_with_devices, launch_with_torchrun, launch_with_srun_variables]
)
def test_two_rank_training_matches_one_process(fer, tmp_path, launch):
    processes = launch(
        *create_fit_arguments(fer, tmp_path / "ddp", *DETERMINISTIC_OPTIONS, config="demo/cnn_sift")
    )
    stdout = "".join(wait_for_exit(process)[0] for process in processes)
    single_run = run_fit(fer, tmp_path / "single", *DETERMINISTIC_OPTIONS, config="demo/cnn_sift")
    assert stdout.count("run directory") == 1
    for name in ("train_loss", "val_loss", "val_accuracy"):
        assert read_curve(tmp_path / "ddp", name) == pytest.approx(
            read_curve(single_run, name), abs=1e-4
        )
    np.testing.assert_allclose(
        read_predictions(tmp_path / "ddp", "val")[1],
        read_predictions(single_run, "val")[1],
        atol=1e-4,
    )


@pytest.mark.parametrize("launch", [launch_with_devices, launch_with_torchrun_variables])
def test_two_rank_evaluation_of_odd_sample_count_matches_one_process(
    trained_runs, tmp_path, launch
):
    single_run, ddp_run = (
        shutil.copytree(trained_runs / "cnn_sift", tmp_path / name) for name in ("single", "ddp")
    )
    for process in launch(
        "test", "--ckpt_path", ddp_run / "best.ckpt", "--data.batch_size", 17, *CPU_OPTIONS
    ):
        wait_for_exit(process)
    run_mien("test", "--ckpt_path", single_run / "best.ckpt", *CPU_OPTIONS)
    assert read_results(single_run)["test"]["n"] == 35
    assert read_results(ddp_run) == read_results(single_run)
    assert read_predictions(ddp_run, "test")[0] == read_predictions(single_run, "test")[0]
    np.testing.assert_allclose(
        read_predictions(ddp_run, "test")[1], read_predictions(single_run, "test")[1], atol=1e-5
    )


@pytest.mark.parametrize("launch", [launch_with_sbatch_variables, launch_with_torchrun_variables])
def test_all_ranks_apply_the_loss_spike_decision_of_rank_zero(fer, tmp_path, launch):
    callback = create_callback_options("ScriptedLoss", losses=[1, 2, 0.5, 0.9], dump=str(tmp_path))
    for process in launch(
        *create_fit_arguments(fer, tmp_path / "run", *callback, "--trainer.max_epochs", 4)
    ):
        wait_for_exit(process)
    for name in ("rank0.pt", "rank1.pt"):
        assert_same_weights(tmp_path / name, tmp_path / "epoch2.pt")
        assert torch.load(tmp_path / name)["lr"] == pytest.approx(0.002 * 0.81)


def test_killed_ddp_run_resumes_bit_exactly(fer, tmp_path):
    options = (
        *create_callback_options("CorruptHead", epochs=[1]),
        "--trainer.max_epochs",
        4,
        "--trainer.devices",
        2,
    )
    wait_for_exit(start_command(*create_fit_arguments(fer, tmp_path / "uninterrupted", *options)))
    kill_environment = {"KILL_AT": f"2,{signal.SIGKILL:d}"}
    wait_for_exit(
        start_command(
            *create_fit_arguments(fer, tmp_path / "resumed", *options), env=kill_environment
        ),
        -signal.SIGKILL,
    )
    wait_for_exit(start_command("fit", "--resume", tmp_path / "resumed", *ALLOW_FAULTS))
    assert_same_weights(tmp_path / "uninterrupted/last.ckpt", tmp_path / "resumed/last.ckpt")


def test_nan_stops_all_ranks_with_one_message(fer, tmp_path):
    [process] = launch_with_devices(
        *create_fit_arguments(fer, tmp_path / "run", "--model.lr", 1e30)
    )
    _, stderr = wait_for_exit(process, 1)
    assert stderr.count("mien: ") == 1 and "Traceback" not in stderr


@pytest.mark.parametrize(
    ("variables", "has_terminal", "expected"),
    [
        ({"SLURM_JOB_NAME": "interactive", "SLURM_STEP_ID": "0"}, False, 4),
        ({"SLURM_JOB_NAME": "bash", "SLURM_STEP_ID": "1", "SLURM_PTY_PORT": "1"}, False, 4),
        ({"SLURM_JOB_NAME": "bash", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "1"}, True, 1),
        ({"SLURM_JOB_NAME": "interactive", "SLURM_STEP_ID": "4294967290"}, False, 1),
        ({"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"}, False, 4),
        ({"ENVIRONMENT": "BATCH"}, False, 1),
    ],
    ids=["salloc_srun", "pty_srun", "pty_shell", "salloc_shell", "sbatch_srun", "sbatch"],
)
def test_only_srun_tasks_count_as_launched_ranks(monkeypatch, variables, has_terminal, expected):
    monkeypatch.setattr("os.environ", {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", **variables})
    monkeypatch.setattr(launchers, "_has_controlling_terminal", lambda: has_terminal)
    assert launchers.count_launched_ranks() == expected


@pytest.mark.parametrize("rank", [0, 1])
def test_nccl_error_keeps_its_cause_on_every_rank(rank):
    trainer = SimpleNamespace(world_size=2, global_rank=rank, is_global_zero=rank == 0)
    cause = "NCCL error: invalid usage\nDuplicate GPU detected"
    expected = f"^rank {rank}: NCCL error: invalid usage Duplicate GPU detected$"
    with pytest.raises(MienError, match=expected), translate_trainer_errors(trainer, "resume"):
        raise RuntimeError(cause)


class ReportProcessGroup(Callback):
    """Prints whether other ranks could be waiting while rank 0 searches for the threshold."""

    def on_fit_end(self, trainer, module):
        fit_postprocessor = type(DETECTION).fit_postprocessor

        def report_and_fit(*arguments, **options):
            print("process group during threshold search:", torch.distributed.is_initialized())
            return fit_postprocessor(*arguments, **options)

        type(DETECTION).fit_postprocessor = report_and_fit


def test_threshold_search_runs_after_process_group_is_destroyed(boxed_pigs, tmp_path):
    callback = ("--trainer.callbacks", f"{__name__}.ReportProcessGroup", "--trainer.devices", 2)
    command = create_fit_arguments(boxed_pigs, tmp_path / "run", *callback, config="demo/detector")
    stdout, _ = wait_for_exit(start_command(*command, "--trainer.limit_train_batches", 2))
    assert "process group during threshold search: False" in stdout
