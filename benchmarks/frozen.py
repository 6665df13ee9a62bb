"""Time the four ResNet-50 models on ArtPhoto, against running the backbone in every epoch.

The study starts with an empty cache, but with the weights downloaded. Run it on an idle machine.
"""

import argparse
import csv
import statistics
import tempfile
from pathlib import Path

from measuring import CLI_PATH, measure_command

TOTAL_EPOCH_COUNT = 4 * 5 * 100  # models x folds x epochs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="ArtPhoto's directory")
    data_options = ["--data.root", parser.parse_args().root]
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        # Any transform, even with p = 0, disables the feature cache for training images.
        overrides = ["--data.transforms", "[{HorizontalFlip: {p: 0}}]", "--trainer.max_epochs", 4]
        command = [CLI_PATH, "fit", "-c", "focal/resnet50", *data_options, *overrides]
        measure_command([*command, "--run_dir", directory / "uncached"], directory)
        with (directory / "uncached/metrics.csv").open() as file:
            epoch_seconds = statistics.median(float(row["seconds"]) for row in csv.DictReader(file))
        (cold_directory := directory / "cold").mkdir()
        study_options = ["--only", "ResNet-50*", "--run_dir", cold_directory / "study"]
        usage = measure_command(
            [CLI_PATH, "study", "focal/study", *data_options, *study_options], cold_directory
        )
    uncached_seconds = epoch_seconds * TOTAL_EPOCH_COUNT
    print(f"mien, {TOTAL_EPOCH_COUNT} epochs: {usage}")
    print(f"uncached: {epoch_seconds:.1f} s per epoch, {uncached_seconds / 3600:.1f} h in total")
    print(f"ratio: {uncached_seconds / usage.seconds:.0f}")


if __name__ == "__main__":
    main()
