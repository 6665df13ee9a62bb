"""Robustness of an expression model to misaligned, blurred and badly lit crops.

It reports the accuracy on FER+'s validation images, and the fraction of detected faces in real
video that keep the label of their clean crop. The corruptions share no code with training.
"""

import argparse
import io
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from mien import Predictor
from mien.data.readers.class_directories import CLIPS, read_class_directories
from mien.data.readers.ferplus import read_ferplus
from mien.detection.cropping import crop_square
from mien.detection.framing import DEFAULT_MARGIN
from mien.inference.face_analysis import UPWARD_SHIFT
from mien.io.clips import read_clip
from mien.runtime.threads import map_in_threads, open_thread_pool

# The input is a 48-pixel face with a margin of 12 pixels.
Corruption = Callable[[Image.Image, np.random.Generator], Image.Image]


def crop_face(
    face: Image.Image, size: int = 48, x_offset: int = 0, y_offset: int = 0
) -> Image.Image:
    """Crop a square of `size` pixels, offset from the center."""
    left, top = 36 - size // 2 + x_offset, 36 - size // 2 + y_offset
    return face.crop((left, top, left + size, top + size))


def adjust_intensity(
    face: Image.Image, transform: Callable[[np.ndarray], np.ndarray]
) -> Image.Image:
    """Apply `transform` to the pixel values of the center crop."""
    return Image.fromarray(
        transform(np.asarray(crop_face(face), float)).round().clip(0, 255).astype("u1")
    )


def compress_jpeg(face: Image.Image, quality: int) -> Image.Image:
    """Return `face` after a JPEG round trip."""
    face.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


CORRUPTIONS: dict[str, Corruption] = {
    "None": lambda face, _: crop_face(face),
    "Shifted by an eighth, both ways": lambda face, rng: crop_face(
        face, 48, *rng.choice([-6, 6], 2)
    ),
    "A quarter tighter": lambda face, _: crop_face(face, 36),
    "A third looser": lambda face, _: crop_face(face, 64),
    "Blurred, sigma 1.5 pixels": lambda face, _: crop_face(
        face.filter(ImageFilter.GaussianBlur(1.5))
    ),
    "Only 20 pixels wide": lambda face, _: crop_face(face).resize((20, 20), Image.Resampling.BOX),
    "JPEG of quality 20": lambda face, _: compress_jpeg(crop_face(face), 20),
    "Dark and noisy": lambda face, rng: adjust_intensity(face, lambda x: rng.normal(x / 5, 2.5)),
    "Overexposed": lambda face, _: adjust_intensity(face, lambda x: x * 210 / max(x.mean(), 1)),
    "Lit from one side": lambda face, _: adjust_intensity(
        face, lambda x: x * np.geomspace(0.15, 1.2, 48)
    ),
}


def detect_faces(clips: Path) -> Iterator[Image.Image]:
    """Yield a face from two frames per clip, with `predict`'s framing plus the margin."""
    predictor = Predictor()
    for sample in read_class_directories(clips, CLIPS).samples:
        for frame in read_clip(sample.path, 4).frames[1:-1]:
            for face in predictor.predict(frame)["faces"][:1]:
                crop = crop_square(
                    frame, np.array(face["box"]), 1.5 * (1 + DEFAULT_MARGIN) - 1, UPWARD_SHIFT
                )
                yield crop.convert("L").resize((72, 72), Image.Resampling.BILINEAR)


def predict_labels(
    predictor: Predictor, faces: list[Image.Image], corruption: Corruption
) -> np.ndarray:
    """Return the predicted label of each face after `corruption`."""
    rng = np.random.default_rng(0)
    with open_thread_pool() as pool:
        records = map_in_threads(pool, predictor.predict, [corruption(face, rng) for face in faces])
        return np.array([record["faces"][0]["label"] for record in records])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ferplus", type=Path)
    parser.add_argument("clips", type=Path, help="class directories of clips")
    parser.add_argument("--model", default="ferplus")
    options = parser.parse_args()
    samples = read_ferplus(options.ferplus).samples
    samples = [sample for sample in samples if sample.split == "val" and sample.label]
    y_true = [sample.label for sample in samples]
    images = [Image.fromarray(np.pad(np.asarray(sample.image), 12, "edge")) for sample in samples]
    faces = list(detect_faces(options.clips))
    predictor = Predictor(options.model, detector="none")
    clean_labels = predict_labels(predictor, faces, CORRUPTIONS["None"])
    print(f"{len(images)} images of FER+, and {len(faces)} faces from video")
    for name, corruption in CORRUPTIONS.items():
        is_correct = predict_labels(predictor, images, corruption) == y_true
        is_unchanged = predict_labels(predictor, faces, corruption) == clean_labels
        accuracy, consistency = is_correct.mean(), is_unchanged.mean()
        print(f"{name}: accuracy {accuracy:.1%}, label kept {consistency:.1%}", flush=True)


if __name__ == "__main__":
    main()
