"""Wall time and peak memory of a command that runs in a separate process."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
CLI_PATH = BENCHMARK_DIRECTORY.parent / "cli.py"
# A child inherits its parent's peak RSS, so a minimal launcher process spawns the command.
_LAUNCHER_SCRIPT = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
open(sys.argv[1], "w").write(str(usage.ru_maxrss))
sys.exit(bool(status))
"""


class Usage(NamedTuple):
    """A process's start time as a Unix timestamp, its wall time and its peak RSS."""

    start_time: float
    seconds: float
    peak_gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_gigabytes:.2f} GB peak"


def measure_command(command: list[object], directory: Path, python: str = sys.executable) -> Usage:
    """Run `python` with mien's cache in `directory` and its output in `directory`/log."""
    search_paths = filter(None, [str(BENCHMARK_DIRECTORY), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search_paths),
        "MIEN_CACHE": str(directory / "cache"),
    }
    launcher = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, directory / "peak"]
    arguments = list(map(str, [*launcher, python, *command]))
    start_time = time.time()
    with (directory / "log").open("w") as log:
        process = subprocess.run(arguments, env=environment, stdout=log, stderr=log)
    if process.returncode:
        sys.exit((directory / "log").read_text())
    kibibytes = int((directory / "peak").read_text())
    return Usage(start_time, time.time() - start_time, kibibytes * 1024 / 1e9)
