"""A classifier as `predict` runs it, on FER+'s test split and on acted clips."""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from mien import Predictor
from mien.datamodules.expression import ExpressionDataModule
from mien.inference.loading import load_backend
from mien.metrics.predictions import ScoredSample
from mien.pretrained import DEFAULT_MODEL
from mien.tasks import CLASSIFICATION

_FRAME_COUNT = 8  # per clip, evenly spaced


def evaluate_ferplus(model: str, root: Path, split: str) -> None:
    """Print accuracy and recalls on the majority-labelled images of `split`."""
    data = ExpressionDataModule(root=root, dataset="ferplus", copies="near").data
    backend, samples = load_backend(model), data.get_samples(split)
    outputs = backend.run_batch(list(data.decoded.pixels[data.get_indices(split)]))
    rows = [ScoredSample(sample.id, sample.id, sample.label) for sample in samples]
    classes = backend.metadata.classes
    predictions = CLASSIFICATION.create_predictions(classes, rows, outputs, None)
    metrics = CLASSIFICATION.compute_metrics(predictions)
    for name in ("accuracy", "macro_recall"):
        print("{} {:.4f} ({:.4f}-{:.4f})".format(name, metrics[name], *metrics["intervals"][name]))
    for name, scores in metrics["per_class"].items():
        print(f"  {name}: recall {scores['recall']:.3f}, precision {scores['precision']:.3f}")


def evaluate_clips(model: str, root: Path) -> None:
    """Print the accuracy of each clip's mean probabilities, among the classes that have clips."""
    predictor, paths = Predictor(model), sorted(root.glob("*/*.mp4"))
    classes, labels = sorted({path.parent.name for path in paths}), []
    for path in paths:
        faces = [record["faces"][0] for record in predictor.stream(path) if record["faces"]]
        indices = np.linspace(0, len(faces) - 1, _FRAME_COUNT, dtype=int)
        probabilities = [[faces[i]["probabilities"][name] for name in classes] for i in indices]
        labels.append(classes[np.mean(probabilities, axis=0).argmax()])
    accuracy = np.mean(
        [label == path.parent.name for label, path in zip(labels, paths, strict=True)]
    )
    print(f"clips: accuracy {accuracy:.3f}; predicted {dict(Counter(labels))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferplus", type=Path)
    parser.add_argument("clips", type=Path, nargs="?")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--split", default="test", choices=("val", "test"))
    options = parser.parse_args()
    evaluate_ferplus(options.model, options.ferplus, options.split)
    if options.clips:
        evaluate_clips(options.model, options.clips)


if __name__ == "__main__":
    main()
