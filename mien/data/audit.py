"""Data set checks for `mien audit`: duplicates, label conflicts and leakage between splits."""

from collections import Counter
from typing import Any

import numpy as np

from mien.data.decoding import DecodedSamples
from mien.data.grouping import Grouping, split_by_groups
from mien.data.splits import SplitRule, find_crossing_groups, get_given_splits
from mien.data.table import Sample, SampleTable
from mien.errors import MienError
from mien.io.images import read_upright_size
from mien.ops.boxes import compute_sizes
from mien.tasks import CLASSIFICATION, TASKS
from mien.tasks.ratings import summarize_ratings

_SPLITS = ("train", "val", "test")


def audit_dataset(
    table: SampleTable,
    usable_table: SampleTable,
    decoded: DecodedSamples,
    duplicate_ids: np.ndarray,
    grouping: Grouping,
    rule: SplitRule,
) -> dict[str, Any]:
    """Count the duplicates, label conflicts and leaked samples of a data set.

    Leakage is measured on the given split, before duplicates are dropped from training. Splits
    that the data lacks are drawn as `fit` would draw them.

    Args:
        table: All samples, as read.
        usable_table: `table` with the labels of unusable samples removed.
        decoded: The decoded samples of `table`.
        duplicate_ids: The duplicate cluster id of each sample.
        grouping: The samples that must share a split.
        rule: The split configuration.

    Returns:
        The report that `audit --json` prints: counts, with their sample ids under "details".
    """
    ids, labels, digests = table.get_column("id"), table.get_column("label"), decoded.digests
    is_unreadable = decoded.is_unreadable
    splits, split_error = get_given_splits(table), None
    try:
        fit_splits = split_by_groups(usable_table, decoded, grouping, rule).splits
        splits = np.where((fit_splits == "") & (splits != "test"), splits, fit_splits)
    except MienError as error:
        fit_splits, split_error = splits, str(error)
    splits[(labels == "") | is_unreadable] = ""

    keys, readable = (digests, duplicate_ids, grouping.ids), np.flatnonzero(~is_unreadable)
    identical, clusters, related = (_group_by_key(key, readable) for key in keys)
    near = _select_mixed(clusters, digests)
    targets = np.array([str(s.targets) if s.targets else s.label for s in table.samples])
    groups = {
        "inferred_groups": sorted(_select_mixed(related, duplicate_ids), key=len, reverse=True),
        "duplicate_groups": identical,
        "conflicting_groups": _select_mixed(identical, targets),
        "near_duplicate_groups": near,
        "near_conflicting_groups": _select_mixed(near, targets),
    }
    details = {
        **{name: [ids[indices].tolist() for indices in groups[name]] for name in groups},
        "crossing_groups": find_crossing_groups(table, splits),
        "blank": ids[decoded.is_blank & ~is_unreadable].tolist(),
        "unreadable": {str(ids[i]): str(decoded.errors[i]) for i in np.flatnonzero(is_unreadable)},
    }
    is_exact, is_near, is_related = (np.isin(key, key[splits == "train"]) for key in keys)
    masks = is_exact, is_near & ~is_exact, is_related & ~is_near
    leaks = {
        name: {split: ids[(splits == split) & mask].tolist() for split in _SPLITS[1:]}
        for name, mask in zip(("leaked", "near_leaked", "related_leaked"), masks, strict=True)
    }
    is_in_val = np.isin(duplicate_ids[splits == "test"], duplicate_ids[splits == "val"])
    counts = Counter(zip(labels.tolist(), splits.tolist(), strict=True))
    classes = {name: {split: counts[name, split] for split in _SPLITS} for name in table.labels}
    return {
        "source": str(table.source),
        "n": len(ids),
        "groups": len(set(table.get_column("group")) - {""}),
        **{name: len(items) for name, items in details.items()},
        **{name: {split: len(leaks[name][split]) for split in _SPLITS[1:]} for name in leaks},
        "test_copies_in_val": int(is_in_val.sum()),
        "classes": classes,
        "targets": _describe_targets(table),
        "boxes": None,
        "raters": summarize_ratings(TASKS[table.task or CLASSIFICATION.name], table.samples),
        "protocol": rule.protocol,
        "left_out": int(np.sum((splits == "train") & (fit_splits == ""))),
        "split_refused": split_error,
        "details": details | leaks,
    }


def audit_boxes(samples: list[Sample], image_size: int, min_size: int) -> dict[str, Any]:
    """Describe the boxes of a detection dataset.

    Args:
        samples: The samples. Those without a label are skipped.
        image_size: `data.size`, to which an image's longer edge is downscaled.
        min_size: `data.smallest`: the smallest box to learn, after downscaling.

    Returns:
        The counts, the minimum, median and maximum sizes, and the images with too small a box.
    """
    samples = [sample for sample in samples if sample.label]
    sizes = [compute_sizes(s.required_boxes[s.required_boxes[:, 4] == 0]) for s in samples]
    edges = [max(read_upright_size(sample.path)) for sample in samples]
    counts, all_sizes = np.array(list(map(len, sizes))), np.concatenate(sizes)
    box_edges = np.repeat(edges, counts)
    scaled_sizes = all_sizes * np.minimum(1, image_size / box_edges)
    is_small = scaled_sizes < min_size
    is_fixable = is_small & (all_sizes >= min_size)

    def describe_sizes(values: np.ndarray) -> list[int]:
        return (
            np.percentile(values if len(values) else [0], [0, 50, 100]).round().astype(int).tolist()
        )

    return {
        "n": len(all_sizes),
        "ignored": sum(len(sample.required_boxes) for sample in samples) - len(all_sizes),
        "model_labelled_images": sum(sample.is_model_labelled for sample in samples),
        "empty_images": int((counts == 0).sum()),
        "most_per_image": int(counts.max()),
        "sizes": describe_sizes(all_sizes),
        "scaled_sizes": describe_sizes(scaled_sizes),
        "data_size": image_size,
        "smallest": min_size,
        "too_small": int(is_small.sum()),
        "sufficient_size": int(
            np.ceil(min_size * box_edges / all_sizes)[is_fixable].max(initial=0)
        ),
        "too_small_images": np.unique(
            np.repeat([s.id for s in samples], counts)[is_small]
        ).tolist(),
    }


def _describe_targets(table: SampleTable) -> dict[str, dict[str, float]]:
    """Return the count, range and mean of each numeric target."""
    columns: dict[str, list[float]] = {}
    for sample in table.samples:
        for name, value in (sample.targets or {}).items():
            columns.setdefault(name, []).append(value)
    return {
        name: {"n": len(values), "missing": len(table.samples) - len(values)}
        | {"min": min(values), "mean": float(np.mean(values)), "max": max(values)}
        for name, values in columns.items()
    }


def _group_by_key(keys: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """Return the groups of two or more `indices` that share a key, in table order."""
    _, _, inverse, sizes = np.unique_all(keys[indices])
    indices = indices[sizes[inverse] > 1]
    indices = indices[np.argsort(keys[indices], kind="stable")]
    return sorted(np.split(indices, sizes[sizes > 1].cumsum())[:-1], key=lambda group: group[0])


def _select_mixed(groups: list[np.ndarray], values: np.ndarray) -> list[np.ndarray]:
    """Return the groups whose members have more than one distinct non-empty value."""
    return [indices for indices in groups if len(set(values[indices]) - {""}) > 1]
