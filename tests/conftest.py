import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from forked import start_fork_server
from helpers import run_fit
from pytorch_lightning import seed_everything

from mien.data import synthetic, synthetic_pigs

# A shell's background jobs ignore Ctrl-C, and would hand that down to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test reads or writes the user's cache or W&B settings."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in (
            "MIEN_CACHE",
            "WANDB_CONFIG_DIR",
            "WANDB_CACHE_DIR",
            "WANDB_DATA_DIR",
            "NETRC",
        ):
            patch.setenv(name, str(home / name))
        start_fork_server()  # before an in-process command replaces its preloaded modules
        yield


@pytest.fixture(autouse=True)
def seed_generators():
    seed_everything(0, verbose=False)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that fills a directory once for all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def build(name, write):
        directory, marker = base / name, base / f"{name}.done"
        with FileLock(base / f"{name}.lock"):
            if not marker.exists():
                write(directory)
                marker.touch()
        return directory

    return build


@pytest.fixture(scope="session")
def fer(build_once):
    """Synthetic, in FER2013's layout: 140 training, 35 validation and 35 test rows."""
    return build_once("fer", lambda directory: synthetic.write_fer2013(directory, subject_count=30))


@pytest.fixture
def faces(tmp_path):
    """Synthetic class directories with a manifest: 3 classes, 10 people, 90 images."""
    return synthetic.write_class_directories(tmp_path / "faces")


@pytest.fixture(scope="session")
def trained_runs(fer, build_once, tmp_path_factory):
    """A finished C run and S run. Tests that write to one copy it first."""

    def train(directory):
        for name in ("cnn", "cnn_sift"):
            run_fit(fer, directory / name, "--trainer.max_epochs", 12, config=f"demo/{name}")

    # Each worker gets a copy, since scoring a run locks it.
    return shutil.copytree(build_once("trained", train), tmp_path_factory.mktemp("copy") / "runs")


@pytest.fixture(scope="session")
def real_fer(tmp_path_factory):
    if not os.environ.get("MIEN_TEST_DATA"):
        pytest.skip("MIEN_TEST_DATA does not name a directory of real data")
    source = Path(os.environ["MIEN_TEST_DATA"], "fer2013").resolve()
    directory = tmp_path_factory.mktemp("real_fer")
    subprocess.run([sys.executable, source / "unpack.py", directory], check=True)
    (directory / "fer2013new.csv").symlink_to(source / "fer2013new.csv")
    yield directory
    (directory / "fer2013.csv").unlink()


@pytest.fixture(scope="session")
def boxed_pigs(build_once):
    return build_once("boxed", synthetic_pigs.write_boxed_pigs)


@pytest.fixture(scope="session")
def detector(boxed_pigs, build_once, tmp_path_factory):
    """A finished run that finds the synthetic pigs."""

    def train(run):
        # After fewer epochs, its boxes may swell as they are followed from frame to frame.
        run_fit(boxed_pigs, run, "--trainer.max_epochs", 20, config="demo/detector")

    return shutil.copytree(build_once("detector", train), tmp_path_factory.mktemp("copy") / "run")
