"""The pipeline from pixels to classified faces, for an image, a frame source or a clip."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from PIL import Image

from mien.detection.association import interpolate_track, link_tracks
from mien.detection.cropping import crop_square
from mien.detection.face_detector import FaceDetector
from mien.detection.framing import Framing
from mien.detection.tracks import VideoFrame
from mien.detection.video_tracking import track_faces
from mien.errors import MienError
from mien.inference import track_classification as tracks
from mien.inference.records import Face, create_face
from mien.inference.sources import FrameSource, SourceFrame
from mien.io.video import FrameRange
from mien.runtime.threads import prefetch_items
from mien.serialization.backend import InferenceBackend

type Region = tuple[int, int, int, int]

UPWARD_SHIFT = 0.05  # of the box size; centers the boxes of `faces` like FER2013's faces
_PREFETCH_COUNT = 6  # frames


@dataclass(frozen=True)
class FaceAnalyzer:
    """Detects, crops and classifies faces.

    Attributes:
        backend: The classifier.
        detector: The face detector, or None to classify entire images.
        min_face_size: As for `FaceDetector.find_faces`.
        margin: Added to the crop size, as a fraction of the box size.
        framing: If given, an image that already has this framing is not cropped.
        region: The part of each image to analyze, or None for all of it.
    """

    backend: InferenceBackend
    detector: FaceDetector | None
    min_face_size: int | None
    margin: float
    framing: Framing | None
    region: Region | None

    @property
    def _is_gray(self) -> bool:
        return all(net.preprocessing.grey for net in (self.backend.metadata, self.detector) if net)

    def analyze_image(self, image: Image.Image) -> list[Face]:
        """Return the faces of an RGB image, by descending confidence."""
        image = self._crop_region(image.convert("L") if self._is_gray else image)
        boxes = self.detector.find_faces(image, self.min_face_size) if self.detector else None
        if boxes is None or (self.framing and self.framing.matches_image(image, boxes)):
            boxes, crops = (
                _create_full_box(image)[None],
                [self.backend.metadata.preprocessing(image)],
            )
        else:
            crops = [self._preprocess_face(image, box) for box in boxes]
        return list(map(partial(self.create_face, None), boxes, self.backend.run_batch(crops)))

    def analyze_frames(
        self, source: FrameSource, frame_range: FrameRange, pool: Executor
    ) -> Generator[tracks.FrameDetections]:
        """Track and classify the faces in those frames of `source` that `frame_range` selects."""
        metadata, is_causal = self.backend.metadata, source.is_causal
        seconds = metadata.duration or metadata.preprocessing.frames / source.frame_rate
        frames = (self._convert_frame(frame) for frame in source.read_frames(frame_range))
        with closing(frames if is_causal else prefetch_items(frames, _PREFETCH_COUNT)) as frames:
            crops = self._crop_faces(frames, pool, is_causal)
            yield from tracks.classify_frames(crops, self.backend, seconds, pool, is_causal)

    def analyze_clip(self, frames: Sequence[Image.Image]) -> Iterator[Face]:
        """Crop a clip as in training, but classify every track instead of only the best-ranked."""
        frames = list(map(self._crop_region, frames))
        detect = self.detector.detect if self.detector else lambda f: _create_full_box(f)[None]
        for track_id, track in enumerate(link_tracks(list(map(detect, frames))), 1):
            boxes = interpolate_track(track, len(frames))
            pixels = np.concatenate(list(map(self._preprocess_face, frames, boxes)))
            best_box = max(track.values(), key=lambda box: box[4])
            yield self.create_face(track_id, best_box, self.backend.run_batch([pixels])[0])

    def create_face(self, track: int | None, box: np.ndarray, output: np.ndarray) -> Face:
        """Like `records.create_face`, for a `box` that is relative to the region."""
        box = np.add(box[:5], [*self.region[:2] * 2, 0]) if self.region else box[:5]
        return create_face(self.backend.metadata, track, box, output)

    def _get_region(self, width: int, height: int) -> Region:
        if self.region and (self.region[2] > width or self.region[3] > height):
            raise MienError(f"region {self.region} exceeds the image size, {width}x{height}")
        return self.region or (0, 0, width, height)

    def _crop_region(self, image: Image.Image) -> Image.Image:
        return image.crop(self._get_region(*image.size)) if self.region else image

    def _convert_frame(self, frame: SourceFrame) -> VideoFrame:
        def read_pixels(is_gray: bool) -> np.ndarray:
            left, top, right, bottom = self._get_region(
                *(pixels := frame.to_array(is_gray)).shape[1::-1]
            )
            return pixels[top:bottom, left:right]

        luma, read_color = (
            np.ascontiguousarray(read_pixels(True)),
            cache(partial(read_pixels, False)),
        )
        image = Image.fromarray(luma if self._is_gray else read_color())
        return VideoFrame(frame.number, frame.time, image, luma, read_color)

    def _crop_faces(
        self, frames: Iterator[VideoFrame], pool: Executor, is_causal: bool
    ) -> Iterator[tracks.FrameDetections]:
        if self.detector:
            tracked_frames = track_faces(frames, self.detector, self.min_face_size, pool, is_causal)
        else:
            tracked_frames = ((frame, {1: _create_full_box(frame.image)}) for frame in frames)
        for (number, time, image, *_), boxes in tracked_frames:
            detections = [
                tracks.TrackedDetection(track, time, box, self._preprocess_face(image, box))
                for track, box in sorted(boxes.items())
            ]
            yield tracks.FrameDetections(number, time, detections)

    def _preprocess_face(self, image: Image.Image, box: np.ndarray) -> np.ndarray:
        if self.detector and (self.backend.detector or self.backend.metadata.takes_clips):
            shift = 0.0 if self.backend.detector else UPWARD_SHIFT
            image = crop_square(image, box, self.margin, shift)  # unleveled, as in training
        elif self.detector:
            image = crop_square(image, box, self.margin, UPWARD_SHIFT, roll=box[5])
        return self.backend.metadata.preprocessing(image)


def _create_full_box(image: Image.Image) -> np.ndarray:
    return np.array([0, 0, *image.size, 1], float)
