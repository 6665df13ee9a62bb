"""Detecting the processes that torchrun or SLURM has started, and ending their process group."""

import os
from math import prod
from typing import Any

import torch
from pytorch_lightning.plugins import environments

_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0  # SLURM's ids for batch scripts and salloc shells


def count_launched_ranks() -> int:
    """Return the number of processes that torchrun or SLURM has started; 1 without either."""
    return prod(detect_launcher()[0].values())


def detect_launcher() -> tuple[dict[str, Any], environments.ClusterEnvironment | None]:
    """Read the process layout of torchrun or SLURM, without which each rank would train alone.

    Returns:
        The Trainer's `devices` and `num_nodes`, and any cluster environment that it needs.
    """
    env = os.environ
    if environments.TorchElasticEnvironment.detect():
        world_size, device_count = int(env["WORLD_SIZE"]), int(env["LOCAL_WORLD_SIZE"])
        return {"devices": device_count, "num_nodes": world_size // device_count}, None
    if "SLURM_NTASKS" not in env:
        return {}, None
    task_count, node_count = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    if task_count == 1 or not _is_srun_task():
        return {}, environments.LightningEnvironment()  # mien starts any other ranks itself
    device_count = task_count // node_count
    env.setdefault("SLURM_NTASKS_PER_NODE", str(device_count))  # `srun -n` leaves it unset
    # Lightning's requeueing would write and load checkpoints of its own, in mid-epoch.
    environment = environments.SLURMEnvironment(auto_requeue=False)
    return {"devices": device_count, "num_nodes": node_count}, environment


def _is_srun_task() -> bool:
    """SLURMEnvironment.detect tests the job name, which the tasks of a shell's job inherit."""
    env = os.environ
    if "SLURM_PROCID" not in env:
        return False
    if "SLURM_STEP_ID" not in env:
        return env.get("ENVIRONMENT") != "BATCH"
    # The tasks of an srun inside `srun --pty bash` inherit SLURM_PTY_PORT, but not the terminal.
    is_shell = "SLURM_PTY_PORT" in env and _has_controlling_terminal()
    return 0 <= int(env["SLURM_STEP_ID"]) < _FIRST_RESERVED_STEP_ID and not is_shell


def _has_controlling_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def destroy_process_group() -> None:
    """Call after the last collective operation, so that no rank waits for rank 0's own work.

    A rank that exits without this can abort in gloo's threads.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
