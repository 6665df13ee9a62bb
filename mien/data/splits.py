"""Assignment of samples to the train, val and test splits."""

import warnings
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from mien.data.table import SampleTable
from mien.errors import MienError, check_option
from mien.tasks import DISTRIBUTION

SplitProtocol = Literal["default", "paper"]
Folds = int | Literal["groups"] | None

GROUPING_ADVICE = (
    "name the subjects or recordings by a manifest's group column, --data.levels or "
    "--data.group_pattern, or declare the images independent with --data.ungrouped true"
)
_MAX_COARSE_COUNT = 2000  # inferred groups; StratifiedGroupKFold takes seconds per 10,000


class _SamplePool(NamedTuple):
    """The samples to partition.

    Attributes:
        labels: The class of each sample.
        units: An id for each sample. Samples with equal ids stay in one fold.
        is_grouped: Whether units are subjects or large inferred groups, rather than images.
        hint: The suffix for an error message about too few units.
    """

    labels: np.ndarray
    units: np.ndarray
    is_grouped: bool
    hint: str

    @property
    def unit_name(self) -> str:
        return "people or animals" if self.is_grouped else "different images"

    def create_folds(self, count: int, seed: int) -> list[np.ndarray]:
        """Return a mask for each non-empty fold of a stratified partition of the units."""
        from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

        labels, units = self.labels, self.units
        with warnings.catch_warnings(action="ignore"):  # callers handle rare classes
            if self.is_grouped:
                splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
                folds = [units[fold] for _, fold in splitter.split(labels, labels, units)]
            else:  # much faster than StratifiedGroupKFold with many units
                _, first = np.unique(units, return_index=True)
                splitter = StratifiedKFold(count, shuffle=True, random_state=seed)
                folds = [units[first[fold]] for _, fold in splitter.split(first, labels[first])]
        return [np.isin(units, fold) for fold in folds if len(fold)]


@dataclass(frozen=True)
class SplitRule:
    """Keeps the split that the data gives, and draws a missing split from its training samples.

    Attributes:
        protocol: "default" keeps each subject and each duplicate cluster in one split. "paper"
            does neither.
        val_fraction: The fraction of the training samples to draw for a missing val split.
        test_fraction: The fraction to draw for a missing test split.
        seed: The seed of all random choices.
        folds: The number of cross-validation folds, or "groups" for one per subject. Folds
            replace the given split.
        repeats: The number of times the folds are drawn.
        fold: The index of the test fold, counted over all repeats.
        train_size: The maximum number of training samples.
        val_size: The maximum number of validation samples.
        has_inferred_groups: Whether the clusters include inferred groups, which vary in size and
            mix classes.
    """

    protocol: SplitProtocol = "default"
    val_fraction: float = 0.1
    test_fraction: float = 0.2
    seed: int = 0
    folds: Folds = None
    repeats: int = 1
    fold: int | None = None
    train_size: int | None = None
    val_size: int | None = None
    has_inferred_groups: bool = False

    def __post_init__(self) -> None:
        val, test = self.val_fraction, self.test_fraction
        check_option(0 < val <= 0.5, "data.val_fraction", "above 0 and at most 0.5", val)
        check_option(0 <= test <= 0.5, "data.test_fraction", "from 0 to 0.5", test)
        check_option(0 <= self.seed < 2**32, "data.split_seed", "from 0 to 2^32 - 1", self.seed)
        for name, minimum in (("folds", 2), ("repeats", 1), ("train_size", 1), ("val_size", 1)):
            if isinstance(value := getattr(self, name), int):
                check_option(value >= minimum, f"data.{name}", f"at least {minimum}", value)
        if self.folds is None and (self.fold is not None or self.repeats > 1):
            raise MienError("data.fold and data.repeats need a number of folds")

    def assign_splits(self, table: SampleTable, cluster_ids: np.ndarray) -> np.ndarray:
        """Assign each sample to a split, for training.

        Args:
            table: The samples.
            cluster_ids: An id for each sample, shared by its duplicates and related images.

        Returns:
            "train", "val" or "test" for each sample, or "" if it is excluded.

        Raises:
            MienError: If there are too few classes, subjects or images, if a subject is in two
                given splits, or if `fold` is missing or out of range.
        """
        if len(table.classes) < 2 and not (table.has_boxes or table.task):
            raise MienError(f"{table.source}: '{table.classes[0]}' is the only class")
        labels = table.get_column("label")
        splits = self._create_splits(table, cluster_ids)
        for split, max_size in (("train", self.train_size), ("val", self.val_size)):
            if max_size:
                indices = np.flatnonzero(splits == split)
                order = self._shuffle_stratified(labels[indices])
                splits[indices[order[max_size:]]] = ""
        if missing := set(table.labels) - set(labels[splits == "train"]):
            suffix = (f" in fold {self.fold}" if self.folds else "") + self._inferred_groups_hint
            message = f"no image of '{min(missing)}' is left for training{suffix}"
            raise MienError(f"{table.source}: {message}")
        if table.task not in (None, DISTRIBUTION.name):
            _check_targets_vary(table, splits == "train")
        return splits

    def assign_evaluation_splits(
        self, table: SampleTable, split: str, *, ignore_given: bool
    ) -> np.ndarray:
        """Assign splits to data that a model is only evaluated on.

        A source that gives `split` keeps its given splits. Any other is assigned to it entirely.

        Args:
            table: The samples.
            split: The split to evaluate.
            ignore_given: Whether to ignore the given splits, and assign every source entirely.

        Returns:
            The split of each sample, or "" if it is excluded.
        """
        given, sources = table.get_column("split"), table.get_column("source")
        splits = np.where(
            np.isin(sources, sources[given == split]) & (not ignore_given), given, split
        )
        return np.where(table.get_column("label") == "", "", splits)

    def describe_origin(self, table: SampleTable, splits: np.ndarray, split: str) -> str:
        """Describe how a split was obtained.

        Args:
            table: The samples.
            splits: The assigned split of each sample.
            split: The split to describe.

        Returns:
            "official", "given", "partly official", "partly given", "drawn" or "whole".
        """
        is_given = table.get_column("split")[splits == split] == split
        if self.folds or not is_given.any():
            return "drawn" if "train" in splits else "whole"
        origin = "official" if table.is_official else "given"
        return origin if is_given.all() else f"partly {origin}"

    def count_folds(self, table: SampleTable, cluster_ids: np.ndarray) -> int:
        """Count the cross-validation folds.

        Args:
            table: The samples.
            cluster_ids: As in `assign_splits`.

        Returns:
            The number of folds over all repeats.

        Raises:
            MienError: If there are too few subjects or images for `folds`.
        """
        return len(self._create_test_folds(table, cluster_ids, self.seed)) * self.repeats

    @property
    def _inferred_groups_hint(self) -> str:
        hint = f"; related images share a split, so {GROUPING_ADVICE}"
        return hint if self.has_inferred_groups else ""

    def _create_splits(self, table: SampleTable, cluster_ids: np.ndarray) -> np.ndarray:
        assign = self._assign_fold if self.folds else self._assign_given
        splits = np.where(table.get_column("label") == "", "", assign(table, cluster_ids))
        for split, fraction in (("test", self.test_fraction), ("val", self.val_fraction)):
            if fraction and split not in splits:
                indices = np.flatnonzero(splits == "train")
                splits[self._draw_split(table, cluster_ids, indices, fraction, split)] = split
        return splits

    def _assign_given(self, table: SampleTable, cluster_ids: np.ndarray) -> np.ndarray:
        """Return the given splits, without the training duplicates of held-out images."""
        splits = get_given_splits(table)
        if self.protocol == "default":
            if crossing := find_crossing_groups(table, splits):
                group, (first, second, *_) = next(iter(crossing.items()))
                raise MienError(
                    f"{table.source}: '{group}' is in both {first} and {second}; "
                    "move its samples to one split, or accept the leak with --data.protocol paper"
                )
            splits[(splits == "train") & np.isin(cluster_ids, cluster_ids[splits != "train"])] = ""
        return splits

    def _assign_fold(self, table: SampleTable, cluster_ids: np.ndarray) -> np.ndarray:
        """Return "test" for the samples of fold `fold`, and "train" for all others."""
        if self.fold is None:
            raise MienError("data.folds is for `mien crossval`; to fit one fold, set data.fold")
        folds = self._create_test_folds(table, cluster_ids, self.seed)
        total = len(folds) * self.repeats
        check_option(0 <= self.fold < total, "data.fold", f"from 0 to {total - 1}", self.fold)
        repeat, index = divmod(self.fold, len(folds))
        if repeat:
            folds = self._create_test_folds(table, cluster_ids, (self.seed + repeat) % 2**32)
        return np.where(np.isin(np.arange(len(cluster_ids)), folds[index]), "test", "train")

    def _create_test_folds(
        self, table: SampleTable, cluster_ids: np.ndarray, seed: int
    ) -> list[np.ndarray]:
        """Return the sample indices of each fold of one repeat."""
        groups = table.get_column("group")
        indices = np.flatnonzero(table.get_column("label") != "")
        pool = self._create_pool(table, cluster_ids, indices)
        if not isinstance(self.folds, int):
            if "" in groups:
                raise MienError(
                    f"{table.source}: names no people or animals for leave-one-group-out folds; "
                    "set --data.group_pattern, or give a number of folds"
                )
            units = pool.units if pool.is_grouped else groups[indices]
            return [indices[units == unit] for unit in np.unique(units)]
        reason = f"{pool.unit_name}, too few for {self.folds} folds"
        if (count := len(np.unique(pool.units))) < self.folds:
            raise MienError(f"{table.source}: has {count} {reason}{pool.hint}")
        for name in table.labels:
            if (count := len(np.unique(pool.units[pool.labels == name]))) < self.folds:
                advice = f"use fewer folds, or exclude it with --data.exclude{pool.hint}"
                raise MienError(f"{table.source}: class '{name}' has {count} {reason}; {advice}")
        if len(folds := pool.create_folds(self.folds, seed)) < self.folds:
            raise MienError(f"{table.source}: its groups fill only {len(folds)} stratified folds")
        return [indices[fold] for fold in folds]

    def _create_pool(
        self, table: SampleTable, cluster_ids: np.ndarray, indices: np.ndarray
    ) -> _SamplePool:
        labels, groups = table.get_column("label")[indices], table.get_column("group")[indices]
        if self.protocol == "paper":
            return _SamplePool(labels, indices, is_grouped=False, hint="")
        has_groups = bool((groups != "").any())
        units = link_groups(groups, cluster_ids[indices]) if has_groups else cluster_ids[indices]
        count, hint = len(np.unique(units)), ""
        is_coarse = self.has_inferred_groups and count <= min(len(units) / 2, _MAX_COARSE_COUNT)
        if count < len(np.unique(groups) if table.has_groups else units):  # merged by clusters
            hint = self._inferred_groups_hint or " (duplicates share a split; see `mien audit`)"
        return _SamplePool(labels, units, has_groups or is_coarse, hint)

    def _draw_split(
        self, table: SampleTable, ids: np.ndarray, indices: np.ndarray, fraction: float, split: str
    ) -> np.ndarray:
        """Return about `fraction` of `indices`, as one stratified fold. `ids` are cluster ids."""
        pool = self._create_pool(table, ids, indices)
        labels, first = pool.labels, np.unique(pool.units, return_index=True)[1]
        class_sizes = np.unique_counts(labels if pool.is_grouped else labels[first]).counts
        count = min(round(1 / fraction), len(first), int(class_sizes.max(initial=0)))
        if count < 2:
            message = f"too few {pool.unit_name} to set {split} data aside{pool.hint}"
            raise MienError(f"{table.source}: {message}")
        folds = pool.create_folds(count, (self.seed + (self.fold or 0)) % 2**32)
        # Take the first fold that leaves the most classes in training, then has the most itself.
        mask = max(folds, key=lambda fold: (len(set(labels[~fold])), len(set(labels[fold]))))
        return indices[mask]

    def _shuffle_stratified(self, labels: np.ndarray) -> np.ndarray:
        """Return a random permutation in which every prefix keeps the class proportions."""
        rng = np.random.RandomState(self.seed)
        positions = np.zeros(len(labels))
        for name, size in zip(*np.unique(labels, return_counts=True), strict=True):
            positions[labels == name] = rng.permutation(size) / size
        return np.argsort(positions, kind="stable")


def _check_targets_vary(table: SampleTable, is_training: np.ndarray) -> None:
    rows = [sample.targets or {} for sample in table.samples]
    for name in {name: None for row in rows for name in row}:
        values = {rows[index].get(name) for index in np.flatnonzero(is_training)} - {None}
        if len(values) < 2:
            problem = "has fewer than two different values in the training split"
            raise MienError(f"{table.source}: '{name}' {problem}; remove it from data.targets")


def get_given_splits(table: SampleTable) -> np.ndarray:
    """Return the splits that the data gives.

    Args:
        table: The samples.

    Returns:
        A new array with the split of each sample, and "train" where none is given.
    """
    return np.array([sample.split or "train" for sample in table.samples], dtype="<U5")


def find_crossing_groups(table: SampleTable, splits: np.ndarray) -> dict[str, list[str]]:
    """Find the subjects that occur in more than one split.

    Args:
        table: The samples.
        splits: The split of each sample, or "" if it is excluded.

    Returns:
        The splits of each such subject, in order of first occurrence.
    """
    splits_by_group: dict[str, dict[str, None]] = {}
    for sample, split in zip(table.samples, splits.tolist(), strict=True):
        if sample.group and split:
            splits_by_group.setdefault(sample.group, {})[split] = None
    return {group: list(names) for group, names in splits_by_group.items() if len(names) > 1}


def link_groups(groups: np.ndarray, cluster_ids: np.ndarray) -> np.ndarray:
    """Merge the subjects that have a duplicate cluster in common.

    Args:
        groups: The subject of each sample, or "" if it is unknown.
        cluster_ids: The duplicate cluster id of each sample.

    Returns:
        The merged group id of each sample. Unknown subjects are linked only by their clusters.
    """
    from mien.data.duplicates import find_connected_components

    count = len(groups)
    clusters = count + np.unique(cluster_ids, return_inverse=True)[1]
    subjects = np.where(groups == "", clusters, np.unique(groups, return_inverse=True)[1])
    return find_connected_components(np.stack([subjects, clusters], axis=1), 2 * count)[subjects]
