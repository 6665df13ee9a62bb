"""Detection of subjects and splits in directory levels, file names and manifest columns."""

from itertools import product

import numpy as np
import pytest
from helpers import read_results, run_fit, run_mien
from PIL import Image

from mien.data.readers.boxes import read_boxes
from mien.data.readers.layout import Layout
from mien.data.readers.registry import read_table
from mien.datamodules import ExpressionDataModule
from mien.errors import MienError


def write_images(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((32, 32)).save(root / name)
    return root


def write_levels(root, *levels):
    return write_images(root, ["/".join(parts) for parts in product(*levels, ("0.png", "1.png"))])


CLASSES, PIGS, SPLITS = ("alert", "calm"), ("pig1", "pig2", "pig3"), ("test", "train")


@pytest.mark.parametrize(
    ("levels", "roles"),
    [
        ((CLASSES, SPLITS), ("label", "split")),
        ((CLASSES, PIGS), ("label", "group")),
        ((PIGS, ("pain0", "pain1")), ("group", "label")),
        ((("monday", "friday"), CLASSES), ("group", "label")),
        ((("2026-01-05", "2026-01-06"), CLASSES, PIGS), (None, "label", "group")),
        ((SPLITS, CLASSES, ("images",)), ("split", "label")),
        ((CLASSES, PIGS, SPLITS), ("label", "group", "split")),
        ((PIGS,), ("label",)),
        ((CLASSES, ("clip1", "clip2")), ("label",)),
    ],
)
def test_directory_levels_are_detected(tmp_path, levels, roles):
    for sample in read_table("folder", write_levels(tmp_path, *levels)).samples:
        expected = {"group": "", "split": ""} | dict(zip(roles, sample.id.split("/"), strict=False))
        assert all(getattr(sample, role) == name for role, name in expected.items() if role)


def test_ambiguous_levels_error_suggests_valid_options(tmp_path):
    write_levels(tmp_path, ("anna", "ben"), CLASSES)
    with pytest.raises(MienError, match=r"'\[label, group\]' if 'anna'.*'\[group, label\]'"):
        read_table("folder", tmp_path)
    table = read_table("folder", tmp_path, Layout(levels=["group", "label"]))
    assert table.classes == list(CLASSES) and set(table.get_column("group")) == {"anna", "ben"}
    with pytest.raises(MienError, match="no split directory"):
        read_table("folder", tmp_path, Layout(levels=["group", "label", "split"]))


def write_manifest(root, header, format_cells):
    names = [f"{label}/{index}.png" for label in CLASSES for index in range(10)]
    rows = [
        f"{name},{name.split('/')[0]},{format_cells(index % 10)}"
        for index, name in enumerate(names)
    ]
    (write_images(root, names) / "labels.csv").write_text("\n".join([header, *rows]))
    return root


def format_subject_and_split(index):
    return f"P{index},{'Test' if index < 2 else 'Train'}"


@pytest.mark.parametrize("dataset", ["manifest", "folder"])
@pytest.mark.parametrize("headers", ["Patient,Set", "Subject No.,Train/Test", "speaker,phase"])
def test_column_header_synonyms_are_recognized(tmp_path, headers, dataset):
    write_manifest(tmp_path, f"path,label,{headers}", format_subject_and_split)
    samples = read_table(dataset, tmp_path).samples
    assert len(samples) == 20 and len({sample.group for sample in samples}) == 10
    assert {sample.group for sample in samples if sample.split == "test"} == {"P0", "P1"}


def test_unknown_column_is_rejected_until_mapped(tmp_path):
    write_manifest(tmp_path, "File,Emotion,Tier,Age", lambda index: f"x{index},{index}")
    columns = {"path": "File", "label": "Emotion"}
    with pytest.raises(MienError, match=r"add --data\.columns\.group 'tier' if it is"):
        read_table("manifest", tmp_path, Layout(columns=columns))
    assert read_table("manifest", tmp_path, Layout(columns=columns | {"group": "Tier"})).has_groups
    assert not read_table(
        "manifest", tmp_path, Layout(columns=columns | {"group": None})
    ).has_groups


def test_boolean_split_column_is_rejected_until_mapped(tmp_path):
    write_manifest(tmp_path, "path,label,group,is_test", lambda index: f"P{index},{index < 2}")
    with pytest.raises(MienError, match="'is_test' might be the split"):
        read_table("manifest", tmp_path)
    table = read_table("manifest", tmp_path, Layout(columns={"split": "is_test"}))
    assert set(table.get_column("group")[table.get_column("split") == "test"]) == {"P0", "P1"}


def test_subject_column_that_crosses_the_group_column_is_rejected(tmp_path):
    write_manifest(tmp_path, "path,label,group,patient", lambda i: f"arm{i % 2},P{i // 2}")
    with pytest.raises(MienError, match="either 'group' or 'patient'"):
        read_table("manifest", tmp_path)
    write_manifest(tmp_path, "path,label,group,patient", lambda i: f"arm{i // 4},P{i // 2}")
    assert len(set(read_table("manifest", tmp_path).get_column("group"))) == 3


def test_unknown_manifest_directory_error_suggests_valid_options(tmp_path):
    names = [f"all/{name}/{index}.png" for name in ("ann", "ben", "cy") for index in range(2)]
    rows = [f"{name},{CLASSES[index % 2]}" for index, name in enumerate(names)]
    (write_images(tmp_path, names) / "labels.csv").write_text("\n".join(["path,label", *rows]))
    with pytest.raises(MienError, match="'ann' in all/ann/0") as error_info:
        read_table("manifest", tmp_path)
    pattern = str(error_info.value).split("'")[-2]
    datamodule = ExpressionDataModule(root=str(tmp_path), dataset="manifest", group_pattern=pattern)
    assert set(datamodule.source.raw_table.get_column("group")) == {"ann", "ben", "cy"}
    assert not read_table("manifest", tmp_path, Layout(columns={"group": None})).has_groups


@pytest.mark.parametrize("template", ["{pig}/{label}/{index}.png", "{label}/{pig}_{index}.png"])
def test_single_class_subjects_are_detected_in_paths(tmp_path, template):
    names = [
        template.format(pig=f"pig{number}", label=CLASSES[number % 2], index=index)
        for number, index in product(range(4), range(2))
    ]
    table = read_table("folder", write_images(tmp_path, names))
    assert table.classes == list(CLASSES) and len(set(table.get_column("group"))) == 4


def test_name_level_above_numbered_sessions_is_ambiguous(tmp_path):
    write_levels(tmp_path, ("happy", "sad"), ("ann", "ben"), ("s0", "s1"))
    with pytest.raises(MienError, match="cannot tell"):
        read_table("folder", tmp_path)


@pytest.mark.parametrize("names", [("P 29", "P29"), ("1", "01"), ("1", "1.0"), ("pig_7", "pig07")])
def test_inconsistent_subject_spellings_are_rejected(tmp_path, names):
    write_manifest(tmp_path, "path,label,group", lambda index: names[index % 2])
    with pytest.raises(MienError, match="look like one subject"):
        read_table("manifest", tmp_path)


def test_distinct_subject_numbers_are_accepted(tmp_path):
    names = ("1-11", "11-1", "111", "1.10", "1.1")
    write_manifest(tmp_path, "path,label,group", lambda index: names[index % 5])
    assert set(read_table("manifest", tmp_path).get_column("group")) == set(names)


def test_incomplete_manifest_beside_class_directories_is_rejected(tmp_path):
    write_manifest(tmp_path, "path,label,group,split", format_subject_and_split)
    write_images(tmp_path, ["calm/new.png"])
    with pytest.raises(MienError, match=r"omits or contradicts calm/new\.png; .*detect_layout"):
        read_table("folder", tmp_path)
    assert not read_table("folder", tmp_path, Layout(detect=False)).has_groups


def test_manifest_paths_determine_split_and_subject(tmp_path):
    names = [f"{split}/pig{index}/0.png" for index, split in enumerate(SPLITS * 2)]
    rows = [f"{name},{CLASSES[index // 2]}" for index, name in enumerate(names)]
    (write_images(tmp_path, names) / "manifest.csv").write_text("\n".join(["path,label", *rows]))
    samples = read_table("manifest", tmp_path).samples
    assert [f"{sample.split}/{sample.group}/0.png" for sample in samples] == sorted(names)


def test_exported_versions_are_in_one_split(tmp_path):
    names = [f"{CLASSES[index % 2]}/img{index % 20}_jpg.rf.{index:032x}.jpg" for index in range(60)]
    data = ExpressionDataModule(root=str(write_images(tmp_path, names))).data
    pairs = {
        (name.split(".")[0], split)
        for name, split in zip(data.table.get_column("id"), data.splits, strict=True)
    }
    assert len(pairs) == 20 and set(data.splits) == {"train", "val", "test"}


def test_voc_image_sets_determine_the_split(boxed_pigs, tmp_path):
    for path in sorted(boxed_pigs.glob("pen_00[0-3].*")):
        (tmp_path / path.name).symlink_to(path)
    (list_directory := tmp_path / "ImageSets/Main").mkdir(parents=True)
    contents = {"train": "pen_000\npen_001", "val": "pen_002.jpg\r\n", "test": "pen_003"}
    for name, text in (contents | {"trainval": "pen_000\npen_001\npen_002"}).items():
        (list_directory / f"{name}.txt").write_text(text)
    assert read_boxes(tmp_path).get_column("split").tolist() == ["train", "train", "val", "test"]
    (list_directory / "test.txt").write_text("pen_000")
    with pytest.raises(MienError, match=r"lists pen_000, which test\.txt lists too"):
        read_boxes(tmp_path)


def test_rafdb_labels_and_splits(tmp_path):
    stems = ("train_00001", "train_00002", "test_0001")
    write_images(tmp_path, [f"basic/Image/aligned/{stem}_aligned.jpg" for stem in stems])
    (tmp_path / "basic/EmoLabel").mkdir()
    lines = [f"{stem}.jpg {label}\r\n" for stem, label in zip(stems, (1, 7, 4), strict=True)]
    (tmp_path / "basic/EmoLabel/list_patition_label.txt").write_text("".join(lines))
    samples = read_table("rafdb", tmp_path).samples
    expected = [("surprise", "train"), ("neutral", "train"), ("happiness", "test")]
    assert [(sample.label, sample.split) for sample in samples] == expected


@pytest.mark.parametrize("annotation_format", ["arrays", "csv"])
def test_affectnet_labels_and_splits(tmp_path, annotation_format):
    codes = {("train_set", "training"): (0, 7, 10), ("val_set", "validation"): (6,)}
    for (directory, table_name), values in codes.items():
        names = [f"{directory}/images/{table_name}{code}.jpg" for code in values]
        write_images(tmp_path, names)
        if annotation_format == "csv":
            rows = [f"{name},{code}" for name, code in zip(names, values, strict=True)]
            header = "subDirectory_filePath,expression"
            (tmp_path / f"{table_name}.csv").write_text("\n".join([header, *rows]))
        for code in values if annotation_format == "arrays" else ():
            np.save(tmp_path / directory / f"{table_name}{code}_exp.npy", str(code))
    samples = read_table("affectnet", tmp_path).samples
    expected = {("neutral", "train"), ("contempt", "train"), ("anger", "test")}
    assert {(sample.label, sample.split) for sample in samples} == expected


def test_legacy_run_without_layout_detection_keeps_its_split(tmp_path):
    root = write_levels(tmp_path / "data", CLASSES, SPLITS, ("a", "b", "c"))
    legacy_options = ("--data.dataset=folder", "--data.detect_layout=false", "--data.copies=near")
    run = run_fit(root, tmp_path / "run", *legacy_options)
    config = run / "config.yaml"
    text = config.read_text()
    for line in ("format: 1\n", "  detect_layout: false\n"):  # an older config has neither key
        assert line in text
        text = text.replace(line, "", 1)
    config.write_text(text)
    (run / "splits.csv").unlink(missing_ok=True)
    run_mien("fit", "--resume", run, "--trainer.max_epochs", 3)
    run_mien("test", "--ckpt_path", run)
    assert read_results(run)["test"]["split"] == "drawn"
