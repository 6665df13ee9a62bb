"""Accuracy and time of fine-tuning `ferplus` on a few hundred faces, against training from scratch.

The faces are cropped from two frames per clip in class directories. Folds are subject-disjoint.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import CLI_PATH, measure_command
from studio import write_faces

FROM_SCRATCH = ["--init_from=null", "--model.lr=0.025", "--model.adam_lr=0.003"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="class directories of clips")
    parser.add_argument("--group_pattern", default=r"/(\d+)-")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        write_faces(options.root, directory / "faces", 2)
        data_options = ["--data.root", directory / "faces"]
        data_options += ["--data.group_pattern", options.group_pattern]
        config_options = ["-c", "fast/finetune", *data_options]
        command = [CLI_PATH, "fit", *config_options, "--run_dir", directory / "fit"]
        print(f"fit: {measure_command(command, directory)}", flush=True)
        for name, overrides in (("scratch", FROM_SCRATCH), ("finetuned", [])):
            fold_options = ["--folds=5", "--jobs=2", "--run_dir", directory / name]
            command = [CLI_PATH, "crossval", *config_options, *fold_options, *overrides]
            measure_command(command, directory)
        command = [CLI_PATH, "compare", directory / "scratch", directory / "finetuned"]
        measure_command(command, directory)
        print((directory / "log").read_text().replace(f"{directory}/", ""))
        command = [CLI_PATH, "test", "--ckpt_path=ferplus", *data_options]
        measure_command([*command, "--run_dir", directory / "zero_shot"], directory)
        metrics = json.loads((directory / "zero_shot/results.json").read_text())["test"]
        print(f"ferplus, zero-shot: {metrics['accuracy']:.1%} {metrics['intervals']['accuracy']}")


if __name__ == "__main__":
    main()
