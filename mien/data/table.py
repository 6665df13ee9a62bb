"""The table of samples that every dataset reader returns."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from mien.data.vocabulary import EMOTIONS
from mien.errors import MienError

log = logging.getLogger(__name__)


class Box(NamedTuple):
    """A box in pixels. Clip digests hash its `repr`, so its name and fields must not change."""

    x1: float
    y1: float
    x2: float
    y2: float

    def check_within(self, size: tuple[int, int], location: object) -> None:
        """Check that the box's center is inside a frame.

        Args:
            size: The frame's width and height.
            location: The file or line for the error message.

        Raises:
            MienError: If the center is outside.
        """
        width, height = size
        if self.x1 + self.x2 > 2 * width or self.y1 + self.y2 > 2 * height:
            frame = f"the frame of {width}x{height} pixels"
            raise MienError(f"{location}: the box lies outside {frame}")


class Sample(NamedTuple):
    """One image or clip.

    Args:
        id: A unique name, usually its path relative to the root.
        label: Its class, or "" if it is neither trained nor evaluated on.
        image: Its file, a clip's frame directory, or its uint8 pixels.
        group: The subject, who stays in one split.
        split: "train", "val" or "test", if the dataset assigns one.
        votes: The vote count by class, for soft labels.
        subject_box: Where the subject is at the start of a clip.
        boxes: For detection, rows of four corners and a flag that is 1 for a difficult box.
        source: Its dataset, in a mix.
        is_cropped: Whether it is a face crop already.
        original: The image or recording that it derives from, if its path says.
        is_published: Whether `split` is a public dataset's official one.
        targets: Its numeric targets by name, without the missing ones.
        metadata: Its other manifest cells, as pairs of column and text.
        is_model_labelled: Whether a model proposed its `boxes`.
    """

    id: str
    label: str
    image: Path | np.ndarray
    group: str = ""
    split: str = ""
    votes: dict[str, int] | None = None
    subject_box: Box | None = None
    boxes: np.ndarray | None = None
    source: str = ""
    is_cropped: bool = False
    original: str = ""
    is_published: bool = False
    targets: dict[str, float] | None = None
    metadata: tuple[tuple[str, str], ...] = ()
    is_model_labelled: bool = False

    @property
    def path(self) -> Path:
        """`image`, which must be a path."""
        assert isinstance(self.image, Path)
        return self.image

    @property
    def required_boxes(self) -> np.ndarray:
        """`boxes`, which must be set."""
        assert self.boxes is not None
        return self.boxes


@dataclass(frozen=True)
class SampleTable:
    """A dataset's samples, before any image is decoded.

    Args:
        source: The file or directory that error messages name.
        samples: The samples, in a deterministic order.
        is_official: Whether their split is the published one.
        has_user_classes: Whether the class names are the user's instead of mien's emotion names.
        framing: How closely the images are cropped to the face, if the layout determines it.
        task: The name of the task that the samples' `targets` are for, if they have any.
        output_names: The names of a model's outputs for those targets.

    Raises:
        MienError: If no sample has a label.
    """

    source: Path
    samples: list[Sample]
    is_official: bool = False
    has_user_classes: bool = False
    framing: Literal["tight", "loose"] | None = None
    task: str | None = None
    output_names: Sequence[str] = ()
    _columns: dict[str, np.ndarray] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        if not self.classes:
            raise MienError(f"{self.source}: holds no labelled images")

    @cached_property
    def classes(self) -> list[str]:
        """The names of a model's outputs: `output_names`, or else `labels`."""
        return list(self.output_names or self.labels)

    @cached_property
    def labels(self) -> list[str]:
        """The distinct labels, sorted so that every form of a dataset gives the same order."""
        return sorted({sample.label for sample in self.samples} - {""})

    @cached_property
    def has_groups(self) -> bool:
        """Whether any sample names its subject."""
        return any(sample.group for sample in self.samples)

    @property
    def has_boxes(self) -> bool:
        """Whether this is a detection dataset."""
        return self.samples[0].boxes is not None

    def get_column(self, name: str) -> np.ndarray:
        """Collect one field of every sample.

        Args:
            name: A field of `Sample`.

        Returns:
            The cached array of its values.
        """
        if name not in self._columns:
            self._columns[name] = np.array([getattr(sample, name) for sample in self.samples])
        return self._columns[name]

    def exclude_classes(self, classes: Sequence[str]) -> Self:
        """Remove the samples of some classes.

        Args:
            classes: The class names.

        Returns:
            A new table.

        Raises:
            MienError: If a class is unknown.
        """
        if not self.has_user_classes:  # any spelling matches, and the dataset may lack the class
            classes = [EMOTIONS.get(name.lower(), name) for name in classes]
        for name in classes:
            if name not in self.classes and (self.has_user_classes or name not in EMOTIONS):
                raise MienError(f"data.exclude: {self.source} has no class '{name}'")
        return replace(self, samples=[item for item in self.samples if item.label not in classes])

    def remove_labels(self, mask: np.ndarray, description: str) -> Self:
        """Mark samples as unused. They keep their indices.

        Args:
            mask: True for each sample to mark.
            description: What messages call those samples.

        Returns:
            The table, with their labels empty.

        Raises:
            MienError: If that empties a class.
        """
        if not mask.any():
            return self
        if emptied := set(self.labels) - set(self.get_column("label")[~mask].tolist()):
            raise MienError(f"{self.source}: class '{min(emptied)}' has nothing but {description}")
        example = self.get_column("id")[mask][0]
        log.info("%s: leaving out %d %s, such as %s", self.source, mask.sum(), description, example)
        samples = list(self.samples)
        for index in np.flatnonzero(mask):
            samples[index] = samples[index]._replace(label="")
        return replace(self, samples=samples)

    def assign_groups(self, pattern: str) -> Self:
        """Set each sample's group from its id.

        Args:
            pattern: A regular expression whose first group captures the subject.

        Returns:
            A new table.

        Raises:
            MienError: If `pattern` is invalid, or captures nothing in some id.
        """
        try:
            expression = re.compile(pattern)
        except re.error as error:
            raise MienError(f"data.group_pattern '{pattern}' is not valid: {error}") from error
        if not expression.groups:
            raise MienError(f"data.group_pattern '{pattern}' needs (brackets) around the subject")
        samples = []
        for sample in self.samples:
            if not (match := expression.search(sample.id)) or not match[1]:
                raise MienError(f"data.group_pattern '{pattern}' finds no group in '{sample.id}'")
            samples.append(sample._replace(group=match[1]))
        return replace(self, samples=samples)
