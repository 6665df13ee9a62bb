"""Face detection in a single image, for any detector architecture and without torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
from PIL import Image

from mien.detection.scanning import CANDIDATE_FINDERS, ArrayFunction, scan_windows
from mien.io.images import MAX_IMAGE_SIZE, Preprocessing
from mien.ops.boxes import compute_areas, compute_centers, compute_sizes, remove_duplicate_boxes

DETECTION_WIDTH = 6  # x1, y1, x2, y2, confidence and roll
_DEFAULT_MIN_FACE_SIZE = 20  # pixels
_MAX_FRAME_SCAN_SIZE, _MAX_PHOTO_SCAN_SIZE = 2048, 4096  # by default, along the longer edge
_LARGE_PHOTO_FACTOR = 1.2
_TILE_SIZE, _TILE_OVERLAP = 1408, 192
_RELIABLE_SIZE_FACTOR = 1.4  # times the detector's minimum face size in training
_REFINEMENT_THRESHOLD_FACTOR = 0.6  # times the threshold; candidates above it are refined
_MAX_REFINEMENT_OFFSET, _MAX_REFINEMENT_SIZE_RATIO = 0.6, 1.5  # beyond these it is another face
_MIN_REFINEMENT_SIZE = 40  # pixels, of the face in its window
_PADDING_VALUE = 127


@dataclass(frozen=True)
class FaceDetector:
    """Runs a detector's networks on an image and post-processes their candidates.

    A detection is a row of x1, y1, x2, y2 in image pixels, a confidence, and the face's clockwise
    roll in radians, which is 0 if the network does not predict it.

    Attributes:
        preprocessing: The detector's input size and color mode.
        config: `model`, `threshold` and the architecture's scan parameters. The keys are stored
            in ONNX files.
        graphs: The networks by name: `scan`, and `refine` for a cascade.
    """

    preprocessing: Preprocessing
    config: Mapping[str, Any]
    graphs: Mapping[str, ArrayFunction]

    @property
    def threshold(self) -> float:
        """The default confidence threshold."""
        return self.config["threshold"]

    def replace_config(self, **values: Any) -> Self:
        """Return a copy whose `config` has these `values`."""
        return replace(self, config={**self.config, **values})

    def detect(self, image: Image.Image, threshold: float | None = None) -> np.ndarray:
        """Detect faces in a single scan at the training size, as evaluation and cropping do.

        Args:
            image: The image to scan.
            threshold: The minimum confidence. Defaults to the detector's.

        Returns:
            Boxes with their confidence, shaped (count, 5), by descending confidence.
        """
        threshold = self.threshold if threshold is None else threshold
        return _clip_and_filter(self._scan_at_training_size(image), image, threshold)[:, :5]

    def find_faces(
        self, image: Image.Image, min_face_size: int | None, is_frame: bool = False
    ) -> np.ndarray:
        """Scan at the coarsest sufficient scale, then verify each candidate at a fixed face size.

        Args:
            image: The image to scan.
            min_face_size: The smallest face to detect, in pixels. If None, it is 20, or more in
                a large image.
            is_frame: Whether `image` is a frame of a video, which favors speed.

        Returns:
            Detections by descending confidence.
        """
        image = self._convert_color(image)
        scale = self._choose_scale(max(image.size), min_face_size, is_frame)
        scans = list(self._scan_tiles(image, scale))
        if scale * max(image.size) > _TILE_SIZE:  # a large face may fit in no tile
            scans.append(self._scan_at_training_size(image))
        min_confidence = _REFINEMENT_THRESHOLD_FACTOR * self.threshold
        candidates = _clip_and_filter(np.concatenate(scans), image, min_confidence)
        refined = self.refine_detections(image, candidates)
        boxes = np.where(refined[:, 4:5] > 0, (candidates + refined) / 2, candidates)
        if self.config["model"] == "dense":  # a cascade's second stage has verified them already
            boxes[:, 4] = (candidates[:, 4] + refined[:, 4]) / 2
        return _clip_and_filter(boxes, image, self.threshold)

    def refine_detections(self, image: Image.Image, boxes: np.ndarray) -> np.ndarray:
        """Detect faces again, each in a small window around its approximate box.

        Args:
            image: The full image, in the detector's color mode.
            boxes: The approximate position of each face.

        Returns:
            A detection for each of `boxes`, whose confidence is 0 if nothing matches it.
        """
        if not len(boxes):
            return np.zeros((0, DETECTION_WIDTH), np.float32)
        # Well within the sizes that it was trained on
        max_face_size = 0.8 * self.config.get("largest", math.inf)
        face_size = max(_MIN_REFINEMENT_SIZE, min(2 * self.config["smallest"], max_face_size))
        # A detector of small faces needs less context, which makes it twice as fast.
        context_factor = 1.6 if self.config["smallest"] < 16 else 2
        window_size = 32 * math.ceil(context_factor * face_size / 32)
        scales = compute_sizes(boxes)[:, None] / face_size
        origins = compute_centers(boxes) - scales * (window_size / 2)
        windows = _crop_windows(self._convert_color(image), origins, scales, window_size)
        candidates = scan_windows(self.graphs, windows, self.config)
        refined = _average_matching_candidates(candidates, window_size / 2, face_size)
        corners = refined[:, :4].reshape(-1, 2, 2) * scales[:, None] + origins[:, None]
        refined[:, :4] = corners.clip(0, image.size).reshape(-1, 4)
        refined[compute_areas(refined) < 1, 4] = 0
        return refined

    def _choose_scale(self, image_size: int, min_face_size: int | None, is_frame: bool) -> float:
        reliable_size = _RELIABLE_SIZE_FACTOR * self.config["smallest"]
        scale = reliable_size / (min_face_size or _DEFAULT_MIN_FACE_SIZE)
        if min_face_size:
            return min(1, scale)
        if self.preprocessing.size < MAX_IMAGE_SIZE:  # its training downscaled images this far
            return min(1, scale, self.preprocessing.size / image_size)
        if is_frame or image_size <= _MAX_FRAME_SCAN_SIZE:
            return min(1, scale, _MAX_FRAME_SCAN_SIZE / image_size)
        # A large photo's small faces are sharp, so a finer scan finds more of them.
        return min(1, _LARGE_PHOTO_FACTOR * scale, _MAX_PHOTO_SCAN_SIZE / image_size)

    def _convert_color(self, image: Image.Image) -> Image.Image:
        mode = "L" if self.preprocessing.grey else "RGB"
        return image if image.mode == mode else image.convert(mode)

    def _find_candidates(self, pixels: np.ndarray) -> np.ndarray:
        find_candidates = CANDIDATE_FINDERS[self.config["model"]]
        boxes = find_candidates(self.graphs, pixels[None].astype(np.float32), self.config)
        return _add_missing_roll(boxes)

    def _scan_at_training_size(self, image: Image.Image) -> np.ndarray:
        pixels = self.preprocessing.fit_within_size(image)
        boxes = self._find_candidates(pixels)
        boxes[:, :4] *= np.divide(image.size * 2, pixels.shape[1::-1] * 2)
        return boxes

    def _scan_tiles(self, image: Image.Image, scale: float) -> Iterator[np.ndarray]:
        """Yield the candidates of each overlapping tile. Tiling bounds the memory use."""
        size = np.maximum(1, np.round(np.multiply(image.size, scale))).astype(int)
        resized = image.resize(size.tolist(), Image.Resampling.BILINEAR, reducing_gap=2)
        pixels, stride = np.atleast_3d(np.asarray(resized)), _TILE_SIZE - _TILE_OVERLAP
        starts = (range(0, max(1, length - _TILE_OVERLAP), stride) for length in size)
        for left, top in product(*starts):
            boxes = self._find_candidates(pixels[top : top + _TILE_SIZE, left : left + _TILE_SIZE])
            # A face truncated by an inner edge is complete in the adjacent tile.
            is_inner_edge = np.r_[left > 0, top > 0, np.add([left, top], _TILE_SIZE) < size]
            is_near_edge = np.c_[boxes[:, :2], _TILE_SIZE - boxes[:, 2:4]] < _TILE_OVERLAP / 8
            boxes[:, :4] = (boxes[:, :4] + [left, top] * 2) * np.tile(image.size / size, 2)
            yield boxes[~(is_near_edge & is_inner_edge).any(axis=1)]


def _crop_windows(
    image: Image.Image, origins: np.ndarray, scales: np.ndarray, size: int
) -> np.ndarray:
    """Resample a square from each origin at its scale, with gray outside the image."""
    shape = len(origins), size, size, len(image.mode)
    windows = np.full(shape, _PADDING_VALUE, np.float32)
    starts = np.ceil(-origins / scales).clip(0, size)
    ends = np.floor((image.size - origins) / scales).clip(0, size)
    sources = np.hstack([origins + starts * scales, origins + ends * scales])
    sources, targets = sources.clip(0, image.size * 2), np.hstack([starts, ends]).astype(int)
    for window, source, target in zip(windows, sources.tolist(), targets.tolist(), strict=True):
        left, top, right, bottom = target
        if right > left and bottom > top:
            crop = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, source, 1)
            window[top:bottom, left:right] = np.atleast_3d(np.asarray(crop))
    return windows


def _average_matching_candidates(candidates: np.ndarray, center: float, size: float) -> np.ndarray:
    """Reduce each window's candidates to one detection of the face of `size` at its `center`.

    The box is a confidence-weighted mean, which jitters less than the best candidate alone.
    """
    sizes, centers = compute_sizes(candidates), compute_centers(candidates)
    is_match = np.abs(centers - center).max(axis=2) < _MAX_REFINEMENT_OFFSET * size
    is_match &= sizes < size * _MAX_REFINEMENT_SIZE_RATIO
    is_match &= sizes > size / _MAX_REFINEMENT_SIZE_RATIO
    scores = candidates[..., 4] * is_match
    best_centers = centers[np.arange(len(scores)), scores.argmax(axis=1)]
    weights = scores**4 * (np.abs(centers - best_centers[:, None]).max(axis=2) < size / 4)
    means = (weights[..., None] * candidates).sum(axis=1) / (weights.sum(axis=1)[:, None] + 1e-30)
    means[:, 4] = scores.max(axis=1)
    return _add_missing_roll(means)


def _add_missing_roll(boxes: np.ndarray) -> np.ndarray:
    if boxes.shape[1] == DETECTION_WIDTH:
        return boxes
    return np.hstack([boxes, np.zeros_like(boxes[:, :1])])


def _clip_and_filter(boxes: np.ndarray, image: Image.Image, threshold: float) -> np.ndarray:
    """Clip `boxes` to the image in place, drop empty and low-confidence ones, and apply NMS."""
    boxes[:, :4] = boxes[:, :4].clip(0, image.size * 2)
    return remove_duplicate_boxes(boxes[(boxes[:, 4] >= threshold) & (compute_areas(boxes) >= 1)])
