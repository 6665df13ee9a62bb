"""Write the data for the second stage of `faces`: the first stage's, plus pasted FER2013 faces.

They teach it tight crops and small unmasked faces. Crops of negatives are pasted in the same way,
so that a square outline is no evidence of a face.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mien.data.readers.boxes import read_boxes
from mien.data.readers.fer2013 import read_fer2013
from mien.data.synthetic_pigs import format_voc
from mien.io.csv_files import read_records
from mien.io.images import convert_to_image, read_image

MOSAIC_COUNT, GRID_SIZE, CELL_SIZE = 400, 5, 80
FACE_BOX = np.array([0.1, 0.04, 0.9, 1.0])  # in a crop of FER2013


def write_mosaic(
    path: Path, faces: list[np.ndarray], negatives: list[Path], rng: np.random.Generator
) -> None:
    """Write a grid of random `faces` and crops of `negatives`, with its Pascal VOC file."""
    size, boxes = (GRID_SIZE * CELL_SIZE,) * 2, []
    background, distractor = (
        ImageOps.fit(read_image(negatives[i]), size) for i in rng.integers(len(negatives), size=2)
    )
    image = background if rng.random() < 0.5 else Image.new("RGB", size, "gray")
    for cell in np.ndindex(GRID_SIZE, GRID_SIZE):
        extent = int(rng.integers(30, 56))
        corner = np.multiply(cell, CELL_SIZE) + rng.integers(4, CELL_SIZE - extent - 3, 2)
        if rng.random() < 0.6:
            crop = convert_to_image(faces[rng.integers(len(faces))])
            boxes.append((np.tile(corner, 2) + extent * FACE_BOX).round().tolist())
        else:
            left, top, length = rng.integers((0, 0, 40), (200, 200, 200)).tolist()
            crop = distractor.crop((left, top, left + length, top + length))
        image.paste(crop.resize((extent, extent)), corner.tolist())
    image.convert("L").save(path, quality=90)
    path.with_suffix(".xml").write_text(format_voc(path.name, size, boxes, "face"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fer2013", type=Path)
    parser.add_argument("boxes", type=Path, help="the data of the first stage")
    parser.add_argument("run", type=Path, help="the first stage, whose split is kept")
    parser.add_argument("--output", type=Path, required=True)
    options, negatives = parser.parse_args(), []
    splits = {
        row["id"]: row["split"] for _, row in read_records(options.run / "splits.csv", ["id"])
    }
    for sample in read_boxes(options.boxes).samples:
        if split := splits[sample.id]:
            (options.output / split).mkdir(parents=True, exist_ok=True)
            for file in (sample.path, sample.path.with_suffix(".xml")):
                shutil.copyfile(file, options.output / split / file.name)
            negatives += [sample.path] * (split == "train" and not len(sample.required_boxes))
    samples, rng = read_fer2013(options.fer2013).samples, np.random.default_rng(0)
    faces = [np.asarray(sample.image) for sample in samples if sample.split == "train"]
    for index in range(MOSAIC_COUNT):
        write_mosaic(options.output / f"train/mosaic_{index}.jpg", faces, negatives, rng)


if __name__ == "__main__":
    main()
