"""A dataset that has been read, decoded, grouped and split."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mien.data.decoding import DecodedSamples
from mien.data.splits import SplitRule, link_groups
from mien.data.table import Sample, SampleTable
from mien.io.cache import hash_content
from mien.metrics.predictions import DUPLICATE_GROUP_PREFIX


def compute_data_fingerprint(table: SampleTable, decoded: DecodedSamples) -> str:
    """Hash the images and labels, but not the paths, so that data can be moved.

    Args:
        table: The samples.
        decoded: Their digests.

    Returns:
        The hash.
    """
    parts: list[Any] = [sample.boxes for sample in table.samples] if table.has_boxes else []
    if table.task:
        parts = [table.task, table.classes, [sample.targets for sample in table.samples]]
    elif any(sample.votes and len(sample.votes) > 1 for sample in table.samples if sample.metadata):
        parts = [[sorted((sample.votes or {}).items()) for sample in table.samples]]  # by raters
    return hash_content(decoded.digests, table.get_column("label").tolist(), *parts)


def sum_digests(digests: Iterable[int]) -> str:
    """Compute an order-independent checksum. The checksums of parts add up to that of all.

    Args:
        digests: The content digests.

    Returns:
        16 hexadecimal digits.
    """
    return f"{sum(digests) % 2**64:016x}"


@dataclass(frozen=True)
class PreparedDataset:
    """All that training and evaluation need to know about the data.

    Args:
        table: The samples.
        decoded: Their pixels and digests.
        cluster_ids: An id per sample, shared by duplicates and related images.
        splits: "train", "val" or "test" for each sample, or "" if it is unused.
        rule: The rule that assigned `splits`.
    """

    table: SampleTable
    decoded: DecodedSamples
    cluster_ids: np.ndarray
    splits: np.ndarray
    rule: SplitRule

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Hashes of the data and of its split, by which a run recognizes them."""
        data_hash = compute_data_fingerprint(self.table, self.decoded)
        return {"data": data_hash, "split": hash_content(self.splits.tolist(), self.rule.protocol)}

    @property
    def median_duration(self) -> float | None:
        """The median length of the training clips in seconds, if they are videos."""
        durations = self.decoded.durations[self.get_indices("train")]
        return round(float(np.median(durations[durations > 0])), 3) if durations.any() else None

    def get_indices(self, split: str) -> np.ndarray:
        """Locate the samples of a split.

        Args:
            split: "train", "val" or "test".

        Returns:
            Their indices in `table`.
        """
        return np.flatnonzero(self.splits == split)

    def get_samples(self, split: str) -> list[Sample]:
        """Select the samples of a split.

        Args:
            split: "train", "val" or "test".

        Returns:
            The samples, in the order of `table`.
        """
        return [self.table.samples[index] for index in self.get_indices(split)]

    def get_digests(self, split: str) -> np.ndarray:
        """Select the content digests of a split.

        Args:
            split: "train", "val" or "test".

        Returns:
            One digest per sample.
        """
        return self.decoded.digests[self.get_indices(split)]

    def get_group_names(self, split: str) -> list[str]:
        """Name the groups of a split.

        Args:
            split: "train", "val" or "test".

        Returns:
            Each sample's subject, or else a name for its duplicates in `split`, or "".
        """
        samples = self.get_samples(split)
        _, first_indices, inverse, sizes = np.unique_all(self.cluster_ids[self.get_indices(split)])
        cluster_names = [
            DUPLICATE_GROUP_PREFIX + samples[index].id if size > 1 else ""
            for index, size in zip(first_indices, sizes, strict=True)
        ]
        pairs = zip(samples, inverse, strict=True)
        return [sample.group or cluster_names[cluster] for sample, cluster in pairs]

    def describe_split(self, split: str) -> dict[str, str]:
        """Describe how a split was held out, which is reported together with its metrics.

        Args:
            split: "train", "val" or "test".

        Returns:
            Its origin, its grouping, the checksum of its images, and `labels` if those are
            model-labelled.
        """
        has_group = self.table.get_column("group")[self.get_indices(split)] != ""
        grouping = "inferred" if self.rule.has_inferred_groups else "ungrouped"
        if has_group.any() and self.rule.protocol == "default":
            grouping = "grouped" if has_group.all() else "partly grouped"
        is_model_labelled = any(sample.is_model_labelled for sample in self.get_samples(split))
        return {
            **({"labels": "model-labelled"} if is_model_labelled else {}),
            "split": self.rule.describe_origin(self.table, self.splits, split),
            "grouping": grouping,
            "pictures": sum_digests(self.get_digests(split).tolist()),
        }

    def format_summary(self) -> str:
        """Summarize the dataset for the log.

        Returns:
            The split sizes and the classes, on two lines.
        """
        table, cluster_ids = self.table, self.cluster_ids
        sizes = (f"{np.sum(self.splits == split)} {split}" for split in ("train", "val", "test"))
        text = ", ".join(sizes)
        is_unused = (self.splits == "") & (table.get_column("label") != "")
        held_out_ids = cluster_ids[np.isin(self.splits, ("val", "test"))]
        if count := np.sum(is_unused & np.isin(cluster_ids, held_out_ids)):
            text += f" ({count} duplicates of val or test images left out of training)"
        if self.rule.has_inferred_groups:
            text += f" ({len(np.unique(cluster_ids))} groups of related images were inferred)"
        if table.has_groups and self.rule.protocol == "default":
            groups = table.get_column("group")
            linked_ids = link_groups(groups, cluster_ids)[groups != ""]
            if count := len({*groups} - {""}) - len(set(linked_ids)):
                text += f" ({count} subjects stay with another, who has the same image)"
        heading = "Outputs" if table.task else "Classes"
        return f"{table.source}: {text}\n{heading}: {', '.join(table.classes)}"
