"""Deciding which samples must share a split when the data names no subjects."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from mien.data.decoding import DecodedSamples
from mien.data.prepared import PreparedDataset
from mien.data.splits import GROUPING_ADVICE, SplitRule
from mien.data.table import SampleTable
from mien.errors import MienError
from mien.io.cache import hash_content, load_cached_array

DuplicateLevel = Literal["related", "near", "identical"]

_MIN_GROUP_COUNT, _MAX_GROUP_FRACTION = 3, 2 / 3  # to fill train, val and test
_LARGE_SET_SIZE = 10_000  # false links would cost a given split this large over 10% of train


class Grouping(NamedTuple):
    """A partition of the samples into groups that must share a split.

    Attributes:
        ids: The group id of each sample.
        is_inferred: Whether the groups include related images, and not only duplicates.
    """

    ids: np.ndarray
    is_inferred: bool = False


def group_related_samples(
    table: SampleTable,
    decoded: DecodedSamples,
    duplicate_ids: np.ndarray,
    *,
    keeps_given_split: bool,
) -> Grouping:
    """Merge duplicate clusters with the related images among the samples that have no subject.

    A false link costs a drawn split nothing, so inference favors recall. A given split loses every
    training image that is linked to a held-out one. Only duplicates are therefore detected in a
    published split, and in a large given split whose images are mostly unrelated.

    Args:
        table: The samples.
        decoded: The decoded samples of `table`.
        duplicate_ids: The duplicate cluster id of each sample.
        keeps_given_split: Whether a split that the data gives will be used.

    Returns:
        The merged groups.
    """
    from mien.data import backgrounds, related

    is_usable = (table.get_column("label") != "") & ~decoded.is_blank
    indices = np.flatnonzero(is_usable & (table.get_column("group") == ""))
    if len(indices) < _MIN_GROUP_COUNT:
        return Grouping(duplicate_ids)
    key = hash_content(decoded.embeddings, decoded.digests, indices)
    embeddings = decoded.embeddings[indices]

    def infer_groups() -> np.ndarray:
        ids = related.infer_groups(embeddings, decoded.histograms[indices])
        return backgrounds.link_backgrounds(decoded.thumbnails[indices], ids)

    has_given_split = keeps_given_split and any(table.get_column("split")[indices])
    if not (has_given_split and table.get_column("is_published").any()):
        ids = load_cached_array("related", hash_content(key, decoded.histograms), infer_groups)
        if not has_given_split or len(indices) < _LARGE_SET_SIZE or related.is_clustered(ids):
            return Grouping(join_groups(duplicate_ids, indices, ids), is_inferred=True)
    ids = load_cached_array("versions_of", key, lambda: related.find_duplicate_groups(embeddings))
    return Grouping(join_groups(duplicate_ids, indices, ids))


def join_groups(ids: np.ndarray, indices: np.ndarray, other_ids: np.ndarray) -> np.ndarray:
    """Merge the groups that a second grouping of some of the samples connects.

    Args:
        ids: The group id of each sample.
        indices: The samples that the second grouping covers.
        other_ids: The second grouping, with one id per element of `indices`.

    Returns:
        For each sample, the lowest of the `ids` in its merged group.
    """
    from mien.data.duplicates import find_connected_components

    unique_ids, inverse = np.unique(ids, return_inverse=True)
    _, first_indices, other_inverse, _ = np.unique_all(other_ids)
    pairs = np.column_stack([inverse[indices], inverse[indices[first_indices]][other_inverse]])
    components = find_connected_components(pairs, len(unique_ids))
    return unique_ids[np.unique(components, return_index=True)[1]][components][inverse]


def split_by_groups(
    table: SampleTable, decoded: DecodedSamples, grouping: Grouping, rule: SplitRule
) -> PreparedDataset:
    """Assign each sample to a split, keeping each group together.

    Args:
        table: The samples.
        decoded: The decoded samples of `table`.
        grouping: The samples that must share a split.
        rule: The split configuration.

    Returns:
        The split data set.

    Raises:
        MienError: If inference left too few groups, as with one fixed camera, or if `rule` cannot
            split the data.
    """
    if grouping.is_inferred and not table.has_groups:
        sizes = np.unique_counts(grouping.ids[table.get_column("label") != ""]).counts
        if len(sizes) < _MIN_GROUP_COUNT or sizes.max() > _MAX_GROUP_FRACTION * sizes.sum():
            raise MienError(
                f"{table.source}: {sizes.max()} of its {sizes.sum()} images look like one "
                f"recording or session, which leaves too few groups to split; {GROUPING_ADVICE}"
            )
    rule = replace(rule, has_inferred_groups=grouping.is_inferred)
    splits = rule.assign_splits(table, grouping.ids)
    return PreparedDataset(table, decoded, grouping.ids, splits, rule)
