"""The mixed intra-class dataset: label maps, caps, and splits over several sources."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import read_predictions, read_results, run_fit, run_mien
from PIL import Image

from mien.data import synthetic
from mien.data.mix_splits import MixSplitRule
from mien.data.readers.registry import read_table
from mien.data.table import Sample, SampleTable
from mien.datamodules import IntraClassDataModule
from mien.errors import MienError
from mien.serialization.config_file import find_config, read_config
from mien.training.config_parser import ConfigParser

LABELS = read_config(find_config("ic_gan/base"))["data"]["labels"]
SOURCES = {
    "fer": {"dataset": "fer2013"},
    "pie": {"dataset": "multipie"},
    "user": {"group_pattern": r"/(p\d+)_"},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mix")
    synthetic.write_fer2013(directory / "fer", subject_count=18)
    synthetic.write_multipie(directory / "pie")
    synthetic.write_jaffe(directory / "jaffe")
    synthetic.write_ckplus(directory / "ck")
    synthetic.write_class_directories(directory / "user", range(50, 58), manifest=False)
    return directory


def create_datamodule(root, sources=SOURCES, **options):
    options = {"labels": LABELS, "detector": "none"} | options
    return IntraClassDataModule(32, sources=sources, root=str(root), **options)


def get_values(data, split, column):
    return set(data.table.get_column(column)[data.get_indices(split)].tolist())


def test_multipie_labels_follow_from_session_and_recording(root, tmp_path):
    samples = read_table("multipie", root / "pie").samples
    annotations = {Path(sample.id).name: (sample.label, sample.group) for sample in samples}
    assert len(annotations) == 6 * 11 * 2
    assert annotations["001_01_02_051_07.png"] == ("happiness", "001")
    assert annotations["002_02_02_140_07.png"] == ("surprise", "002")
    assert annotations["002_03_03_051_07.png"] == ("disgust", "002")
    assert annotations["006_04_02_051_07.png"] == ("neutral", "006")
    Image.new("L", (8, 8)).save(tmp_path / "001_01_03_051_07.png")
    with pytest.raises(MienError, match="no recording 03 in session 01"):
        read_table("multipie", tmp_path)


def test_sources_are_represented_in_every_split(root):
    sources = SOURCES | {"jaffe": {"dataset": "jaffe"}, "ck": {"dataset": "ckplus"}}
    data = create_datamodule(root, sources).data
    assert data.table.classes == ["anxious", "disgust", "happiness", "neutral", "surprise_or_fear"]
    for split in ("train", "val", "test"):
        assert {"fer", "pie", "user"} <= get_values(data, split, "source")
    held_out_groups = get_values(data, "val", "group") | get_values(data, "test", "group")
    assert get_values(data, "train", "group") & held_out_groups <= {""}
    for sample, split in zip(data.table.samples, data.splits, strict=True):
        assert not sample.split or split in (sample.split, "")
    assert data.describe_split("test")["grouping"] == "partly grouped"


@pytest.mark.parametrize("seed", range(25))
def test_splits_respect_subjects_duplicates_and_official_splits(seed):
    rng, samples = np.random.default_rng(seed), []
    for name in rng.permutation(["official", "people", "other people", "web"]).tolist():
        for index in range(120):
            split = ("train", "train", "train", "val", "test")[index % 5] * (name == "official")
            group = f"p{index // 4 + 25 * len(name.split())}" * ("people" in name)
            samples.append(
                Sample(f"{name}/{index}", "ab"[index % 2], Path(), group, split, source=name)
            )
    table, cluster_ids = SampleTable(Path(), samples), np.arange(len(samples))
    cluster_ids[rng.integers(len(cluster_ids), size=12)] = rng.integers(len(cluster_ids), size=12)
    rule = MixSplitRule(seed=seed, **[{}, {"hold_out": "web"}, {"folds": 3, "fold": 1}][seed % 3])
    splits = rule.assign_splits(table, cluster_ids)
    for keys in (cluster_ids, table.get_column("group")):
        assert all(len({*splits[keys == key]} - {""}) <= 1 for key in {*keys.tolist()} - {""})
    given_splits = table.get_column("split")
    assert rule.folds or ((splits == given_splits) | (splits == "") | (given_splits == "")).all()
    assert (splits == "").mean() < 0.2


def test_cross_source_duplicate_is_excluded_from_training(root, tmp_path):
    user_directory = shutil.copytree(root / "user", tmp_path / "user")
    samples = read_table("fer2013", root / "fer").samples
    test_samples = [sample for sample in samples if sample.split == "test"]
    Image.fromarray(test_samples[3].image).resize((80, 80)).save(
        user_directory / "happiness/duplicate.png"
    )
    data = create_datamodule(
        root, {"fer": SOURCES["fer"], "user": {"path": str(user_directory)}}
    ).data
    assert data.splits[data.table.get_column("id") == "user/happiness/duplicate.png"] != "train"


def test_held_out_source_is_the_entire_test_split(root):
    data = create_datamodule(root, hold_out="user").data
    assert get_values(data, "test", "source") == {"user"} and len(data.get_indices("test")) == 72
    assert (
        get_values(data, "train", "source") == get_values(data, "val", "source") == {"fer", "pie"}
    )


def test_cap_preserves_split_ratios_and_balances_classes(root):
    samples = create_datamodule(
        root, {"fer": {"dataset": "fer2013", "cap": 60}}
    ).source.raw_table.samples
    assert Counter(sample.split for sample in samples) == {"train": 40, "val": 10, "test": 10}
    assert set(Counter(sample.label for sample in samples).values()) == {12}


def test_only_loosely_framed_sources_are_cropped(root):
    source = create_datamodule(root, detector="auto").source
    assert {sample.source for sample in source.raw_table.samples if not sample.is_cropped} == {
        "pie"
    }
    is_tight = source.raw_table.get_column("source") != "pie"
    assert source.cropper
    uncropped = create_datamodule(root).source.decoded
    assert np.array_equal(source.decoded.pixels[is_tight], uncropped.pixels[is_tight])


def test_unseen_class_is_only_in_the_test_split(root):
    data = create_datamodule(root, unseen="disgust").data
    training_labels = get_values(data, "train", "label") | get_values(data, "val", "label")
    assert "disgust" in get_values(data, "test", "label") - training_labels


def test_source_override_keeps_the_other_settings(root):
    config = {"datamodule": "intra_class", "data": {"sources": SOURCES}}
    options = [
        "--data.sources.user.cap",
        "9",
        "--data.sources.user.crop=true",
        "--data.sources.pie=null",
    ]
    _, part = ConfigParser(config, "", options).datamodule.uncropped_source.parts
    assert (part.group_pattern, part.cap, part.crop) == (SOURCES["user"]["group_pattern"], 9, True)


@pytest.mark.parametrize("seed", range(10))
def test_validation_excludes_held_out_subjects(seed):
    subjects = [("a", index) for index in range(10)] + [("b", index) for index in range(6)]
    samples = [
        Sample("", label, Path(), f"p{index}", source=name)
        for name, index in subjects
        for label in "xy"
    ]
    splits = MixSplitRule(seed=seed, hold_out="b").assign_splits(
        SampleTable(Path(), samples), np.arange(32)
    )
    assert Counter(splits.tolist()) == {"test": 12, "": 12, "train": 6, "val": 2}


def test_evaluation_uses_every_source_and_ignores_the_cap(root, tmp_path):
    run = run_fit(root / "fer", tmp_path / "run", "--data.cap", 60, config="demo/ic_gan")
    sources = ("--data.root", root, "--data.sources", "{fer: {dataset: fer2013}, user: {}}")
    for name, options, expected_counts in (
        ("a", (), {"fer": 18, "user": 72}),
        ("b", ("--data.hold_out", "user"), {"user": 72}),
    ):
        run_mien("test", "--ckpt_path", run, *sources, *options, "--run_dir", tmp_path / name)
        rows, _ = read_predictions(tmp_path / name, "test")
        assert Counter(row["source"] for row in rows) == expected_counts


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (
            SOURCES,
            {"labels": {"Happy": "a", "sad": "b"}},
            "fer2013.csv: data.labels does not mention anger, disgust",
        ),
        ({"user": {}, "fer": None}, {}, "no image goes to the class 'disgust'"),
        ({"user": {"kap": 3}}, {}, "data.sources.user: has no setting 'kap'"),
        ({"user": {"cap": "many"}}, {}, "data.sources.user.cap must be at least 1"),
        ({"user": {"match": "nothing"}}, {}, "user.match finds no id such as"),
        ({"user": {"labels": {"anger": "None"}}}, {}, "labels.anger must be a class or null"),
        ({"missing": {}}, {}, r"missing: no such file or directory \(data.sources.missing.path\)"),
        ({"user": {}}, {"labels": None, "exclude": ["sadnes"]}, "has no class 'sadnes'"),
        (SOURCES, {"hold_out": "web"}, "data.hold_out must be one of"),
        (SOURCES, {"hold_out": "user", "folds": 3}, "no folds as well"),
        (SOURCES, {"exclude": ["anger"]}, "has no class 'anger'"),
    ],
)
def test_invalid_mix_is_rejected(root, sources, options, message):
    with pytest.raises(MienError, match=message):
        assert create_datamodule(root, sources, **options).data


def test_metrics_are_reported_by_source(root, tmp_path, capsys):
    config = {"base": "demo/ic_gan", "data": {"sources": SOURCES, "detector": "none"}}
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump(config))
    run = run_fit(root, tmp_path / "run", config=tmp_path / "mix.yaml")
    run_mien("test", "--ckpt_path", run)
    rows, by_source = read_predictions(run, "test")[0], read_results(run)["test"]["by_source"]
    assert by_source.keys() == SOURCES.keys()
    for name, metrics in by_source.items():
        is_correct = [row["label"] == row["predicted"] for row in rows if row["source"] == name]
        assert (metrics["n"], metrics["accuracy"]) == (
            len(is_correct),
            pytest.approx(np.mean(is_correct)),
        )
    assert "\n  pie: accuracy" in capsys.readouterr().out
    assert "Source pie" in (run / "report.html").read_text()
