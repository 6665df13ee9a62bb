"""IDF1 and identity switches on composed videos, with and without color."""

import argparse
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from itertools import product
from pathlib import Path

import composed
import numpy as np
from scipy.optimize import linear_sum_assignment

from mien import Predictor, Record
from mien.io.video_writer import write_video
from mien.ops.boxes import compute_iou

_MIN_IOU = 0.3  # the true boxes are approximate
_SUBJECT_COUNT = 4  # per video
_SCENES = {"cuts": composed.generate_cuts, "walks": composed.generate_walks}


def count_identity_errors(records: Sequence[Record], truths: Sequence[composed.Truth]) -> Counter:
    """Count the terms of IDF1, the identity switches, and the tracks that two subjects share."""
    counts, pairs, last_tracks = Counter[str](), Counter[tuple[int, int]](), dict[int, int]()
    for record, truth in zip(records, truths, strict=True):
        subjects, boxes = list(truth), np.array(list(truth.values()))
        detections = np.reshape([face["box"] for face in record["faces"]], (-1, 4))
        overlaps = compute_iou(detections, boxes)
        counts["true"] += int((boxes[:, 4] == 0).sum())
        counts["predicted"] += len(detections)
        for row, column in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
            subject, track = subjects[column], record["faces"][row]["track"] or 0
            if boxes[column, 4] and overlaps[row, column] > 0:
                counts["predicted"] -= 1
            elif overlaps[row, column] >= _MIN_IOU:
                pairs[subject, track] += 1
                counts["switches"] += last_tracks.get(subject, track) != track
                last_tracks[subject] = track
    matrix = np.zeros(np.max([(0, 0), *pairs], axis=0) + 1, int)
    for pair, count in pairs.items():
        matrix[pair] = count
    counts["matched"] = int(matrix[linear_sum_assignment(matrix, maximize=True)].sum())
    counts["shared"] = int(((matrix >= 3).sum(axis=0) > 1).sum())
    counts["subjects"], counts["detected"] = len(last_tracks), pairs.total()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the acted clips, or images with Pascal VOC files")
    parser.add_argument("directory", type=Path, help="receives the videos")
    parser.add_argument("--actors", type=int, nargs="+", help="given only for clips")
    parser.add_argument("--sentence", type=int, default=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20, 24))
    parser.add_argument("--detector", default="faces")
    options = parser.parse_args()
    if options.actors:
        actors, sentence = options.actors, options.sentence
        subjects = [composed.read_clip_heads(options.root, actor, sentence) for actor in actors]
        # Some clips start with black frames, which show no face.
        subjects = [[head for head in heads if np.asarray(head).std() > 10] for heads in subjects]
    else:
        subjects = composed.read_still_heads(options.root)
    options.directory.mkdir(parents=True, exist_ok=True)
    predictor = Predictor(detector=options.detector)
    for (name, generate_scene), mode in product(_SCENES.items(), ("RGB", "L")):
        totals = Counter[str]()
        for seed in options.seeds:
            rng, path = np.random.default_rng(seed), options.directory / f"{name}_{mode}_{seed}.mp4"
            selected = [subjects[i] for i in rng.permutation(len(subjects))[:_SUBJECT_COUNT]]
            frames, truths = zip(*generate_scene(selected, rng), strict=True)
            times = np.arange(len(frames)) / composed.FRAME_RATE
            images = (frame.convert(mode).convert("RGB") for frame in frames)
            write_video(path, zip(times, images, strict=True), Fraction(composed.FRAME_RATE))
            totals += count_identity_errors(list(predictor.stream(path)), truths)
        idf1 = 2 * totals["matched"] / (totals["true"] + totals["predicted"])
        print(
            f"{name}, {mode}: IDF1 {idf1:.3f}, "
            f"recall {totals['detected'] / totals['true']:.3f}, {totals['switches']} switches, "
            f"{totals['shared']} shared tracks, {totals['subjects']} subjects",
            flush=True,
        )


if __name__ == "__main__":
    main()
