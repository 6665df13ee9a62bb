"""IC-GAN's training step against stock Lightning, and each network's single-image latency.

Run it on an idle machine.
"""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from epoch import measure_mien, measure_training
from measuring import BENCHMARK_DIRECTORY

from mien.inference.loading import load_backend

# Image size, network width and step count
_SCENARIOS = {"small": (64, 16, 40), "paper's width at 64 pixels": (64, 64, 8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="fer2013.csv or its directory")
    parser.add_argument("--study", type=Path, help="a finished ic_gan/study, whose models to time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        for name, (size, width, step_count) in _SCENARIOS.items():
            overrides = [f"--data.size={size}", f"--model.width={width}"]
            overrides.append(f"--trainer.max_steps={step_count}")
            mien_timing = measure_mien("ic_gan/small", options.root, directory, *overrides)
            script = BENCHMARK_DIRECTORY / "stock_ic_gan.py"
            command = [script, options.root, directory / "timing.json", size, width, step_count]
            stock_timing = measure_training(command, directory)
            mien, stock = mien_timing["images_per_second"], stock_timing["images_per_second"]
            ratio = mien / stock
            print(f"{name}: mien {mien:.0f} images/s, stock {stock:.0f}, ratio {ratio:.2f}")
    for run in sorted(options.study.glob("*/seed_0")) if options.study else ():
        model = load_backend(run)
        predict_image = partial(
            model.run_batch, [np.zeros(model.metadata.preprocessing.shape, np.uint8)]
        )
        seconds = np.median(timeit.repeat(predict_image, number=1, repeat=100))
        print(f"{run.parent.name}: {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
