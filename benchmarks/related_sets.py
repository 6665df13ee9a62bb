"""Class directories of related images with known sources, made from real data for leakage.py."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from mien.data.readers.registry import read_table
from mien.detection.cropping import crop_square
from mien.inference.loading import load_face_detector
from mien.io.images import read_image
from mien.io.video import open_video

SourcedImages = Iterable[tuple[str, Image.Image]]  # source image or actor id, and image
SOURCE_COUNT = 200


def augment_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Rotate by up to 20 degrees, crop by up to 25%, mirror and jitter the color."""
    image = image.convert("RGB").rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR)
    fraction = rng.uniform(0, 0.25)
    left, top = (rng.uniform(0, fraction) * length for length in image.size)
    width, height = (length * (1 - fraction) for length in image.size)
    image = image.resize(image.size, box=(left, top, left + width, top + height))
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(0.75, 1.25))
    return ImageOps.mirror(image) if rng.random() < 0.5 else image


def create_versions(images: list[Image.Image], count: int, seed: int) -> SourcedImages:
    """Yield `count` augmented versions of each image."""
    rng = random.Random(seed)
    for index, image in enumerate(images):
        yield from ((str(index), augment_image(image, rng)) for _ in range(count))


def create_mild_duplicates(images: list[Image.Image]) -> SourcedImages:
    """Yield each image with a downscaled, a brightened and three slightly cropped duplicates."""
    for index, image in enumerate(images):
        versions = [image, image.reduce(2), ImageEnhance.Brightness(image).enhance(1.2)]
        versions += [ImageOps.crop(image, border) for border in ((4, 4, 0, 0), (0, 0, 4, 4), 2)]
        yield from ((str(index), version) for version in versions)


def read_actor_frames(clips: list[Path], *, cropped: bool) -> Iterator[tuple[str, Image.Image]]:
    """Yield up to three frames per clip. The first two characters of its name are the actor id."""
    detector = load_face_detector("faces")
    for path in clips:
        with open_video(path) as video:
            for frame in islice(video.read_frames(), 15, 50, 15):
                image = frame.to_image()
                if np.ptp(np.asarray(image)) == 0:  # one clip has black frames
                    continue
                if cropped and len(boxes := detector.detect(image)):
                    image = crop_square(image, boxes[0], 0.1)
                yield path.name[:2], image


def create_sets(data: Path, fer2013: Path, split: str) -> dict[str, Callable[[], SourcedImages]]:
    """Return set factories for `split`. val and test share actors, but no source image or clip."""
    seed = ("val", "test").index(split)
    samples = [sample for sample in read_table("fer2013", fer2013).samples if sample.split == split]
    faces = [
        Image.fromarray(np.asarray(sample.image)).resize((192, 192)) for sample in samples[:400]
    ]
    photos = sorted((data / "artphoto").glob("*.jpg"))[seed::4][:SOURCE_COUNT]
    clips = sorted(data.glob(f"emotion-clips/*/??-0[{('34', '12')[seed]}]-*.mp4"))
    return {
        "faces": lambda: create_versions(faces[:SOURCE_COUNT], 3, seed),
        "faces, 40 versions each": lambda: create_versions(faces[-15:], 40, seed),
        "faces, export names": lambda: create_versions(faces[:SOURCE_COUNT], 3, seed),
        "mild duplicates": lambda: create_mild_duplicates(faces[:40]),
        "ArtPhoto": lambda: create_versions(list(map(read_image, photos)), 3, seed),
        "frames": lambda: read_actor_frames(clips, cropped=False),
        "frames, cropped": lambda: read_actor_frames(clips, cropped=True),
    }


def write_set(images: SourcedImages, directory: Path, *, export_names: bool) -> dict[str, str]:
    """Write JPEG files with random names in two classes, and return the source of each id."""
    rng, sources = random.Random(0), {}
    for source, image in images:
        prefix = f"img{source}_jpg.rf." if export_names else ""
        name = f"{rng.choice('ab')}/{prefix}{rng.getrandbits(128):032x}.jpg"
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name, quality=rng.randint(50, 95))
        sources[name] = source
    return sources
