"""Time FER2013 epochs of C2 on a GPU, in mien and in stock Lightning with 12 loader workers."""

import argparse
import json
import tempfile
from pathlib import Path

from epoch import measure_mien, measure_training
from measuring import BENCHMARK_DIRECTORY

EPOCH_COUNT = 6  # the first three cover compilation and the capture of CUDA graphs
WORKER_COUNT = 12
MODES = ("eager", "default", "reduce-overhead")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="fer2013.csv or its directory")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="of torch.compile")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        for mode in options.modes:
            callback = {"class_path": "stopwatch.CompileNetwork", "init_args": {"mode": mode}}
            overrides = [f"--trainer.max_epochs={EPOCH_COUNT}"]
            overrides += ["--trainer.callbacks+", json.dumps(callback)]
            mien = measure_mien("cnn_sift/c2", options.root, directory, *overrides)
            arguments = [options.root, directory / "timing.json", EPOCH_COUNT, WORKER_COUNT, mode]
            stock = measure_training([BENCHMARK_DIRECTORY / "stock.py", *arguments], directory)
            mien_throughput, stock_throughput = (
                mien["images_per_second"],
                stock["images_per_second"],
            )
            print(
                f"{mode}: mien {mien_throughput:.0f} images/s, stock Lightning "
                f"{stock_throughput:.0f}, ratio {mien_throughput / stock_throughput:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
