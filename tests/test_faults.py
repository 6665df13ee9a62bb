"""Signals, full disks and corrupt caches lose no data, and errors give a recovery command."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from forked import ForkedCommand
from helpers import (
    ALLOW_FAULTS,
    CHILD_ENVIRONMENT,
    create_callback_options,
    create_fit_arguments,
    read_curve,
    read_weights,
    run_fit,
    run_mien,
    start_command,
    wait_for_exit,
)

from mien.errors import format_error
from mien.io.cache import list_cache_entries, load_cached_array

CLASS_DIRECTORY_OPTIONS = ("--data.dataset", "folder")
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MIEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_until_signal(owner, name, call_number, signal_number, *arguments):
    """Run a command that sends itself a signal in call `call_number` of `owner.name`."""
    script = Path(__file__).with_name("run_until_signal.py")
    command = map(str, (script, owner, name, call_number, signal_number, *arguments))
    process = ForkedCommand(list(command), os.environ | CHILD_ENVIRONMENT, None)
    _, stderr = process.communicate(timeout=200)
    assert process.returncode and "Traceback" not in stderr, stderr[-2000:]
    return stderr


@contextmanager
def limit_file_size(size):
    """Emulate a full disk by limiting every file to `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("signal_number", STOP_SIGNALS[1:])
def test_signal_during_caching_leaves_no_partial_entry(faces, tmp_path, signal_number):
    command = create_fit_arguments(faces, tmp_path / "run", *CLASS_DIRECTORY_OPTIONS)
    stderr = run_until_signal("mien.data.decoding", "read_image", 40, int(signal_number), *command)
    assert signal_number == signal.SIGKILL or "repeat the command" in stderr
    run_mien(*command)
    assert len(read_curve(tmp_path / "run", "epoch")) == 2
    assert not any(entry.suffix for entry in list_cache_entries())


@pytest.mark.parametrize("signal_number", STOP_SIGNALS)
def test_signal_during_checkpoint_save_leaves_run_resumable(fer, tmp_path, signal_number):
    options = ("--model.keep", "last")  # so that the fourth save is the second epoch's last.ckpt
    stderr = run_until_signal(
        "torch",
        "save",
        4,
        int(signal_number),
        *create_fit_arguments(fer, tmp_path / "run", *options),
    )
    assert (
        signal_number == signal.SIGKILL
        or f"go on with `mien fit --resume {tmp_path / 'run'}`" in stderr
    )
    assert read_weights(tmp_path / "run/last.ckpt")
    run_mien("fit", "--resume", tmp_path / "run")
    expected_run = run_fit(fer, tmp_path / "uninterrupted", *options)
    assert read_curve(tmp_path / "run", "val_loss") == pytest.approx(
        read_curve(expected_run, "val_loss"), abs=1e-3
    )
    assert not list((tmp_path / "run").glob(".*.part"))


def test_full_disk_error_names_the_file_and_keeps_the_checkpoint(faces, tmp_path, cache_directory):
    no_progress_bar = ("--trainer.enable_progress_bar", "false")
    with pytest.raises(OSError) as cache_error, limit_file_size(50_000):
        run_fit(faces, tmp_path / "run", *CLASS_DIRECTORY_OPTIONS, *no_progress_bar)
    message = format_error(cache_error.value)
    assert str(cache_directory) in message and "mien cache --clear" in message
    run = run_fit(faces, tmp_path / "run", *CLASS_DIRECTORY_OPTIONS)
    before = (run / "last.ckpt").read_bytes()
    with pytest.raises(OSError) as save_error, limit_file_size(len(before) // 2):
        run_mien("fit", "--resume", run, "--trainer.max_epochs", 3, *no_progress_bar)
    message = format_error(save_error.value)
    assert message.startswith(f"{run / 'last.ckpt'}: File too large; go on with")
    assert (run / "last.ckpt").read_bytes() == before
    run_mien("fit", "--resume", run, "--trainer.max_epochs", 3)
    assert read_curve(run, "epoch") == [1, 2, 3]


def test_commands_do_not_write_to_the_data_root(faces, tmp_path):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in (faces, *faces.rglob("*"))}

    before = read_mtimes()
    run_mien("audit", "--data.root", faces)
    run_mien(
        "test", "--ckpt_path", run := run_fit(faces, tmp_path / "run", *CLASS_DIRECTORY_OPTIONS)
    )
    run_mien("predict", faces, "--model", run)
    assert read_mtimes() == before


def test_concurrent_processes_build_a_cache_entry_once(tmp_path):
    script = (
        "import time, numpy; from mien.io.cache import load_cached_array;"
        "build = lambda: (print('built'), time.sleep(1), numpy.arange(5))[-1];"
        "print(load_cached_array('test', 'a' * 32, build).sum())"
    )
    processes = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert sorted(wait_for_exit(process)[0] for process in processes) == ["10\n", "built\n10\n"]


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda file: file.unlink(),
        lambda file: os.truncate(file, 130),
        lambda file: (np.save(file, np.zeros(5, int)), os.utime(file, (1, 1))),
    ],
)
def test_corrupt_cache_entry_is_rebuilt(corrupt_file):
    load_cached_array("test", "a" * 32, lambda: np.arange(5))
    corrupt_file(list_cache_entries()[0] / "array.npy")
    assert load_cached_array("test", "a" * 32, lambda: np.arange(5)).tolist() == [0, 1, 2, 3, 4]


def test_cache_clear_keeps_unrelated_directories(cache_directory, capsys):
    load_cached_array("test", "a" * 32, lambda: np.zeros(250_000))
    (cache_directory / "user-2020-photos").mkdir()
    run_mien("cache")
    assert capsys.readouterr().out.split() == [
        "2.0",
        "MB",
        "test",
        "2.0",
        "MB",
        "in",
        str(cache_directory),
    ]
    run_mien("cache", "--clear")
    assert [path.name for path in cache_directory.iterdir() if path.is_dir()] == [
        "user-2020-photos"
    ]


def test_killed_rank_stops_the_run_and_leaves_it_resumable(fer, tmp_path):
    options = ("--trainer.devices", 2, *create_callback_options("CorruptHead", epochs=[]))
    kill_environment = {"KILL_AT": f"1,{signal.SIGKILL}", "KILL_RANK": "1"}
    _, stderr = wait_for_exit(
        start_command(*create_fit_arguments(fer, tmp_path / "run", *options), env=kill_environment),
        1,
    )
    assert "another process of this run died" in stderr.splitlines()[-1] and "--resume" in stderr
    run_mien("fit", "--resume", tmp_path / "run", "--trainer.devices", 1, *ALLOW_FAULTS)
    assert read_curve(tmp_path / "run", "epoch") == [1, 2]
