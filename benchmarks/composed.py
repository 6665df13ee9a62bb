"""Videos with known identities, composed of heads from acted clips or from annotated images."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mien.data.readers.boxes import read_boxes
from mien.io.images import read_image
from mien.io.video import open_video
from mien.ops.boxes import compute_areas, compute_intersection_over_min

type Heads = list[Image.Image]  # the successive views of one subject
type Truth = dict[int, np.ndarray]  # subject index -> x1, y1, x2, y2, is_ignored
type Scene = Iterator[tuple[Image.Image, Truth]]

FRAME_RATE = 25
_CLIP_HEAD_BOX = (80, 10, 280, 260)
_FACE_FRACTION = np.array([0.22, 0.26, 0.78, 0.8])  # of a head
_MAX_HIDDEN_FRACTION = 0.3  # beyond it, a face counts neither as missed nor as found


def read_clip_heads(root: Path, actor: int, sentence: int) -> Heads:
    """Crop an actor's head from every frame of the clips of one sentence, in all emotions."""
    heads = []
    for path in sorted(root.glob(f"*/{actor:02}-{sentence:02}-*.mp4")):
        with open_video(path) as video:
            heads += [frame.to_image().crop(_CLIP_HEAD_BOX) for frame in video.read_frames()]
    return heads


def read_still_heads(root: Path) -> list[Heads]:
    """Crop the head from each image that has exactly one box, of 60 pixels or more."""
    subjects = []
    for sample in read_boxes(root).samples:
        boxes = sample.required_boxes[:, :4]
        if len(boxes) == 1 and compute_areas(boxes)[0] >= 60**2:
            size = (boxes[0, 2:] - boxes[0, :2]) / (_FACE_FRACTION[2:] - _FACE_FRACTION[:2])
            corner = boxes[0, :2] - size * _FACE_FRACTION[:2]
            subjects.append([read_image(sample.path).crop((*corner, *corner + size))])
    return subjects


def compose_frame(
    size: tuple[int, int], heads: dict[int, tuple[Image.Image, np.ndarray]]
) -> tuple[Image.Image, Truth]:
    """Paste each subject's head into its box as an ellipse, with later ones in front."""
    frame, truth = Image.new("RGB", size, (170, 172, 168)), {}
    boxes = np.reshape([box for _, box in heads.values()], (-1, 4))
    for depth, (subject, (head, box)) in enumerate(heads.items()):
        left, top, right, bottom = box.round().astype(int).tolist()
        mask = Image.new("L", (right - left, bottom - top))
        ImageDraw.Draw(mask).ellipse((0, 0, *mask.size), fill=255)
        frame.paste(head.resize(mask.size, Image.Resampling.BILINEAR), (left, top), mask)
        face = np.tile(box[:2], 2) + np.tile(box[2:] - box[:2], 2) * _FACE_FRACTION
        hidden = compute_intersection_over_min(face[None], boxes[depth + 1 :]).sum()
        hidden += 1 - compute_areas(face.clip(0, size * 2)) / compute_areas(face)
        truth[subject] = np.r_[face, hidden > _MAX_HIDDEN_FRACTION]
    return frame, truth


def generate_walks(subjects: Sequence[Heads], rng: np.random.Generator) -> Scene:
    """For 16 s, heads cross each other, and leave and return at the sides of the frame."""
    count = len(subjects)
    sizes = rng.uniform(90, 150, count)[:, None] * [1, 1.25]
    periods, phases = rng.uniform(5, 12, (count, 2)), rng.uniform(0, 2 * np.pi, (count, 2))
    amplitudes = np.column_stack([rng.uniform(250, 600, count), rng.uniform(30, 130, count)])
    views = [islice(cycle(heads), int(rng.integers(len(heads))), None) for heads in subjects]
    for time in np.arange(16 * FRAME_RATE) / FRAME_RATE:
        centers = np.array([427, 240]) + amplitudes * np.sin(2 * np.pi * time / periods + phases)
        boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
        yield compose_frame((854, 480), dict(enumerate(zip(map(next, views), boxes, strict=True))))


def generate_cuts(subjects: Sequence[Heads], rng: np.random.Generator) -> Scene:
    """Twelve shots of 1.2 s, each of a random subject at one position before one background."""
    for subject in rng.integers(len(subjects), size=12).tolist():
        start = int(rng.integers(len(subjects[subject])))
        for head in islice(cycle(subjects[subject]), start, start + 30):
            yield compose_frame((480, 360), {subject: (head, np.array([150, 60, 330, 285]))})


def generate_grid(
    subjects: Sequence[Heads], size: tuple[int, int], face_count: int, frame_count: int
) -> Scene:
    """Show `face_count` heads side by side throughout, each moving in a small circle."""
    column_count = min(face_count, 5)
    cell = np.divide(size, (column_count, -(-face_count // column_count)))
    extent = min(0.4 * cell[0], 0.16 * size[1]) * np.array([1, 1.25])
    for number in range(frame_count):
        heads = {}
        for index in range(face_count):
            views, angle = subjects[index % len(subjects)], number / 10 + index
            center = (np.array(divmod(index, column_count)[::-1]) + 0.5) * cell
            center += 0.2 * extent[0] * np.array([np.cos(angle), np.sin(angle)])
            box = np.r_[center - extent, center + extent]
            heads[index] = views[(number + 50 * index) % len(views)], box
        yield compose_frame(size, heads)
