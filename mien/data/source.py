"""The pipeline from files to a `PreparedDataset`: read, decode, group and split."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mien.data import grouping
from mien.data.decoding import DecodedSamples, decode_samples
from mien.data.grouping import DuplicateLevel, Grouping
from mien.data.prepared import PreparedDataset, compute_data_fingerprint
from mien.data.splits import SplitRule
from mien.data.table import SampleTable
from mien.detection.cropping import FaceCropper
from mien.errors import MienError, format_names
from mien.io.images import Preprocessing

Memo = dict[object, Any]

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class DataSource:
    """An immutable description of a dataset. Each stage is computed when it is first needed.

    Args:
        root: The dataset's file or directory.
        reader: Lists the samples at `root`.
        reader_key: Equal for sources whose readers return the same samples.
        preprocessing: How an image becomes a network's input.
        rule: How the samples are split.
        duplicate_level: Which images must share a split.
        is_ungrouped: Whether the user has declared all samples independent.
        skip_unreadable: Whether a file that fails to decode is left out instead of refused.
        cropper: Crops each image to its face.
        is_evaluation_only: Whether the requirements on training data are waived.
        memo: Shared by the runs of an experiment, so that the files are read once.
    """

    root: str | None
    reader: Callable[[Path], SampleTable]
    reader_key: str
    preprocessing: Preprocessing
    rule: SplitRule
    duplicate_level: DuplicateLevel
    is_ungrouped: bool
    skip_unreadable: bool
    cropper: FaceCropper | None = None
    is_evaluation_only: bool = False
    memo: Memo = field(default_factory=dict)

    def memoize[T](self, stage: object, compute: Callable[[], T]) -> T:
        """Compute a stage once for this data.

        Args:
            stage: A hashable key, with every setting outside `reader_key` that the result uses.
            compute: Computes the result.

        Returns:
            The stored or new result.
        """
        if (key := (stage, self.reader_key, self.skip_unreadable)) not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    @property
    def raw_table(self) -> SampleTable:
        """The samples as the files list them, before any image is opened."""
        if not self.root:
            raise MienError("data.root is not set; add --data.root DIR")
        if not (root := Path(self.root).expanduser()).exists():
            raise MienError(f"{root}: no such file or directory (data.root)")
        return self.memoize("raw_table", lambda: self._read_table(root))

    @property
    def decoded(self) -> DecodedSamples:
        """The samples' pixels and digests."""
        stage = self.preprocessing, self.cropper and self.cropper.digest
        return self.memoize(stage, self._decode)

    @property
    def table(self) -> SampleTable:
        """`raw_table` with the labels of unusable samples removed."""
        return self.memoize("table", self._filter_table)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images and labels."""
        return compute_data_fingerprint(self.table, self.decoded)

    @property
    def finds_related_images(self) -> bool:
        """Whether altered versions of an image count as that image."""
        return self.duplicate_level == "related" and self.preprocessing.frames == 1

    @cached_property
    def duplicate_ids(self) -> np.ndarray:
        """An id per sample, shared by its duplicates."""
        if self.duplicate_level == "identical":
            return self.decoded.digests
        # A named subject's crops stay together anyway, and a false match would join two subjects.
        return self.decoded.find_near_duplicates(is_strict=self.raw_table.get_column("group") != "")

    @cached_property
    def grouping(self) -> Grouping:
        """The samples that must share a split, apart from named subjects."""
        ids, originals = self.duplicate_ids, self.raw_table.get_column("original")
        if len(indices := np.flatnonzero(originals != "")):
            ids = grouping.join_groups(ids, indices, originals[indices])
        if not self.finds_related_images or self.is_ungrouped or self.rule.protocol == "paper":
            return Grouping(ids)
        inputs = self.table, self.decoded, ids
        return grouping.group_related_samples(*inputs, keeps_given_split=not self.rule.folds)

    def drop_training_options(self) -> "DataSource":
        """Remove the options that apply only to a model's own training data.

        Returns:
            The source to evaluate a model on, if it was trained on other data.
        """
        return self

    def postprocess_split(self, data: PreparedDataset) -> PreparedDataset:
        """Apply any check or change that this kind of source needs after splitting.

        Args:
            data: The split dataset.

        Returns:
            The dataset to use.
        """
        return data

    def _read_table(self, root: Path) -> SampleTable:
        return self.reader(root)

    def _filter_table(self) -> SampleTable:
        return self.raw_table.remove_labels(self.decoded.is_unreadable, "unreadable files")

    def _decode(self) -> DecodedSamples:
        table, skip = self.raw_table, self.skip_unreadable
        decoded = decode_samples(table, self.preprocessing, self.cropper, skip_unreadable=skip)
        missed = decoded.missed_fractions * ~decoded.is_unreadable
        for problem, mask in {
            "no face was found in these, so they are not cropped to one": missed == 1,
            "the face was lost in most frames of these": (missed > 0.5) & (missed < 1),
            "these show several faces, and the most confident is used": decoded.has_multiple_faces,
        }.items():
            if ids := table.get_column("id")[mask].tolist():
                log.warning("%s: %s: %s", table.source, problem, format_names(ids, 50))
        return decoded


def prepare_dataset(source: DataSource, rule: SplitRule | None = None) -> PreparedDataset:
    """Read, decode, group and split a dataset.

    Args:
        source: The dataset.
        rule: A split rule, such as one fold's, to use instead of `source.rule`.

    Returns:
        The immutable result.

    Raises:
        MienError: If the data is invalid or cannot be split.
    """
    rule = rule or source.rule
    data = grouping.split_by_groups(source.table, source.decoded, source.grouping, rule)
    return source.postprocess_split(data)
