"""Clips of one subject each: videos or frame directories, in class directories or a manifest."""

from pathlib import Path
from typing import Any

from mien.data.readers.class_directories import CLIPS
from mien.data.readers.registry import READERS, read_table
from mien.data.source import DataSource
from mien.data.source_types import AugmentedClipSource, ClipSource
from mien.data.table import SampleTable
from mien.datamodules.base import ImageDataModule
from mien.errors import MienError, check_option
from mien.io.images import MAX_FRAME_COUNT, Preprocessing


class PigClipsDataModule(ImageDataModule):
    """Evenly spaced frames, cropped along one face's track and augmented alike."""

    modality = "clips"

    def __init__(
        self, size: int = 224, grey: bool = False, frames: int = 16, **kwargs: Any
    ) -> None:
        """`kwargs` are those of `ImageDataModule`.

        Args:
            size: The frame size in pixels.
            grey: Whether to convert to grayscale.
            frames: The number of frames sampled from each clip.
        """
        is_valid = 2 <= frames <= MAX_FRAME_COUNT
        check_option(is_valid, "data.frames", f"from 2 to {MAX_FRAME_COUNT}", frames)
        super().__init__(Preprocessing(size, grey, frames=frames), **kwargs)
        is_user_layout = self.dataset not in READERS
        check_option(is_user_layout, "data.dataset", "folder or manifest", self.dataset)

    def read_samples(self, root: Path) -> SampleTable:
        return read_table(self.dataset, root, self.layout, CLIPS)

    def create_source(self, **fields: Any) -> DataSource:
        return (AugmentedClipSource if fields["rule"].protocol == "paper" else ClipSource)(**fields)

    def select_detector(self, source: DataSource) -> str:
        raise MienError(
            "data.detector is not set; name a detector's run, `faces` for people, "
            "or `none` if the clips show nothing but the face"
        )
