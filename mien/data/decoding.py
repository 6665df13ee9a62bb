"""Decoding the images or clips of a sample table into the on-disk cache."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from mien.data.table import Sample, SampleTable
from mien.detection.cropping import FaceCropper, crop_without_detector
from mien.errors import MienError
from mien.features.descriptors import compute_color_histograms, compute_embeddings, create_preview
from mien.io import cache
from mien.io.clips import Clip, list_frame_files, read_clip
from mien.io.images import Preprocessing, read_image
from mien.runtime.threads import map_in_threads, open_thread_pool

_THUMBNAIL = Preprocessing(24, grey=True)  # the input of duplicate detection; must not change
_CHUNK_SIZE = 256  # previews per batch of descriptors
_MIN_THREADED_BYTES = 4096


class DecodedSamples(NamedTuple):
    """Memory-mapped arrays with one entry per sample.

    Attributes:
        pixels: uint8 of shape (samples, frames * height, width, channels).
        digests: int64 content hashes, equal for identical images in any file format.
        thumbnails: uint8 of shape (samples, 24, 24), independent of the preprocessing.
        is_blank: Whether the image has a single gray level.
        errors: The decoding error if the sample is a black placeholder, or else "".
        missed_fractions: The fraction of frames in which no face was detected; see `Crops`.
        has_multiple_faces: Whether a second face was tracked; see `Crops`.
        durations: Clip durations in seconds.
        embeddings: int8 vectors from `compute_embeddings`.
        histograms: uint8 vectors from `compute_color_histograms`.
    """

    pixels: np.ndarray
    digests: np.ndarray
    thumbnails: np.ndarray
    is_blank: np.ndarray
    errors: np.ndarray
    missed_fractions: np.ndarray
    has_multiple_faces: np.ndarray
    durations: np.ndarray
    embeddings: np.ndarray
    histograms: np.ndarray

    @property
    def is_unreadable(self) -> np.ndarray:
        """Whether each sample failed to decode."""
        return self.errors != ""

    def find_near_duplicates(self, *, is_strict: np.ndarray) -> np.ndarray:
        """Cluster identical and near-duplicate samples, and cache the result.

        Args:
            is_strict: A mask of the samples to compare pixel by pixel; see `cluster_duplicates`.

        Returns:
            For each sample, the lowest digest in its cluster.
        """

        def compute_ids() -> np.ndarray:
            from mien.data.duplicates import cluster_duplicates

            clusters = cluster_duplicates(self.digests, self.thumbnails, is_strict=is_strict)
            min_digests = np.full(clusters.max() + 1, np.iinfo(np.int64).max)
            np.minimum.at(min_digests, clusters, self.digests)
            return min_digests[clusters]

        key = cache.hash_content(self.digests, self.thumbnails, is_strict)
        return cache.load_cached_array("copies", key, compute_ids)


def decode_samples(
    table: SampleTable,
    preprocessing: Preprocessing,
    cropping: FaceCropper | None = None,
    *,
    skip_unreadable: bool = False,
) -> DecodedSamples:
    """Decode, crop and preprocess all samples, or load them from the cache.

    Args:
        table: The samples to decode.
        preprocessing: The size, color mode and frame count of the output.
        cropping: The face cropper for samples that are not cropped yet, if any.
        skip_unreadable: Whether to substitute a black placeholder for an unreadable file.

    Returns:
        The decoded samples, in table order.

    Raises:
        MienError: At the first file that cannot be decoded, unless `skip_unreadable`.
        OSError: At the first file that cannot be opened, unless `skip_unreadable`.
    """
    decoder = _SampleDecoder(preprocessing, cropping, skip_unreadable)
    hashes = [decoder.hash_source(s) + ("cropped" if s.is_cropped else "") for s in table.samples]
    key = cache.hash_content(hashes, preprocessing, cropping and cropping.digest)
    write_arrays = partial(decoder.write_arrays, table.samples)
    decoded = DecodedSamples(**cache.load_cached_arrays("decoded", key, write_arrays))
    if not skip_unreadable and decoded.is_unreadable.any():
        index = decoded.is_unreadable.argmax()  # cached by a call with skip_unreadable=True
        raise MienError(f"{table.samples[index].image}: {decoded.errors[index]}")
    return decoded


@dataclass(frozen=True)
class _SampleDecoder:
    preprocessing: Preprocessing
    cropping: FaceCropper | None
    skip_unreadable: bool

    def hash_source(self, sample: Sample) -> str:
        """Hash the undecoded content of a sample, for the cache key."""
        if not isinstance(source := sample.image, Path):
            return cache.hash_content(source)
        try:
            files = list_frame_files(source) if source.is_dir() else [source]
            return "".join(map(cache.hash_file, files)) + repr(sample.subject_box)
        except OSError:
            if not self.skip_unreadable:
                raise
            return "unreadable"

    def read_frames(self, sample: Sample) -> Clip:
        """Read a clip, or an image as a clip of one frame."""
        if not isinstance(sample.image, Path):
            return Clip([Image.fromarray(sample.image)])
        if self.preprocessing.frames == 1:
            return Clip([read_image(sample.image)])
        clip = read_clip(sample.image, self.preprocessing.frames)
        if sample.subject_box:
            sample.subject_box.check_within(clip.frames[0].size, sample.image)
        return clip

    def decode_sample(self, sample: Sample) -> tuple[Any, ...]:
        """Return the `DecodedSamples` fields up to `durations`, then the descriptors' preview."""
        try:
            clip, message = self.read_frames(sample), ""
        except (MienError, OSError) as error:
            if not self.skip_unreadable:
                raise
            clip = Clip([Image.new("L", (1, 1))] * self.preprocessing.frames)
            message = str(error).removeprefix(f"{sample.image}: ")
        crop = self.cropping if self.cropping and not sample.is_cropped else crop_without_detector
        crops = crop(clip.frames, np.array([box], float) if (box := sample.subject_box) else None)
        pixels = np.concatenate([self.preprocessing(image) for image in crops.images])
        gray = clip.frames[0].convert("L")
        min_level, max_level = gray.getextrema()
        content = f"{gray.width}x{gray.height}".encode() + gray.tobytes()
        if clip.middle_frame:
            # One span may be cut once per animal, so the digest includes the subject box.
            frames = (
                frame.convert("L").tobytes() for frame in (clip.middle_frame, clip.frames[-1])
            )
            content += b"".join(frames) + repr(sample.subject_box).encode()
            # Clips share a background, so only a face crop can identify near duplicates.
            is_uncropped = crops.images[0] is clip.frames[0]
            gray = Image.new("L", (1, 1)) if is_uncropped else crops.images[0].convert("L")
        thumbnail, preview = _THUMBNAIL(gray)[..., 0], create_preview(clip.frames[0])
        metadata = (
            min_level == max_level,
            message,
            crops.missed_fraction,
            crops.is_ambiguous,
            clip.duration,
        )
        return pixels, compute_digest(content), thumbnail, *metadata, preview

    def write_arrays(self, samples: list[Sample], directory: Path) -> None:
        """Write one `.npy` file per field of `DecodedSamples`."""
        shape = (len(samples), *self.preprocessing.shape)
        with (
            cache.open_array_writer(directory / "pixels.npy", shape) as write,
            map_samples(self.decode_sample, samples) as records,
            open_thread_pool() as pool,
        ):
            batches = batched(_write_pixels(records, write), _CHUNK_SIZE)
            chunks = list(map_in_threads(pool, _stack_records, batches))
        columns = dict(zip(DecodedSamples._fields[1:], zip(*chunks, strict=True), strict=True))
        is_unreadable = np.concatenate(columns["errors"]) != ""
        for name, column in columns.items():
            array = np.concatenate(column)
            if name == "digests":  # placeholders must not be duplicates of one another
                array[is_unreadable] = np.flatnonzero(is_unreadable)
            np.save(directory / f"{name}.npy", array)


@contextmanager
def map_samples[T](function: Callable[[Sample], T], samples: list[Sample]) -> Iterator[Iterable[T]]:
    """Apply a function to each sample with a progress bar, in threads where that is faster.

    Args:
        function: A thread-safe function that decodes one sample.
        samples: The samples to decode.

    Yields:
        An iterable of the results, in the order of `samples`.
    """
    with open_thread_pool() as pool:
        is_slow = any(map(_is_slow_to_decode, samples[:: len(samples) // 64 + 1]))
        results = map_in_threads(pool, function, samples) if is_slow else map(function, samples)
        yield tqdm(results, "Decoding", len(samples), leave=False, disable=None)


def _is_slow_to_decode(sample: Sample) -> bool:
    """Return False for tiny or in-memory images, which hold the GIL and are slower in threads."""
    if not isinstance(path := sample.image, Path):
        return False
    return not path.is_file() or path.stat().st_size >= _MIN_THREADED_BYTES


def _write_pixels(records: Iterable[Any], write: Callable[[np.ndarray], object]) -> Iterator[Any]:
    """Stream each record's pixels to disk, and yield its other fields."""
    for pixels, *fields in records:
        write(pixels)
        yield fields


def _stack_records(records: tuple[Any, ...]) -> list[np.ndarray]:
    """Return each field as an array, with the descriptors instead of the previews."""
    *columns, previews = map(np.array, zip(*records, strict=True))
    return [*columns, compute_embeddings(previews), compute_color_histograms(previews)]


def compute_digest(content: bytes) -> int:
    """Hash bytes to a signed 64-bit integer.

    Model files identify their training data by these digests, so neither this function nor the
    content that callers pass to it may change.

    Args:
        content: The bytes to hash.

    Returns:
        The first eight bytes of the SHA-256 hash, as a little-endian integer.
    """
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
