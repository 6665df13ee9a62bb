"""Make a run's model a bundled one, with its ONNX file."""

import argparse
from pathlib import Path

import numpy as np
import torch

from mien.pretrained import EMBEDDER_PATH
from mien.runs.directory import RunDirectory
from mien.serialization.checkpoint_file import read_checkpoint, write_checkpoint
from mien.serialization.migrations import CHECKPOINT_FORMAT, migrate_metadata
from mien.serialization.onnx_export import export_model
from mien.training.int8_export import export_int8


def pack_checkpoint(run: RunDirectory, output_path: Path, options: argparse.Namespace) -> None:
    """Store matrices and filters in fp16. Batch-norm statistics may not fit, so they stay fp32."""
    checkpoint = migrate_metadata(read_checkpoint(run.best), run.best, is_onnx=False)
    checkpoint["format"] = CHECKPOINT_FORMAT
    weights = checkpoint["state_dict"]
    if options.average_with:
        others = read_checkpoint(RunDirectory(options.average_with).best)["state_dict"]
        weights.update(
            {k: (v + others[k]) / 2 for k, v in weights.items() if v.is_floating_point()}
        )
    if prior_weight := options.prior_weight:  # logit adjustment, which favors the rare classes
        labels = [sample.label for sample in run.read_predictions()["val"].samples]
        log_priors = np.log([labels.count(name) / len(labels) for name in checkpoint["classes"]])
        offsets = prior_weight * checkpoint["temperature"] * (log_priors - log_priors.mean())
        weights["network.head.bias"] -= torch.tensor(offsets, dtype=torch.float32)
    if options.threshold:
        weights["network.threshold"].fill_(options.threshold)
    weights.update({name: value.half() for name, value in weights.items() if value.dim() > 1})
    write_checkpoint(checkpoint, output_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("name")
    text = "divide the probabilities by this power of the class frequencies"
    parser.add_argument("--prior_weight", type=float, default=0, help=text)
    parser.add_argument("--threshold", type=float, help="replaces a detector's")
    text = "average the weights with those of the run that this one was fine-tuned from"
    parser.add_argument("--average_with", type=Path, metavar="RUN", help=text)
    parser.add_argument("--int8", action="store_true", help="quantize the ONNX file")
    options = parser.parse_args()
    run, path = RunDirectory(options.run), EMBEDDER_PATH.with_name(f"{options.name}.ckpt")
    pack_checkpoint(run, path, options)
    if options.int8:
        print(*export_int8(path, path.with_suffix(".onnx"), [], config=run.config), sep="\n")
    else:
        export_model(path, path.with_suffix(".onnx"))


if __name__ == "__main__":
    main()
