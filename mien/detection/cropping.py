"""Cropping of the subject's face from an image or from the frames of a clip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from mien.detection.association import interpolate_track, link_tracks, rank_tracks
from mien.errors import check_option

if TYPE_CHECKING:
    from mien.models.detector import DetectorNetwork

_LARGE_CROP_SIZE = 96  # pixels; such a crop is downscaled next, so it needs no interpolation
_SLIGHT_ROLL = math.radians(10)  # leveling starts here, and is complete at twice this angle


class Crops(NamedTuple):
    """The subject's crop in each frame.

    Attributes:
        images: One crop per frame.
        missed: The fraction of frames in which the face was not detected.
        crowded: Whether another candidate track spans more than half of the frames.
    """

    images: Sequence[Image.Image]
    missed_fraction: float = 0.0
    is_ambiguous: bool = False


@dataclass(frozen=True, eq=False)
class FaceCropper:
    """Crops the best-ranked face track from training images and clips.

    Attributes:
        detector: The face detector.
        margin: Added to the crop size, as a fraction of the box size.
    """

    detector: "DetectorNetwork"
    margin: float

    @cached_property
    def digest(self) -> str:
        """A hash of everything that determines the crops."""
        from mien.io.cache import hash_content, iterate_sorted_weights

        weights = iterate_sorted_weights(self.detector.state_dict())
        return hash_content(self.detector.spec, self.detector.preprocessing, self.margin, *weights)

    def __call__(self, frames: Sequence[Image.Image], hint: np.ndarray | None) -> Crops:
        """Crop the subject's face from each frame.

        Args:
            frames: The frames of a clip, or a single image.
            hint: The subject's box, shaped (1, 4), if known.

        Returns:
            The crops. If no track qualifies, they are those of `crop_without_detector`.
        """
        tracks = rank_tracks(link_tracks([self.detector.detect(frame) for frame in frames]), hint)
        if not tracks:
            return crop_without_detector(frames, hint)._replace(missed_fraction=1.0)
        boxes = interpolate_track(tracks[0], len(frames))
        images = [crop_square(*pair, self.margin) for pair in zip(frames, boxes, strict=True)]
        is_ambiguous = any(2 * len(track) > len(frames) for track in tracks[1:])
        return Crops(images, 1 - len(tracks[0]) / len(frames), is_ambiguous)


def check_margin(margin: float, option: str) -> None:
    """Validate a crop margin.

    Args:
        margin: The value to check.
        option: The option's name, for the error message.

    Raises:
        MienError: If `margin` is outside -0.5 to 3.
    """
    check_option(-0.5 <= margin <= 3, option, "from -0.5 to 3", margin)


def crop_without_detector(frames: Sequence[Image.Image], hint: np.ndarray | None) -> Crops:
    """Crop every frame to a fixed box.

    Args:
        frames: The frames of a clip, or a single image.
        hint: The subject's box, shaped (1, 4), if known.

    Returns:
        Square crops around `hint`, or the unchanged frames if it is None.
    """
    return Crops(frames if hint is None else [crop_square(frame, hint[0], 0) for frame in frames])


def crop_square(
    image: Image.Image, box: np.ndarray, margin: float, upward_shift: float = 0.0, roll: float = 0.0
) -> Image.Image:
    """Crop the square that has the center and area of a box, enlarged by a margin.

    Args:
        image: The source image.
        box: x1, y1, x2, y2. Further values are ignored.
        margin: Added to the crop size, as a fraction of the box size.
        upward_shift: Moves the crop toward the forehead, as a fraction of the box size.
        roll: The face's clockwise rotation in radians. The crop levels it, unless it is slight.

    Returns:
        The crop, padded with black outside `image`.
    """
    x1, y1, x2, y2 = box[:4].tolist()
    box_size = math.sqrt(max(0, x2 - x1) * max(0, y2 - y1))
    angle = float(roll) * min(1, max(0, abs(float(roll)) / _SLIGHT_ROLL - 1))
    cos, sin, size = math.cos(angle), math.sin(angle), max(1, round(box_size * (1 + margin)))
    x = (x1 + x2) / 2 + upward_shift * box_size * sin
    y = (y1 + y2) / 2 - upward_shift * box_size * cos
    if angle:
        left, top = x - (cos - sin) * size / 2, y - (sin + cos) * size / 2
        matrix = cos, -sin, left, sin, cos, top
        resampling = (
            Image.Resampling.BILINEAR if size < _LARGE_CROP_SIZE else Image.Resampling.NEAREST
        )
        return image.transform((size, size), Image.Transform.AFFINE, matrix, resampling)
    left, top = round(x - size / 2), round(y - size / 2)
    return image.crop((left, top, left + size, top + size))
