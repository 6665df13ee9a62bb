"""Synthetic pigs in a pen: annotated images and video recordings. They show no real animal."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from mien.data.synthetic import mark_synthetic, save_image, write_lines
from mien.io.video_writer import write_video

FRAME_SIZE = (160, 120)
_FRAME_RATE = 10
_SPAN_LENGTH = 2 * _FRAME_RATE  # frames per labelled span
# For each class, the (start, end) values of the ear lift and of the mouth opening in a span
_MOTIONS = {"alert": ((0, 1), (0, 0)), "calm": ((0, 0), (0, 0)), "squealing": ((0, 0), (0, 1))}


class Pig(NamedTuple):
    """The parameters of one drawn pig face.

    Attributes:
        subject: The animal's id, which seeds its skin color.
        x: The horizontal position of the center in pixels.
        y: The vertical position of the center in pixels.
        radius: The radius in pixels.
        ear_lift: The height of the ears, from 0 to 1.
        mouth_opening: The opening of the mouth, from 0 to 1.
    """

    subject: int
    x: float
    y: float
    radius: float
    ear_lift: float = 0.0
    mouth_opening: float = 0.0

    @property
    def box(self) -> tuple[float, float, float, float]:
        """The bounding box as (x1, y1, x2, y2)."""
        x, y, radius = self.x, self.y, self.radius
        return x - radius, y - radius, x + radius, y + radius


def draw_pen(pigs: Iterable[Pig], seed: int, size: tuple[int, int] = FRAME_SIZE) -> Image.Image:
    """Draw pig faces on a straw-colored background.

    Args:
        pigs: The faces to draw.
        seed: The seed of the background.
        size: The (width, height) in pixels.

    Returns:
        An RGB image.
    """
    background = np.random.default_rng(seed).integers(0, 90, (12, 16, 3)) + np.array([70, 60, 20])
    image = Image.fromarray(background.astype(np.uint8)).resize(size)
    for pig in pigs:
        _draw_pig(ImageDraw.Draw(image), pig)
    return image


def _draw_pig(draw: ImageDraw.ImageDraw, pig: Pig) -> None:
    def draw_ellipse(x: float, y: float, radii: tuple[float, float], color: Iterable[int]) -> None:
        corners = np.array([x - radii[0], y - radii[1], x + radii[0], y + radii[1]]) * pig.radius
        draw.ellipse((corners + [pig.x, pig.y] * 2).tolist(), tuple(color))

    skin_color = np.random.default_rng(pig.subject).integers((215, 150, 150), (255, 200, 200))
    draw_ellipse(0, 0, (1, 1), skin_color)
    draw_ellipse(0, 0.15, (0.35, 0.25), (200, 100, 120))  # snout
    draw_ellipse(0, 0.65, (0.35, 0.04 + 0.2 * pig.mouth_opening), (40, 0, 0))
    for sign in (-1, 1):
        draw_ellipse(0.75 * sign, -0.1 - 0.65 * pig.ear_lift, (0.22, 0.25), (120, 40, 70))
        draw_ellipse(0.35 * sign, -0.3, (0.1, 0.1), (10, 10, 10))  # eye
        draw_ellipse(0.14 * sign, 0.15, (0.06, 0.1), (60, 20, 30))  # nostril


def format_voc(
    filename: str, size: Sequence[int], boxes: Iterable[Sequence[float]], name: str = "pig"
) -> str:
    """Format a Pascal VOC annotation.

    Args:
        filename: The name of the image file.
        size: The (width, height) of the image.
        boxes: The (x1, y1, x2, y2) of each object.
        name: The class of every object.

    Returns:
        The XML text.
    """
    corners = "<xmin>{:g}</xmin><ymin>{:g}</ymin><xmax>{:g}</xmax><ymax>{:g}</ymax>"
    template = f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>"
    objects = "".join(template.format(*box) for box in boxes)
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size_element}{objects}</annotation>"


def write_boxed_pigs(directory: Path, image_count: int = 60) -> Path:
    """Write images of up to two pigs, each with a Pascal VOC file.

    Args:
        directory: The output directory.
        image_count: The number of images.

    Returns:
        `directory`.
    """
    for index in range(image_count):
        rng, pigs = np.random.default_rng(index), []
        for column in rng.permutation(2)[: (1, 2, 1, 2, 0)[index % 5]].tolist():
            low, high = (30 + 80 * column, 30, 14, 0, 0), (50 + 80 * column, 90, 28, 1, 1)
            pigs.append(Pig(index + column, *rng.uniform(low, high)))
        save_image(draw_pen(pigs, index), path := directory / f"pen_{index:03}.jpg")
        annotation = format_voc(path.name, FRAME_SIZE, [pig.box for pig in pigs])
        write_lines(path.with_suffix(".xml"), [annotation])
    return mark_synthetic(directory)


def write_recordings(directory: Path, day_count: int = 4, spans_per_class: int = 2) -> Path:
    """Write one video of two pigs per day, and `spans.csv` with a label per pig and two seconds.

    Args:
        directory: The output directory.
        day_count: The number of videos.
        spans_per_class: The number of spans of each class for each pig.

    Returns:
        `directory`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lines, classes = ["video,start,end,label,group,box"], list(_MOTIONS) * spans_per_class
    for day in range(day_count):
        rng, name = np.random.default_rng(day), f"day{day}.mp4"
        labels = [rng.permutation(classes).tolist() for _ in range(2)]
        tracks = [list(_generate_track(2 * day + i, 40 + 80 * i, labels[i], rng)) for i in range(2)]
        frames = (draw_pen(pigs, day) for pigs in zip(*tracks, strict=True))
        timed_frames = ((index / _FRAME_RATE, frame) for index, frame in enumerate(frames))
        write_video(directory / name, timed_frames, Fraction(_FRAME_RATE))
        for track, span in product(range(2), range(len(classes))):
            pig, label = tracks[track][span * _SPAN_LENGTH], labels[track][span]
            box = " ".join(f"{coordinate:.0f}" for coordinate in pig.box)
            lines.append(f"{name},{2 * span},{2 * span + 2},{label},pig{pig.subject},{box}")
    write_lines(directory / "spans.csv", lines)
    return mark_synthetic(directory)


def _generate_track(
    subject: int, mean_x: float, labels: list[str], rng: np.random.Generator
) -> Iterator[Pig]:
    radius, phase = rng.uniform(18, 26), rng.uniform(0, 6)
    for frame, (label, progress) in enumerate(product(labels, np.linspace(0, 1, _SPAN_LENGTH))):
        pose = (start + (end - start) * progress for start, end in _MOTIONS[label])
        x, y = mean_x + 10 * np.sin(frame / 13 + phase), 60 + 28 * np.sin(frame / 17 + phase)
        yield Pig(subject, x, y, radius, *pose)
