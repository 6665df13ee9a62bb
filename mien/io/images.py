"""Image decoding, and the preprocessing that training and prediction share."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile
from pillow_heif import register_heif_opener

from mien.errors import MienError, check_option

register_heif_opener()

MAX_PIXEL_COUNT = 250_000_000  # the largest phone cameras have 200 million
MAX_IMAGE_SIZE, MAX_FRAME_COUNT = 1024, 64  # of a network's input
_PIXEL_LIMIT_MESSAGE = f"has over {MAX_PIXEL_COUNT // 10**6} million pixels, the limit"
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_RGB_16_BIT_PATTERN = re.compile("RGB[AX]?;16[BLN]$")  # Pillow's raw modes
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def set_pillow_pixel_limit() -> None:
    """Set Pillow's limit to `MAX_PIXEL_COUNT`. This is process-wide, so only commands call it."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXEL_COUNT
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def is_image(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return path.suffix.lower() in _SUFFIXES


@contextmanager
def _translate_errors(name: object) -> Iterator[None]:
    """Convert Pillow's exceptions to a `MienError` whose message starts with `name`."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise MienError(f"{name}: not an image, or a corrupt one") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        if (Image.MAX_IMAGE_PIXELS or MAX_PIXEL_COUNT) >= MAX_PIXEL_COUNT:
            raise MienError(f"{name}: {_PIXEL_LIMIT_MESSAGE}") from error
        raise MienError(f"{name}: {error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or f"cannot read this image ({error})"
        raise MienError(f"{name}: {reason}") from error


@contextmanager
def _open_image(source: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    name, stream = _get_name(source), io.BytesIO(source) if isinstance(source, bytes) else source
    with _translate_errors(name), Image.open(stream, formats=_FORMATS) as file:
        if file.width * file.height > MAX_PIXEL_COUNT:
            raise MienError(f"{name}: {_PIXEL_LIMIT_MESSAGE}")
        yield file


def _get_name(source: Path | bytes) -> object:
    return "the image" if isinstance(source, bytes) else source


def read_stored_geometry(path: Path) -> tuple[tuple[int, int], int]:
    """Read the size and orientation of the image file at `path`.

    Returns:
        The (width, height) before rotation, and the EXIF orientation from 1 to 8.

    Raises:
        MienError: If the file is unreadable or exceeds `MAX_PIXEL_COUNT`.
    """
    with _open_image(path) as file:
        orientation, size = file.getexif().get(ExifTags.Base.Orientation, 1), file.size
        if isinstance(file, TiffImageFile):  # whose `size` is already rotated
            size = file.tag_v2[ExifTags.Base.ImageWidth], file.tag_v2[ExifTags.Base.ImageLength]
        return size, orientation if orientation in range(1, 9) else 1


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of the image file at `path` after EXIF rotation."""
    size, orientation = read_stored_geometry(path)
    return size[::-1] if orientation >= 5 else size


def read_image(source: Path | bytes) -> Image.Image:
    """Decode a file, given as its path or its content, to an upright 8-bit RGB image.

    Raises:
        MienError: If the file is unreadable, exceeds `MAX_PIXEL_COUNT` or has float pixels.
    """
    with _open_image(source) as file:
        has_16_bit_color = any(_RGB_16_BIT_PATTERN.match(_get_raw_mode(tile)) for tile in file.tile)
        image = _convert_to_upright_rgb(file, _get_name(source))
    if not has_16_bit_color:
        return image
    # Pillow keeps only the high byte of color samples, which is nearly zero in 10-bit data.
    with _open_image(source) as file:
        file.tile = list(map(_swap_byte_order, file.tile))
        low_bytes = np.asarray(_convert_to_upright_rgb(file, _get_name(source)))
    return Image.fromarray(_convert_to_8_bit(np.asarray(image, np.uint16) << 8 | low_bytes))


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _swap_byte_order(tile: Any) -> Any:
    mode = _get_raw_mode(tile)  # N is the native order, assumed to be little-endian
    mode = mode[:-1] + ("L" if mode.endswith("B") else "B")
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


def _convert_to_8_bit(pixels: np.ndarray) -> np.ndarray:
    """Scale by the smallest even bit depth that can represent the maximum value.

    Cameras store 10, 12 or 14 bits in 16-bit samples, and the file does not state which.
    """
    bit_depth = max(8, int(pixels.max()).bit_length())
    return (pixels.clip(min=0) >> (bit_depth + bit_depth % 2 - 8)).astype(np.uint8)


def convert_to_image(image: object) -> Image.Image:
    """Convert an in-memory image in the same way as `read_image` converts a file.

    Args:
        image: A PIL image, an encoded image as bytes or a binary file, or a uint8 or uint16 array
            in grayscale, RGB or RGBA, channels last.

    Returns:
        An upright 8-bit RGB image.

    Raises:
        MienError: If `image` is empty, cannot be decoded, or has another type or shape.
    """
    if isinstance(image, io.TextIOBase):
        raise MienError("an image file must be opened in binary mode")
    if hasattr(image, "read"):
        image = image.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return read_image(bytes(image))
    if isinstance(image, Image.Image) and 0 not in image.size:
        with _translate_errors("the image"):
            return _convert_to_upright_rgb(image, "the image")
    array = np.asarray(image)
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if not (has_valid_shape and array.size and array.dtype in (np.uint8, np.uint16)):
        expected = "a path, bytes, a PIL image, or a uint8 array of (height, width, 3)"
        raise MienError(f"an image must be {expected}, not {array.dtype} of {array.shape}")
    if array.dtype == np.uint16:
        array = _convert_to_8_bit(np.atleast_3d(array)[..., :3])
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array).convert("RGB")


def _convert_to_upright_rgb(image: Image.Image, name: object) -> Image.Image:
    """Avoid Pillow's `exif_transpose`, which rewrites the tags and fails on a malformed one."""
    image.load()  # which already applies the orientation of a TIFF
    transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = image.copy() if transpose is None else image.transpose(transpose)
    image.info = {}
    if image.mode == "F":
        raise MienError(f"{name}: floating-point pixels have no fixed range; use 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grayscale instead of scaling it
        image = Image.fromarray(_convert_to_8_bit(np.asarray(image)))
    return image if image.mode == "RGB" else image.convert("RGB")


def get_middle_frame(clips: np.ndarray) -> np.ndarray:
    """Select the middle frame of clips whose square frames are stacked vertically.

    Args:
        clips: An array of shape (..., frames * size, size, channels).

    Returns:
        A view of shape (..., size, size, channels).
    """
    height, size = clips.shape[-3:-1]
    start = height // size // 2 * size
    return clips[..., start : start + size, :, :]


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of an image to a network's input. Networks normalize the uint8 values.

    Attributes:
        size: The width and height of the output, in pixels.
        grey: Whether to convert to grayscale instead of RGB.
        crop: Whether to center-crop, as in CLIP's training, instead of resizing the full image.
        frames: The number of frames in a clip, which are stacked vertically.

    Raises:
        MienError: If `size` or `frames` is out of range.
    """

    size: int
    grey: bool
    crop: bool = False
    frames: int = 1

    def __post_init__(self) -> None:
        for name, maximum in (("size", MAX_IMAGE_SIZE), ("frames", MAX_FRAME_COUNT)):
            value = getattr(self, name)
            check_option(0 < value <= maximum, f"data.{name}", f"from 1 to {maximum}", value)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (height, width, channels) of one sample."""
        return self.frames * self.size, self.size, 1 if self.grey else 3

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Convert `image` to a uint8 array of shape (size, size, channels)."""
        image = image.convert("L" if self.grey else "RGB")
        if self.crop:
            image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BICUBIC)
        else:
            image = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))

    def fit_within_size(self, image: Image.Image) -> np.ndarray:
        """Convert `image` to a detector's input, preserving its aspect ratio.

        Returns:
            A uint8 array of shape (height, width, channels), downscaled only if it exceeds `size`.
        """
        image = image.convert("L" if self.grey else "RGB")
        if max(image.size) > self.size * min(image.size):  # `thumbnail` would give 0 pixels
            size = (self.size, 1) if image.width > image.height else (1, self.size)
            image = image.resize(size, Image.Resampling.BILINEAR)
        image.thumbnail((self.size, self.size), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))
