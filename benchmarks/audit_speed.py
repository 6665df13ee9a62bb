"""The timed part of leakage.py: `mien audit` against CleanVision, and at ten times the size."""

import json
import shutil
from pathlib import Path

import numpy as np
from measuring import CLI_PATH, Usage, measure_command
from PIL import Image

from mien.data.readers.registry import read_table

SMALL_COUNT = 20_000


def write_image_directories(fer2013: Path, directory: Path) -> None:
    """Write FER2013 as PNG files: all, the first 20,000, and ten variants of each of those."""
    for index, sample in enumerate(read_table("fer2013", fer2013).samples):
        face = np.asarray(sample.image)
        variants = [
            np.rot90(pixels, turn_count) for pixels in (face, ~face) for turn_count in range(4)
        ]
        variants += [np.roll(face, 24, axis) for axis in range(2)]
        is_selected = index < SMALL_COUNT
        for name, count in (("all", 1), ("small", is_selected), ("large", 10 * is_selected)):
            (parent := directory / name / sample.label).mkdir(parents=True, exist_ok=True)
            for variant_index, variant in enumerate(variants[:count]):
                Image.fromarray(variant).save(parent / f"{index}-{variant_index}.png")


def time_audit(root: Path, dataset: str, directory: Path) -> Usage:
    """Run `mien audit` with an empty cache, and print its usage and group counts."""
    shutil.rmtree(directory / "cache", ignore_errors=True)
    usage = measure_command(
        [CLI_PATH, "audit", "--data.root", root, "--data.dataset", dataset, "--json"], directory
    )
    report = json.loads((directory / "log").read_text())
    counts = (report[f"{kind}_groups"] for kind in ("duplicate", "near_duplicate", "inferred"))
    print(f"audit of {report['n']} images, {dataset}: {usage}; groups:", *counts, flush=True)
    return usage


def measure_audit_speed(
    fer2013: Path, directory: Path, peer_python: str | None, script: str
) -> None:
    """Time `mien audit`, and CleanVision's `script` in the interpreter `peer_python`."""
    write_image_directories(fer2013, directory)
    time_audit(fer2013, "fer2013", directory)
    *_, usage = [
        time_audit(directory / name, "folder", directory) for name in ("small", "large", "all")
    ]
    if peer_python:
        peer_usage = measure_command(
            ["-c", f"root = {str(directory / 'all')!r}\n{script}"], directory, peer_python
        )
        print(f"CleanVision: {peer_usage}; ratio: {peer_usage.seconds / usage.seconds:.2f}")
