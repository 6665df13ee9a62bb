"""Time to 65% on FER2013's PublicTest: `fast/quick` against a stock ResNet-18 recipe.

mien's time covers the entire command, with an empty cache. Run it on an idle machine.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measuring import BENCHMARK_DIRECTORY, CLI_PATH, measure_command

TARGET_ACCURACY = 0.65


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="fer2013.csv or its directory")
    parser.add_argument(
        "--times",
        type=float,
        default=5.2,
        help="the stock recipe's time budget, as a multiple of mien's time",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        data_options = ["--data.root", options.root, "--data.protocol", "paper"]
        usage = measure_command(
            [CLI_PATH, "fit", "-c", "fast/quick", *data_options, "--run_dir", directory / "run"],
            directory,
        )
        accuracy = json.loads((directory / "run/results.json").read_text())["val"]["accuracy"]
        print(f"mien: {accuracy:.1%} after {usage}", flush=True)
        if accuracy < TARGET_ACCURACY:
            sys.exit(f"mien did not reach {TARGET_ACCURACY:.0%}")
        measure_command(
            [BENCHMARK_DIRECTORY / "stock_resnet.py", options.root, options.times * usage.seconds],
            directory,
        )
        lines = (directory / "log").read_text().splitlines()
    records = [json.loads(line) for line in lines if line.startswith("{")]
    for record in records:
        print("stock: {accuracy:.1%} after {seconds:.0f} s, {epochs:.1f} epochs".format(**record))
    time_ratios = [
        record["seconds"] / usage.seconds
        for record in records
        if record["accuracy"] >= TARGET_ACCURACY
    ]
    print(f"ratio: at most {time_ratios[0]:.1f}" if time_ratios else f"ratio: over {options.times}")


if __name__ == "__main__":
    main()
