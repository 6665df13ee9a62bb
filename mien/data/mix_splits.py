"""Splitting a table of several sources, so that each source contributes to every split."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from mien.data.splits import SplitRule, link_groups
from mien.data.table import SampleTable
from mien.errors import MienError, format_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MixSplitRule(SplitRule):
    """A `SplitRule` that draws the missing splits of each source separately.

    Attributes:
        hold_out: The name of a source that is the entire test split, if any.
    """

    hold_out: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hold_out and self.folds:
            raise MienError("data.hold_out names the test data, so there can be no folds as well")

    def assign_evaluation_splits(
        self, table: SampleTable, split: str, *, ignore_given: bool
    ) -> np.ndarray:
        """Like the base method, but `hold_out` is the entire test split."""
        if not (self.hold_out and split == "test"):
            return super().assign_evaluation_splits(table, split, ignore_given=ignore_given)
        splits = super().assign_evaluation_splits(table, split, ignore_given=True)
        return np.where(table.get_column("source") == self.hold_out, splits, "")

    def describe_origin(self, table: SampleTable, splits: np.ndarray, split: str) -> str:
        """Like the base method, but "held-out source" for the test split of `hold_out`."""
        is_held_out = self.hold_out and split == "test"
        return "held-out source" if is_held_out else super().describe_origin(table, splits, split)

    def _create_splits(self, table: SampleTable, cluster_ids: np.ndarray) -> np.ndarray:
        sources, has_label = table.get_column("source"), table.get_column("label") != ""
        assign = self._assign_fold if self.folds else self._assign_given_by_source
        splits = np.where(has_label, assign(table, cluster_ids), "")
        is_grouped, groups = self.protocol != "paper", table.get_column("group")
        units = link_groups(groups, cluster_ids) if is_grouped else np.arange(len(splits))
        test_fraction = 0 if self.folds or self.hold_out else self.test_fraction
        for split, fraction in (("test", test_fraction), ("val", self.val_fraction)):
            if split == "val":  # or it could be drawn from subjects of the test split
                splits[(splits == "train") & np.isin(units, units[splits == "test"])] = ""
            is_done = np.isin(sources, sources[splits == split])
            for name in dict.fromkeys(sources.tolist()):
                is_candidate = (sources == name) & (splits == "train")
                if not fraction or not is_candidate.any() or is_done[sources == name].any():
                    continue
                # A unit that an earlier source has too keeps its split, and is not drawn again.
                splits[is_candidate & np.isin(units, units[splits == split])] = split
                indices = np.flatnonzero(is_candidate & ~np.isin(units, units[is_done & has_label]))
                if 2 * len(indices) >= is_candidate.sum():
                    source = replace(table, source=table.source / name)  # for error messages
                    splits[self._draw_split(source, cluster_ids, indices, fraction, split)] = split
                is_done |= sources == name
        for split, overriding in (("val", ["test"]), ("train", ["val", "test"])):
            splits[(splits == split) & np.isin(units, units[np.isin(splits, overriding)])] = ""
        if is_grouped:
            _log_shared_subjects(table, splits)
        if "val" not in splits:
            raise MienError(
                f"{table.source}: every subject is in the test split, so the val split is empty; "
                "set own_people for a source whose subject names refer to other people"
            )
        return splits

    def _assign_given_by_source(self, table: SampleTable, cluster_ids: np.ndarray) -> np.ndarray:
        sources, splits = table.get_column("source"), np.full(len(cluster_ids), "train")
        names = dict.fromkeys(sources.tolist())
        indices_by_source = {name: np.flatnonzero(sources == name) for name in names}
        for indices in indices_by_source.values():
            subset = replace(table, samples=[table.samples[index] for index in indices])
            splits[indices] = self._assign_given(subset, cluster_ids[indices])
        if self.hold_out:
            if self.hold_out not in indices_by_source:
                raise MienError(f"data.hold_out: no image of the source '{self.hold_out}' is left")
            splits[splits == "test"] = ""
            splits[indices_by_source[self.hold_out]] = "test"
        return splits


def _log_shared_subjects(table: SampleTable, splits: np.ndarray) -> None:
    """Log the subjects that occur in several sources and are excluded from training."""
    groups, has_label = table.get_column("group"), table.get_column("label") != ""
    source_counts = Counter(group for group, _ in {(s.group, s.source) for s in table.samples})
    held_out = set(groups[has_label].tolist()) - {*groups[splits == "train"].tolist(), ""}
    if names := format_names(sorted(group for group in held_out if source_counts[group] > 1)):
        log.info("Treated as one subject across sources, unless own_people is set: %s", names)
