"""Time one FER2013 epoch of C2 in mien and in stock Lightning, and mien's start-up.

Every measurement runs in a separate process. Run it on an idle machine.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from measuring import BENCHMARK_DIRECTORY, CLI_PATH, measure_command


def measure_training(command: list[object], directory: Path) -> dict[str, float]:
    """Run a command whose Stopwatch writes to `directory`/timing.json. Uses the last 3 epochs."""
    usage = measure_command(command, directory)
    timing = json.loads((directory / "timing.json").read_text())
    return {
        "images_per_second": median(timing["images_per_second"][-3:]),
        "first_step": timing["first_step"] - usage.start_time,
        "gigabytes": usage.peak_gigabytes,
    }


def measure_mien(config: str, root: str, directory: Path, *overrides: str) -> dict[str, float]:
    """Measure one epoch of `mien fit`, unless `overrides` set another length."""
    stopwatch = {
        "class_path": "stopwatch.Stopwatch",
        "init_args": {"path": str(directory / "timing.json")},
    }
    with tempfile.TemporaryDirectory(dir=directory) as run_directory:
        command = [CLI_PATH, "fit", "-c", config, "--run_dir", run_directory, "--data.root", root]
        options = ["--trainer.max_epochs=1", "--trainer.callbacks+", json.dumps(stopwatch)]
        return measure_training([*command, *options, *overrides], directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="fer2013.csv or its directory")
    root = parser.parse_args().root
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        for config in ("cnn_sift/c2", "cnn_sift/s3"):
            for cache_state in ("cold", "warm"):
                timing = measure_mien(config, root, directory, "--trainer.max_steps=1")
                seconds = timing["first_step"]
                print(
                    f"{config}, {cache_state} cache: first step after {seconds:.1f} s", flush=True
                )
        mien = measure_mien("cnn_sift/c2", root, directory)
        stock = measure_training(
            [BENCHMARK_DIRECTORY / "stock.py", root, directory / "timing.json"], directory
        )
    for name, timing in (("mien", mien), ("stock Lightning", stock)):
        print(
            f"{name}: {timing['images_per_second']:.0f} images/s, {timing['gigabytes']:.2f} GB peak"
        )
    print(f"ratio: {mien['images_per_second'] / stock['images_per_second']:.2f}")


if __name__ == "__main__":
    main()
