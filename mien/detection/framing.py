"""The framing (face crop or full scene) of the training images of a model with no detector."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod, sqrt
from typing import Any, Self

import numpy as np
from PIL import Image

from mien.detection.face_detector import FaceDetector
from mien.ops.boxes import compute_sizes

DEFAULT_MARGIN = 0.1  # gives the boxes of `faces` the framing of FER2013
FER2013_FACE_FRACTION = 0.85
_MIN_CROP_FRACTION = 0.6  # head-and-shoulders portraits measure about 0.4
_MIN_TIGHT_FRACTION = 0.8
_MEASUREMENT_SIZE = (96, 96)


@dataclass(frozen=True)
class Framing:
    """How tightly a model's training images frame the face.

    Attributes:
        face_fraction: The median of face size over image size, which is 0 for an image in which
            `faces` detects none.
        image_size: Width and height, if all training images have the same size.
    """

    face_fraction: float
    image_size: tuple[int, int] | None = None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any] | None) -> Self | None:
        """Deserialize a framing.

        Args:
            fields: The stored fields, or None.

        Returns:
            The framing, or None if `fields` is None.

        Raises:
            ValueError: If `face_fraction` is outside 0 to 1.
        """
        if fields is None:
            return None
        if not 0 <= fields["face_fraction"] <= 1:
            raise ValueError(f"face_fraction is {fields['face_fraction']}, expected 0 to 1")
        return cls(fields["face_fraction"], fields["image_size"] and tuple(fields["image_size"]))

    @property
    def is_face_crop(self) -> bool:
        """Whether the training images are face crops."""
        return self.face_fraction >= _MIN_CROP_FRACTION

    @property
    def margin(self) -> float:
        """The margin that frames a detected face like the training images."""
        is_loose = self.is_face_crop and self.face_fraction < _MIN_TIGHT_FRACTION
        return 1 / self.face_fraction - 1 if is_loose else DEFAULT_MARGIN

    def matches_image(self, image: Image.Image, boxes: np.ndarray) -> bool:
        """Check whether an image is already cropped like the training images.

        Args:
            image: The input image.
            boxes: The faces detected in it.

        Returns:
            True if the image needs no further cropping.
        """
        fraction = _compute_face_fraction(image, boxes)
        if image.size == self.image_size:  # the detector misses about 2% of tight crops
            return not len(boxes) or fraction >= self.face_fraction / 2
        return len(boxes) == 1 and fraction >= 0.8 * self.face_fraction


def measure_face_fraction(images: Iterable[Image.Image], detector: FaceDetector) -> float:
    """Measure how much of an image its largest face spans.

    Args:
        images: A sample of the training images.
        detector: The face detector.

    Returns:
        The median of face size over image size, rounded to 3 decimals.
    """
    images = (image.resize(_MEASUREMENT_SIZE, Image.Resampling.BILINEAR) for image in images)
    values = [_compute_face_fraction(image, detector.find_faces(image, None)) for image in images]
    return round(float(np.median(values)), 3)


def _compute_face_fraction(image: Image.Image, boxes: np.ndarray) -> float:
    return float(compute_sizes(boxes).max(initial=0)) / sqrt(prod(image.size))
