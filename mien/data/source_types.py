"""The data sources whose pipeline differs from that of plain face images."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from mien.data.clip_versions import expand_decoded, expand_table
from mien.data.decoding import DecodedSamples, decode_samples
from mien.data.prepared import PreparedDataset
from mien.data.readers.layout import DEFAULT_LAYOUT, Layout
from mien.data.readers.mix import MixSource, read_mix
from mien.data.source import DataSource
from mien.data.table import SampleTable
from mien.errors import MienError, check_option
from mien.io.images import Preprocessing

_MIN_PLACEHOLDER_COUNT = 3


class SceneSource(DataSource):
    """Web images, where a dead link is often saved as the site's placeholder under every class."""

    def _filter_table(self) -> SampleTable:
        table = super()._filter_table()
        labels, digests = table.get_column("label"), self.decoded.digests
        values, counts = np.unique_counts(digests[labels != ""])
        is_placeholder = np.zeros(len(labels), bool)
        for digest in values[counts >= _MIN_PLACEHOLDER_COUNT]:
            indices = np.flatnonzero((digests == digest) & (labels != ""))
            files = {table.samples[index].id.partition("#")[0] for index in indices}
            if len(files) >= _MIN_PLACEHOLDER_COUNT and len(set(labels[indices])) > 1:
                is_placeholder[indices] = True
        return table.remove_labels(is_placeholder, "duplicates of a placeholder image")


class BoxSource(DataSource):
    """Images with boxes. The split needs only their digests, so no pixels are kept."""

    def _decode(self) -> DecodedSamples:
        no_pixels = Preprocessing(1, grey=True)
        return decode_samples(self.raw_table, no_pixels, skip_unreadable=self.skip_unreadable)

    def postprocess_split(self, data: PreparedDataset) -> PreparedDataset:
        for split in ("train", "val"):
            if all(sample.required_boxes[:, 4].all() for sample in data.get_samples(split)):
                raise MienError(f"{data.table.source}: its {split} images have no box to find")
        return data


class ClipSource(DataSource):
    """Clips, which must name their subjects."""

    @property
    def table(self) -> SampleTable:
        # Outside `memo`, which an evaluation that waives this check may have filled.
        if not (self.raw_table.has_groups or self.is_ungrouped or self.is_evaluation_only):
            raise MienError(
                f"{self.raw_table.source}: names no people or animals, so one could be in two "
                "splits; add a group column or --data.group_pattern, or if every clip shows "
                "a different subject, --data.ungrouped true"
            )
        return super().table


class AugmentedClipSource(DataSource):
    """The MA-LSTM paper's protocol, which augments each clip before the split."""

    def drop_training_options(self) -> DataSource:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return replace(DataSource(**fields), reader_key=f"original {self.reader_key}")

    def _read_table(self, root: Path) -> SampleTable:
        return expand_table(self.drop_training_options().raw_table)

    def _decode(self) -> DecodedSamples:
        return expand_decoded(self.drop_training_options().decoded)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedSource(DataSource):
    """Several datasets as one table. `reader` is unused.

    Args:
        shared_options: The options of `MixSource` that apply to every part.
        source_options: Each part's own options, by name.
        excluded_classes: The classes to leave out.
        layout: Where the user's own files state their labels, subjects and splits.
        crops_all_sources: Whether to crop the parts whose layout does not state their framing.
        unseen_class: A class that only the test split has.
    """

    shared_options: dict[str, Any]
    source_options: dict[str, dict[str, Any]]
    excluded_classes: list[str]
    layout: Layout = DEFAULT_LAYOUT
    crops_all_sources: bool = False
    unseen_class: str | None = None

    @cached_property
    def parts(self) -> list[MixSource]:
        """The validated parts."""
        options = self.source_options.items()
        return [MixSource.parse(name, self.shared_options, values) for name, values in options]

    def drop_training_options(self) -> Self:
        options = self.shared_options | {"cap": None}  # which was a training budget
        return replace(self, shared_options=options, reader_key=f"uncapped {self.reader_key}")

    def _read_table(self, root: Path) -> SampleTable:
        declared = {name for part in self.parts for name in part.classes}
        excluded = set(self.excluded_classes)
        undeclared = sorted(excluded - declared)
        if undeclared and all(part.labels for part in self.parts):
            raise MienError(f"data.exclude: data.labels has no class '{undeclared[0]}'")
        table = read_mix(
            root, self.parts, sorted(excluded & declared), self.crops_all_sources, self.layout
        )
        table = table.exclude_classes(undeclared)
        if (empty := declared - excluded - set(table.classes)) and not self.is_evaluation_only:
            raise MienError(
                f"{root}: no image goes to the class '{min(empty)}' of data.labels; "
                f"leave it out with --data.exclude {min(empty)}"
            )
        return table

    def postprocess_split(self, data: PreparedDataset) -> PreparedDataset:
        if (name := self.unseen_class) is None:
            return data
        classes = data.table.classes
        check_option(name in classes, "data.unseen", " or ".join(classes), name)
        is_removed = (data.splits != "test") & (data.table.get_column("label") == name)
        return replace(data, splits=np.where(is_removed, "", data.splits))
