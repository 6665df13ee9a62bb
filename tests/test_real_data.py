"""Readers and training on the real FER2013 and FER+, against their published counts."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
from helpers import read_results, run_fit, run_mien

from mien.data.readers.ferplus import find_majority_label
from mien.datamodules import ExpressionDataModule

SPLITS = ("train", "val", "test")


def prepare_data(root, dataset, **options):
    return ExpressionDataModule(root=str(root), dataset=dataset, **options).data


def test_fer2013_matches_the_published_counts(real_fer):
    data = prepare_data(real_fer, "fer2013", protocol="paper")
    assert [len(data.get_indices(split)) for split in SPLITS] == [28_709, 3_589, 3_589]
    assert Counter(data.table.get_column("label")[data.get_indices("test")]) == {
        "anger": 491, "disgust": 55, "fear": 528, "happiness": 879,
        "sadness": 594, "surprise": 416, "neutral": 626,
    }  # fmt: skip
    assert len(set(data.decoded.digests)) == 34_034
    train_digests = data.get_digests("train")
    leaked_counts = [np.isin(data.get_digests(split), train_digests).sum() for split in SPLITS[1:]]
    assert leaked_counts == [280, 288]


def test_default_protocol_trains_on_no_held_out_duplicate(real_fer):
    for dataset, expected_sizes in (("fer2013", [3_589, 3_589]), ("ferplus", [3_199, 3_153])):
        data = prepare_data(real_fer, dataset)
        held_out = {image.tobytes() for image in data.decoded.pixels[28_709:]}
        assert not any(
            data.decoded.pixels[index].tobytes() in held_out for index in data.get_indices("train")
        )
        assert [len(data.get_indices(split)) for split in SPLITS[1:]] == expected_sizes


def test_fer2013_audit_reports_the_known_defects(real_fer, capsys):
    run_mien("audit", "--config", "cnn_sift/c2", "--data.root", real_fer, "--json")
    report = json.loads(capsys.readouterr().out)
    counts = [report[key] for key in ("n", "duplicate_groups", "conflicting_groups", "blank")]
    assert counts == [35_887, 1_516, 57, 12] and report["leaked"] == {"val": 280, "test": 288}
    assert 1_620 < report["left_out"] < 0.1 * 28_709
    # Runs of formats 1 and 2 recompute this split, so it must not change.
    assert (
        len(prepare_data(real_fer, "fer2013", copies="near").get_indices("train")) == 28_709 - 1_620
    )


def test_artphoto_audit_reports_the_known_duplicates(real_fer, tmp_path, capsys):
    for photo in Path(os.environ["MIEN_TEST_DATA"], "artphoto").resolve().glob("*.jpg"):
        (directory := tmp_path / photo.name.partition("_")[0]).mkdir(exist_ok=True)
        (directory / photo.name).symlink_to(photo)
    run_mien("audit", "--data.root", tmp_path, "--json")
    report = json.loads(capsys.readouterr().out)
    near_duplicates = [
        [Path(name).stem for name in pair] for pair in report["details"]["near_duplicate_groups"]
    ]
    assert report["duplicate_groups"] == 23 and near_duplicates == [
        ["awe_0603", "excitement_0233"],
        ["excitement_0222", "excitement_0256"],
        ["excitement_0230", "excitement_0260"],
    ]


def test_ferplus_majority_rule_matches_the_published_counts(real_fer):
    samples = prepare_data(real_fer, "ferplus").table.samples
    counts = Counter(sample.split for sample in samples if find_majority_label(sample.votes))
    assert counts == {"train": 25_060, "val": 3_199, "test": 3_153}


def test_narrow_c2_beats_the_majority_baseline_on_fer2013(real_fer, tmp_path):
    options = ("--model.widths", "[8, 16, 32]", "--model.hidden", 256, "--trainer.max_epochs", 1)
    options += ("--data.batch_size", 64, "--model.cooldown", 0.5)
    options += ("--model.warmup", 100, "--data.warp", "{rotate: 0, scale: 0, shift: 0}")
    run = run_fit(real_fer, tmp_path / "run", *options, "--model.lr", 0.002, config="cnn_sift/c2")
    assert read_results(run)["val"]["accuracy"] > 0.33  # the majority class baseline is 25%
