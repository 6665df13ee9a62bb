"""Every command and the Python API, on an input and on one ten times as large.

The photos are 1024x768 collages of ArtPhoto's, so that there are no duplicates. The network is
tiny, so that mien's overhead dominates the measurements. Run it on an idle machine.
"""

import argparse
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from pathlib import Path

import numpy as np
from measuring import CLI_PATH, Usage, measure_command
from PIL import Image

from mien.data.readers.artphoto import read_artphoto
from mien.io.images import read_image
from mien.io.video_writer import write_video
from mien.runtime.threads import map_in_threads, open_thread_pool

_TINY_CONFIG = """
base: demo/focal
model: {stem: 4, widths: [4], test_view: plain}
data: {dataset: folder, size: 224, batch_size: 64}
data.warp: {rotate: 0, scale: 0, shift: 0, flip: false}
trainer: {max_epochs: 1}
"""
_API_SCRIPT = "import sys, mien; mien.Predictor(sys.argv[1]).dataframe(sys.argv[2])"

Tiles = list[tuple[str, Image.Image]]


def write_photos(tiles: Tiles, directory: Path, count: int) -> Path:
    """Write `count` collages of four labelled `tiles` into class directories."""

    def write_photo(index: int) -> None:
        selected = [tiles[i] for i in np.random.default_rng(index).integers(len(tiles), size=4)]
        photo = Image.new("RGB", (1024, 768))
        for (_, tile), corner in zip(selected, product((0, 512), (0, 384)), strict=True):
            photo.paste(tile, corner)
        (directory / selected[0][0]).mkdir(parents=True, exist_ok=True)
        photo.save(directory / selected[0][0] / f"{index}.jpg", quality=90)

    with open_thread_pool() as pool:
        list(map_in_threads(pool, write_photo, range(count)))
    return directory


def generate_commands(
    tiles: Tiles, directory: Path, count: int
) -> Iterator[tuple[str, list[object]]]:
    """Write the inputs and yield named commands. Multi-run commands get a tenth of the photos."""
    photos, photo_subset = (
        write_photos(tiles, directory / str(size), size) for size in (count, count // 10)
    )
    duration, model = count // 100, directory / "run"
    frames = ((index / 10, tiles[index // 20 % len(tiles)][1]) for index in range(10 * duration))
    write_video(directory / "a.mp4", frames, Fraction(10))
    spans = (f"a.mp4,{start},{start + 2},calm,pig{start}" for start in range(0, duration - 2, 5))
    (directory / "spans.csv").write_text("\n".join(["video,start,end,label,group", *spans]))
    (config := directory / "tiny.yaml").write_text(_TINY_CONFIG)
    (directory / "study.yaml").write_text(
        "base: tiny.yaml\nvariants: {a: , b: {model: {gamma: 0}}}"
    )
    subset_options = ["--data.root", photo_subset]
    commands: list[list[object]] = [
        ["audit", "-c", config, "--data.root", photos],
        ["fit", "-c", config, "--data.root", photos, "--run_dir", model],
        ["validate", "--ckpt_path", model],
        ["test", "--ckpt_path", model],
        ["ensemble", model, model, "--run_dir", directory / "ensemble"],
        ["compare", model, directory / "ensemble"],
        ["report", model],
        ["crossval", "-c", config, *subset_options, "--folds=3", "--run_dir", directory / "folds"],
        ["study", directory / "study.yaml", *subset_options, "--run_dir", directory / "study"],
        ["export", model, "--output", directory / "a.onnx"],
        ["predict", photo_subset, "--model", directory / "a.onnx", "--output", directory / "a.csv"],
        ["frames", directory / "a.mp4", "--count", duration // 5, "--output", directory / "frames"],
        ["clips", directory / "spans.csv", "--output", directory / "clips"],
        ["cache", "--clear"],
        ["--help"],
    ]
    yield from ((str(arguments[0]), [CLI_PATH, *arguments]) for arguments in commands)
    yield "Predictor", ["-c", _API_SCRIPT, directory / "a.onnx", photo_subset]
    outputs = ["--annotate", directory / "annotated", "--timeline", directory / "timeline.png"]
    yield "predict --annotate", [CLI_PATH, "predict", directory / "a.mp4", *outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artphoto", type=Path)
    parser.add_argument("--photos", type=int, default=25_000, help="in the larger input")
    options = parser.parse_args()
    samples = read_artphoto(options.artphoto).samples
    tiles = [(sample.label, read_image(sample.path).resize((512, 384))) for sample in samples]
    usages: dict[str, list[Usage]] = {}
    for count in (options.photos // 10, options.photos):
        with tempfile.TemporaryDirectory() as directory:
            for name, command in generate_commands(tiles, Path(directory), count):
                usages.setdefault(name, []).append(measure_command(command, Path(directory)))
                print(f"{count} photos, {name}: {usages[name][-1]}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        command = [CLI_PATH, "demo", "--run_dir", Path(directory, "demo")]
        print(f"demo: {measure_command(command, Path(directory))}")
    for name, (small, large) in usages.items():
        if large.seconds > 11 * small.seconds:
            print(f"{name} scales superlinearly with its input size")


if __name__ == "__main__":
    main()
