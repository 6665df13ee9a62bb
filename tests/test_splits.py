"""Split assignment: grouping, stratification, given splits and folds."""

from pathlib import Path

import numpy as np
import pytest

from mien.data.splits import SplitRule
from mien.data.table import Sample, SampleTable
from mien.errors import MienError

SPLITS = ("train", "val", "test")


def create_table(labels, groups=None, splits=None):
    empty_column = [""] * len(labels)
    rows = enumerate(zip(labels, groups or empty_column, splits or empty_column, strict=True))
    samples = [Sample(str(index), label, Path(), *fields) for index, (label, *fields) in rows]
    return SampleTable(Path("data"), samples)


def find_crossing_values(values, splits):
    values = np.array(values)
    return [value for value in set(values) if len(set(splits[values == value])) > 1]


@pytest.mark.parametrize("seed", range(20))
def test_no_subject_or_duplicate_crosses_a_random_split(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(80, 300))
    labels = rng.choice(list("abc"), size).tolist()
    groups = rng.integers(rng.integers(10, 40), size=size).astype(str).tolist()
    digests = np.arange(size)
    digests[rng.choice(size, 3)] = rng.choice(size, 3)
    for known_groups in (groups, None):
        splits = SplitRule(seed=seed).assign_splits(create_table(labels, known_groups), digests)
        assert set(splits) == set(SPLITS)
        assert not find_crossing_values(digests, splits) and not find_crossing_values(
            known_groups or digests, splits
        )
        assert set(np.array(labels)[splits == "train"]) == set("abc")


def test_random_split_is_stratified_and_seeded():
    labels = np.array(["a"] * 150 + ["b"] * 50)
    first, repeated, other = (
        SplitRule(seed=seed).assign_splits(create_table(labels.tolist()), np.arange(200))
        for seed in (0, 0, 1)
    )
    assert [(first[labels == "b"] == split).sum() for split in SPLITS] == [36, 4, 10]
    assert (first == repeated).all() and (first != other).any()


def test_only_default_protocol_drops_held_out_duplicates():
    given_splits = ["train"] * 5 + ["val", "test", "test"]
    table = create_table([*"ababaab", ""], splits=given_splits)
    digests = np.array([0, 1, 5, 6, 7, 5, 6, 7])
    expected = ["train", "train", "", "", "", "val", "test", ""]
    assert SplitRule().assign_splits(table, digests).tolist() == expected
    assert SplitRule("paper").assign_splits(table, digests).tolist() == [*given_splits[:7], ""]


def test_paper_protocol_lets_subjects_cross_splits():
    groups = [str(index // 20) for index in range(100)]
    splits = SplitRule("paper").assign_splits(create_table(["a", "b"] * 50, groups), np.arange(100))
    assert find_crossing_values(groups, splits)


def test_validation_is_drawn_from_the_given_training_split():
    groups = [str(index // 4) for index in range(60)]
    table = create_table(["a", "b"] * 30, groups, ["train"] * 40 + ["test"] * 20)
    splits = SplitRule().assign_splits(table, np.arange(60))
    assert (splits[40:] == "test").all() and (splits == "val").sum() == 4
    assert not find_crossing_values(groups, splits)


@pytest.mark.parametrize(
    ("labels", "groups", "splits", "message"),
    [
        ("abab", "xxyy", None, "too few people or animals to set val"),
        ("aaaa", None, None, "only class"),
        ("abab", "xyzx", ["train", "train", "val", "test"], "'x' is in both train and test"),
        ("aaab", None, ["train", "train", "val", "test"], "no image of 'b'"),
        ("abab", None, ["test"] * 4, "too few different images"),
    ],
)
def test_infeasible_split_is_rejected(labels, groups, splits, message):
    with pytest.raises(MienError, match=message):
        SplitRule().assign_splits(create_table(labels, groups, splits), np.arange(4))


@pytest.mark.parametrize("seed", range(10))
def test_folds_partition_samples_and_respect_groups(seed):
    rng = np.random.default_rng(seed)
    size, fold_count = int(rng.integers(150, 300)), int(rng.integers(2, 6))
    labels = rng.choice(list("abc"), size).tolist()
    groups = rng.integers(rng.integers(15, 40), size=size).astype(str).tolist()
    cluster_ids = np.arange(size)
    cluster_ids[rng.choice(size, 3)] = rng.choice(size, 3)
    for known_groups in (groups, None):
        table = create_table(labels, known_groups, rng.choice(SPLITS, size).tolist())
        folds = [
            SplitRule(seed=seed, folds=fold_count, fold=fold).assign_splits(table, cluster_ids)
            for fold in range(fold_count)
        ]
        assert (np.sum(np.array(folds) == "test", axis=0) == 1).all()
        for splits in folds:
            assert set(splits) == set(SPLITS)
            assert not find_crossing_values(cluster_ids, splits) and not find_crossing_values(
                known_groups or cluster_ids, splits
            )
            assert set(np.array(labels)[splits == "test"]) == set("abc")


def test_train_size_subsets_are_stratified_and_nested():
    labels = np.array(["a"] * 300 + ["b"] * 100)
    small, large, full = (
        SplitRule(train_size=size).assign_splits(create_table(labels.tolist()), np.arange(400))
        for size in (20, 100, None)
    )
    assert sorted(labels[small == "train"]) == ["a"] * 15 + ["b"] * 5
    assert (large[small == "train"] == "train").all() and (large == "train").sum() == 100
    assert (small[full != "train"] == full[full != "train"]).all()
