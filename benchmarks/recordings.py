"""The path of docs/recordings.md on acted clips that are joined into recordings.

A script answers the page from the published labels. Finished steps are not repeated.
"""

import argparse
import csv
import json
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
from browser import RATER, open_label_page, press_key
from measuring import CLI_PATH, measure_command

from mien.io.answers import ANSWERS_NAME
from mien.io.video import open_video
from mien.io.video_writer import open_video_writer
from mien.labelling.progress import RaterProgress
from mien.labelling.questions import list_samples

FRAME_RATE = Fraction(30000, 1001)
_MIN_PURITY = 0.8  # a clip with less of one emotion cannot be scored
_TRAINING_OPTIONS = ("--config=ma_lstm/people", "--folds=5")


def join_clips(root: Path, directory: Path) -> dict[str, list[list[str]]]:
    """Write a recording for each pair of actors, and return each frame's actor and emotion."""
    directory.mkdir(parents=True, exist_ok=True)
    truth, rng = dict[str, list[list[str]]](), np.random.default_rng(0)
    for pair in range(5):
        paths = sorted(
            p for actor in (pair + 1, pair + 6) for p in root.glob(f"*/{actor:02}-*.mp4")
        )
        frames = truth[f"day{pair}"] = []
        with open_video_writer(directory / f"day{pair}.mp4", FRAME_RATE) as write_frame:
            for path in (paths[index] for index in rng.permutation(len(paths))):
                with open_video(path) as video:
                    for frame in video.read_frames():
                        write_frame(float(len(frames) / FRAME_RATE), frame.to_image())
                        frames.append([path.name[:2], path.parent.name])
    return truth


def answer_page(directory: Path, truth: dict[str, list[list[str]]]) -> Counter[str]:
    """Score every clip and name every track, and count the keystrokes and the mistaken names."""
    classes = sorted({emotion for frames in truth.values() for _, emotion in frames})
    (directory / "scheme.yaml").write_text(json.dumps({"classes": classes}))
    rows = {row["path"]: row for row in csv.DictReader((directory / "manifest.csv").open())}
    order = RaterProgress(RATER, directory / ANSWERS_NAME, list_samples(directory), []).questions
    counts, names = Counter[str](), dict[object, str]()
    with open_label_page(directory) as page:
        for question in order:
            row = rows[question.key]
            start, end = (round(float(row[key]) * FRAME_RATE) for key in ("start", "end"))
            actors, emotions = map(Counter, zip(*truth[row["group"]][start:end], strict=True))
            [(actor, _)], [(emotion, count)] = actors.most_common(1), emotions.most_common(1)
            if question.track_position.track not in names:
                names[question.track_position.track] = actor
                page.keyboard.type(f"n{actor}")
                press_key(page, "Enter")
                counts["keystrokes"] += len(actor) + 2
            is_pure = count >= _MIN_PURITY * emotions.total()
            press_key(page, str(classes.index(emotion) + 1) if is_pure else "x")
            counts.update(["keystrokes", "scored" if is_pure else "cannot score"])
            counts["misnamed"] += names[question.track_position.track] != actor or len(actors) > 1
    return counts + Counter(tracks=len(names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="the acted clips")
    parser.add_argument("directory", type=Path, help="receives all outputs")
    options = parser.parse_args()
    root, truth_path = options.directory, options.directory / "truth.json"
    days, boxes, detector, clips = (root / name for name in ("days", "boxes", "detector", "clips"))

    def run_step(output: Path, *command: object) -> None:
        if not output.exists():
            usage = measure_command([CLI_PATH, *command], root)
            print(
                f"{command[0]}: {usage}", *(root / "log").read_text().splitlines()[-3:], sep="\n  "
            )

    if not truth_path.exists():
        truth_path.write_text(json.dumps(join_clips(options.clips, days)))
    run_step(boxes, "prelabel", days, "--prompt=human face", "--count=30", f"--output={boxes}")
    data_options = f"--data.root={boxes}", "--data.test_fraction=0", f"--run_dir={detector}"
    run_step(detector / "results.json", "fit", "--config=smtcnn/animals", *data_options)
    run_step(clips, "clips", days, f"--detector={detector}", "--count=240", f"--output={clips}")
    if not (clips / ANSWERS_NAME).exists():
        start_time, counts = time.time(), answer_page(clips, json.loads(truth_path.read_text()))
        print(f"label: {time.time() - start_time:.0f} s, {dict(counts)}", flush=True)
    arms = {
        "model": [f"--data.root={clips}", "--data.dataset=manifest"],
        "ready_cut": [f"--data.root={options.clips}", r"--data.group_pattern=/(\d+)-"],
    }
    for name, arguments in arms.items():
        arguments += [*_TRAINING_OPTIONS, f"--run_dir={root / name}"]
        run_step(root / name / "results.json", "crossval", *arguments)
    (root / "subjects.csv").write_text("subject,track\nfirst,1\nsecond,2\n")
    outputs = {"summary": "summary.csv", "subjects": "subjects.csv", "output": "day0.csv"}
    arguments = [f"--{option}={root / name}" for option, name in outputs.items()]
    arguments += [f"--model={root / 'model'}", "--bin=60", "--every=3"]
    run_step(root / "summary.csv", "predict", days / "day0.mp4", *arguments)


if __name__ == "__main__":
    main()
