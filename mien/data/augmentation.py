"""Augmentation of training images. Random values are passed in, so that runs are reproducible."""

import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mien.errors import MienError, check_option

RANDOM_VALUE_COUNT = 6  # per sample: five for the warp, and a seed for erasing and albumentations


@dataclass(frozen=True)
class Warp:
    """A batched affine augmentation on the batch's device, with random parameters per image.

    Args:
        rotate: The maximum rotation in either direction, in degrees.
        scale: The maximum zoom in or out, as a fraction.
        shift: The maximum translation along each axis, as a fraction of the image size.
        flip: Whether to flip half of the images horizontally.
        erase: The probability of random erasing, which fills a rectangle after the warp.
    """

    rotate: float = 0.0
    scale: float = 0.0
    shift: float = 0.0
    flip: bool = False
    erase: float = 0.0

    def __post_init__(self) -> None:
        check_option(0 <= self.rotate <= 180, "data.warp.rotate", "from 0 to 180", self.rotate)
        for name, value in (("scale", self.scale), ("shift", self.shift)):
            check_option(0 <= value < 1, f"data.warp.{name}", "at least 0 and below 1", value)
        check_option(0 <= self.erase <= 1, "data.warp.erase", "from 0 to 1", self.erase)

    def __call__(self, images: Tensor, random_values: Tensor) -> Tensor:
        """Augment a batch.

        Args:
            images: Float images or clips of shape (batch, channels, frames * size, size).
            random_values: Values in [0, 1) of shape (batch, `RANDOM_VALUE_COUNT`).

        Returns:
            The augmented images, with the same shape.
        """
        if self == Warp():
            return images
        batch_size, _, height, size = images.shape
        if height > size:  # a clip: treat its frames as channels, so that they share one warp
            return self(images.reshape(batch_size, -1, size, size), random_values).reshape_as(
                images
            )
        rotation, zoom, shift_x, shift_y, flip = (2 * random_values[:, :5] - 1).unbind(dim=1)
        angle, zoom = torch.deg2rad(rotation * self.rotate), 1 + zoom * self.scale
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        sign = torch.where((flip < 0) & self.flip, -1.0, 1.0)
        max_shift = 2 * self.shift  # grid coordinates run from -1 to 1
        entries = [sign * cos, -sin, max_shift * shift_x, sign * sin, cos, max_shift * shift_y]
        matrices = torch.stack(entries, dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
        warped = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return self._erase_rectangles(warped, random_values[:, -1:]) if self.erase else warped

    def _erase_rectangles(self, images: Tensor, seeds: Tensor) -> Tensor:
        """Fill a rectangle of 15% to 50% of the image size per axis with the mean color."""
        # Shifting a seed left by five bits at a time derives five uniform values from it.
        values = (seeds * 32 ** torch.arange(5, device=seeds.device)) % 1
        is_selected, centers, extents = values[:, 0] < self.erase, values[:, 1:3], values[:, 3:]
        positions = torch.linspace(0, 1, images.shape[-1], device=seeds.device)
        is_inside = (positions - centers[..., None]).abs() < 0.075 + 0.175 * extents[..., None]
        mask = is_selected[:, None, None] & is_inside[:, 0, :, None] & is_inside[:, 1, None, :]
        return torch.where(mask[:, None], images.mean(dim=(2, 3), keepdim=True), images)


class Transforms:
    """An albumentations pipeline, built from a YAML list of `Name: {argument: value}` steps."""

    def __init__(
        self, steps: list[Any], shape: tuple[int, ...], *, allow_spatial: bool = True
    ) -> None:
        """Build the pipeline and run each step once, whatever its probability, to validate it.

        Args:
            steps: The value of `data.transforms`.
            shape: The (height, width, channels) of one frame.
            allow_spatial: Whether spatial transforms are allowed.

        Raises:
            MienError: If a step is invalid, changes the shape or dtype, or is spatial although
                `allow_spatial` is false.
        """
        import albumentations

        try:
            with warnings.catch_warnings():  # albumentations only warns about a misspelt argument
                warnings.filterwarnings("error", "Argument.* not valid")
                transforms = [_build_step(step) for step in steps]
            self.pipeline = albumentations.Compose(transforms)
            blank_image, leaves = np.zeros(shape, np.uint8), _flatten_steps(transforms)
            outputs = [(step, step(image=blank_image, force_apply=True)) for step in leaves]
        except Exception as error:  # any exception from a step is caused by its arguments
            raise MienError(f"data.transforms: {error}") from error
        for step, output in outputs:
            prefix = f"data.transforms: {type(step).__name__}"
            if not (allow_spatial or isinstance(step, albumentations.ImageOnlyTransform)):
                raise MienError(f"{prefix} would invalidate the boxes; use data.warp")
            if output["image"].shape != shape or output["image"].dtype != np.uint8:
                raise MienError(f"{prefix} must return uint8 images of shape {shape}")

    def __call__(self, images: np.ndarray, random_values: np.ndarray) -> np.ndarray:
        """Augment a batch.

        Args:
            images: uint8 images or clips of shape (batch, frames * size, size, channels).
            random_values: Values in [0, 1), one row per image. The last column seeds the pipeline.

        Returns:
            The augmented images, with the same shape and dtype.
        """
        seeds = (int(value * 2**31) for value in random_values[:, -1])
        return np.stack([self._augment_image(*pair) for pair in zip(images, seeds, strict=True)])

    def _augment_image(self, image: np.ndarray, seed: int) -> np.ndarray:
        # `set_random_seed` would give every step the same random stream, and so correlate them.
        self.pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        height, size, *channels = image.shape
        if height == size:
            return self.pipeline(image=image)["image"]
        # The frames of a clip share their parameters, or augmentation would add false motion.
        frames = image.reshape(-1, size, size, *channels)
        return self.pipeline(images=frames)["images"].reshape(image.shape)


def _flatten_steps(steps: list[Any]) -> Iterator[Any]:
    from albumentations import BaseCompose

    for step in steps:
        yield from _flatten_steps(step.transforms) if isinstance(step, BaseCompose) else [step]


def _build_step(step: Any) -> Any:
    import albumentations

    entry = {step: {}} if isinstance(step, str) else step
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError(f"each step must be one `Name: {{argument: value}}`, not {step}")
    [(name, arguments)] = entry.items()
    step_class = getattr(albumentations, name, None)
    base_classes = (albumentations.BasicTransform, albumentations.BaseCompose)
    if not (isinstance(step_class, type) and issubclass(step_class, base_classes)):
        raise ValueError(f"albumentations has no transform '{name}'")
    arguments = dict(arguments or {})
    if "transforms" in arguments:  # a composition, such as OneOf
        arguments["transforms"] = [_build_step(child) for child in arguments["transforms"]]
    return step_class(**arguments)
