"""A decoded video frame, and its conversion to an upright 8-bit SDR image."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from PIL import Image

from mien.io.tone_mapping import HLG, PQ, apply_tone_mapping

if TYPE_CHECKING:
    import av


class DisplayTransform(NamedTuple):
    """The transform from stored pixels to displayed pixels, applied in field order."""

    size: tuple[int, int]  # of the first frame with square pixels; a stream may change its size
    transpose: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False

    @classmethod
    def from_frame(cls, frame: "av.VideoFrame", pixel_aspect_ratio: float) -> Self:
        """Read the display matrix. `frame.rotation` reports a mirror as a 180-degree rotation."""
        size = round(frame.width * pixel_aspect_ratio), frame.height
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls(size)
        (xx, xy), (yx, yy) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(xy) > abs(xx):
            return cls(size, True, yx < 0, xy < 0)
        return cls(size, False, xx < 0, yy < 0)


class DecodedFrame(NamedTuple):
    """A video frame that is converted to RGB only on demand.

    Attributes:
        time: The display time, in seconds from the first frame.
        decoded: The decoder's output.
        display: The transform from stored pixels to displayed pixels.
    """

    time: float
    decoded: "av.VideoFrame"
    display: DisplayTransform

    def subsample_luma(self) -> np.ndarray:
        """Return the luma of every eighth row and column, which needs no color conversion."""
        return self.decoded.to_ndarray(format="gray")[::8, ::8]

    def to_array(self, is_gray: bool = False) -> np.ndarray:
        """Convert the frame to upright 8-bit SDR values with square pixels.

        Args:
            is_gray: Whether to return the luma instead of RGB, which needs no color conversion.
        """
        (width, height), transpose, flip_horizontal, flip_vertical = self.display
        is_hdr = (transfer := self.decoded.color_trc) in (PQ, HLG)
        pixel_format = "gray" if is_gray and not is_hdr else "rgb24"
        pixels = self.decoded.to_ndarray(format=pixel_format, width=width, height=height, threads=1)
        pixels = pixels.swapaxes(0, 1) if transpose else pixels
        pixels = pixels[:: -1 if flip_vertical else 1, :: -1 if flip_horizontal else 1]
        if is_hdr:
            image = apply_tone_mapping(Image.fromarray(pixels), transfer)
            return np.asarray(image.convert("L") if is_gray else image)
        return pixels

    def to_image(self) -> Image.Image:
        """Like `to_array`, as an RGB image."""
        return Image.fromarray(self.to_array())
