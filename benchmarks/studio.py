"""Crop faces from class directories of clips, as a substitute for a studio dataset."""

import argparse
from pathlib import Path

from mien.data.readers.class_directories import CLIPS, read_class_directories
from mien.detection.cropping import FaceCropper
from mien.detection.framing import DEFAULT_MARGIN
from mien.io.clips import read_clip
from mien.serialization.model import load_detector
from mien.serialization.paths import resolve_checkpoint


def write_faces(clips: Path, directory: Path, count: int) -> None:
    """Write the face in `count` evenly spaced frames per clip, excluding the first and last."""
    cropper = FaceCropper(load_detector(resolve_checkpoint(Path("faces"))), DEFAULT_MARGIN)
    for sample in read_class_directories(clips, CLIPS).samples:
        (directory / sample.label).mkdir(parents=True, exist_ok=True)
        frames = read_clip(sample.path, count + 2).frames[1:-1]
        for index, face in enumerate(cropper(frames, None).images):
            face.save(directory / sample.label / f"{sample.path.stem}_{index}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    write_faces(options.clips, options.output, 5)


if __name__ == "__main__":
    main()
