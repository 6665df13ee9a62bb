"""A pet head detector with no box drawn: `prelabel`, `fit`, and `test` on real boxes."""

import argparse
import re
import shutil
from pathlib import Path

import numpy as np
from measuring import CLI_PATH, measure_command

from mien import MienError, evaluate_checkpoint

_TRAINING_COUNT = 80  # images


def evaluate_on_unseen_images(run: Path, images: Path, output_directory: Path) -> None:
    """Print the metrics on `images`, after deleting any that leak."""
    while True:
        try:
            scores = evaluate_checkpoint(run, {"data.root": images}, output_directory)["test"]
            print(
                {name: scores[name] for name in ("n", "ap50", "precision", "recall", "intervals")}
            )
            return
        except MienError as error:
            if not (match := re.search(r"was trained on .* \(such as '(.*)'\)", str(error))):
                raise
            (images / match[1]).unlink()
            (images / match[1]).with_suffix(".xml").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pets", type=Path, help="photos of cats and dogs with Pascal VOC files")
    parser.add_argument("directory", type=Path, help="a new directory for all outputs")
    options = parser.parse_args()
    root, paths = options.directory, sorted(options.pets.glob("*.jpg"))
    paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]
    (root / "held_out").mkdir(parents=True)
    for path in paths[_TRAINING_COUNT:]:
        for file in (path, path.with_suffix(".xml")):
            shutil.copyfile(file, root / "held_out" / file.name)
    prompts, run = ["--prompt=cat head", "--prompt=dog head"], root / "detector"
    data_options = [f"--data.root={root / 'boxes'}", "--data.test_fraction=0"]
    commands: list[list[object]] = [
        ["prelabel", *paths[:_TRAINING_COUNT], *prompts, f"--output={root / 'boxes'}"],
        ["fit", "--config=smtcnn/animals", *data_options, f"--run_dir={run}"],
    ]
    for command in commands:
        usage = measure_command([CLI_PATH, *command], root)
        print(f"{command[0]}: {usage}", *(root / "log").read_text().splitlines()[-4:], sep="\n  ")
    evaluate_on_unseen_images(run, root / "held_out", root / "scores")


if __name__ == "__main__":
    main()
