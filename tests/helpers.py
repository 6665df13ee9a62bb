import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from forked import ForkedCommand
from scipy.special import softmax

from mien.cli.main import run_command

CLI_PATH = Path(__file__).parents[1] / "cli.py"
# Child processes can import the callbacks in faults.py; one thread each suits two cores.
_PYTHON_PATH = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
CHILD_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(_PYTHON_PATH), "OMP_NUM_THREADS": "1"}
ALLOW_FAULTS = ("--allow_import", "faults.CorruptHead")


def run_mien(*arguments):
    run_command([str(argument) for argument in arguments])


def create_fit_arguments(root, run, *options, config="demo/cnn"):
    defaults = ["--trainer.max_epochs", 2, "--trainer.accelerator", "cpu"]
    return ["fit", "--config", config, "--data.root", root, "--run_dir", run, *defaults, *options]


def run_fit(root, run, *options, config="demo/cnn"):
    run_mien(*create_fit_arguments(root, run, *options, config=config))
    return run


def start_command(*arguments, env=None, cwd=None):
    """Start a command in a process of its own."""
    environment = os.environ | CHILD_ENVIRONMENT | (env or {})
    return ForkedCommand(list(map(str, (CLI_PATH, *arguments))), environment, cwd)


def start_interpreter(*arguments, launcher=(), env=None, cwd=None):
    """As `start_command`, for tests of imports, signals at start-up, and nested worker pools."""
    return subprocess.Popen(
        [sys.executable, *map(str, (*launcher, CLI_PATH, *arguments))],
        env=os.environ | CHILD_ENVIRONMENT | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_exit(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, stderr[-3000:]
    return stdout, stderr


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def create_callback_options(name, **arguments):
    """Options that put one of faults.py's callbacks ahead of the loss-spike callback."""
    fault = {"class_path": f"faults.{name}", "init_args": arguments}
    return "--trainer.callbacks", json.dumps([fault, "mien.callbacks.loss_spike.LossSpike"])


def read_results(run):
    return json.loads((run / "results.json").read_text())


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_predictions(run, split):
    """The text columns and the probabilities of one split."""
    rows = [row for row in read_csv(run / "predictions.csv") if row["split"] == split]
    text_columns = [{k: v for k, v in row.items() if not k.startswith("p_")} for row in rows]
    return text_columns, np.array(
        [[float(row[k]) for k in row if k.startswith("p_")] for row in rows]
    )


@np.errstate(divide="ignore")
def apply_temperature(probabilities, temperature):
    return softmax(np.log(probabilities) / temperature, axis=1)


def read_uncalibrated(run, split):
    return apply_temperature(read_predictions(run, split)[1], 1 / read_results(run)["temperature"])


def read_curve(run, name):
    return [float(row[name]) for row in read_csv(run / "metrics.csv")]


def read_weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(read_weights(first), read_weights(second), rtol=0, atol=tolerance)
