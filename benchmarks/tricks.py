"""A small-scale ablation study of `fast/best` on FER2013's PublicTest.

A quarter of the images train a network with a quarter of the parameters. Each run disables one
technique. Run it again with the same directory to resume.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import CLI_PATH, measure_command

SMALL_SCALE_OVERRIDES = {
    "data.protocol": "paper",
    "data.train_size": 7168,
    "data.batch_size": 128,
    "model.stem": 16,
    "model.widths": "[32, 64, 128]",
    "model.weight_decay": 0.2,
    "trainer.max_epochs": 20,
}
ABLATIONS: dict[str, dict[str, object]] = {
    "nothing": {},
    "Muon": {"model.muon": False},
    "fine layout": {"model.layout": "coarse"},
    "warp and flip": {f"data.warp.{name}": 0 for name in ("rotate", "scale", "shift")}
    | {"data.warp.flip": False},
    "erasing": {"data.warp.erase": 0},
    "self-distillation": {"model.distil": 0},
    "smoothing": {"model.smoothing": 0},
    "warm-up and cooldown": {"model.warmup": 0, "model.cooldown": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="fer2013.csv or its directory")
    parser.add_argument("directory", type=Path, help="the output directory for the runs")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    options.directory.mkdir(parents=True, exist_ok=True)

    def run_ablation(name: str) -> str:
        """Train or resume one ablation unless it has finished, and format its accuracy."""
        results_path = options.directory / name / "results.json"
        overrides = [
            f"--{key}={value}" for key, value in (SMALL_SCALE_OVERRIDES | ABLATIONS[name]).items()
        ]
        new_run_options = ["-c", "fast/best", "--data.root", options.root, *overrides, "--run_dir"]
        if not results_path.exists():
            arguments = (
                ["--resume"] if results_path.with_name("config.yaml").exists() else new_run_options
            )
            measure_command([CLI_PATH, "fit", *arguments, results_path.parent], options.directory)
        return f"without {name}: {json.loads(results_path.read_text())['val']['accuracy']:.1%}"

    with ThreadPoolExecutor(options.jobs) as pool:
        for line in pool.map(run_ablation, ABLATIONS):
            print(line, flush=True)


if __name__ == "__main__":
    main()
