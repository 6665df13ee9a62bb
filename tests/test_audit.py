"""`audit`, and the duplicate detection that it shares with the default split."""

import json
import shutil

import numpy as np
import pytest
from helpers import run_mien
from PIL import Image, ImageOps

from mien.data.duplicates import cluster_duplicates
from mien.data.synthetic import draw_face
from mien.datamodules import ExpressionDataModule
from mien.errors import MienError


def run_audit(capsys, root, *options):
    run_mien("audit", "--data.root", root, "--json", *options)
    return json.loads(capsys.readouterr().out)


def create_scene(seed, size=96):
    pixels = np.random.default_rng(seed).integers(256, size=(10, 10, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((size, size))


def create_thumbnails(images):
    return np.stack([image.convert("L").resize((24, 24), Image.BILINEAR) for image in images])


@pytest.fixture
def defective_dataset(tmp_path):
    """36 distinct synthetic images in given splits, plus duplicates and blank images."""
    root = tmp_path / "defective"
    for seed in range(36):
        directory = root / ("train", "train", "val", "test")[seed // 9] / "ab"[seed % 2]
        directory.mkdir(parents=True, exist_ok=True)
        create_scene(seed).save(directory / f"{seed}.png")
    create_scene(0).save(root / "test/a/same.bmp")
    create_scene(1).save(root / "train/a/relabelled.png")
    create_scene(2).resize((50, 61)).save(root / "val/a/small.png")
    create_scene(4).save(root / "test/a/lossy.jpg", quality=30)
    ImageOps.mirror(create_scene(6)).save(root / "test/b/mirrored.png")
    Image.new("L", (40, 40), 0).save(root / "train/a/black.png")
    Image.new("L", (40, 40), 255).save(root / "train/b/white.png")
    return root


def test_audit_reports_exactly_the_injected_defects(defective_dataset, capsys):
    (defective_dataset / "train/b/empty.jpg").touch()
    (defective_dataset / "val/b/truncated.png").write_bytes(
        (defective_dataset / "train/a/0.png").read_bytes()[:900]
    )
    (defective_dataset / "val/b/dangling.png").symlink_to(defective_dataset / "missing.png")
    report = run_audit(capsys, defective_dataset)
    expected = {
        "n": 46, "groups": 0, "duplicate_groups": 2, "conflicting_groups": 1, "blank": 2,
        "near_duplicate_groups": 3, "near_conflicting_groups": 1, "unreadable": 3, "left_out": 4,
        "leaked": {"val": 0, "test": 1}, "near_leaked": {"val": 1, "test": 2},
    }  # fmt: skip
    assert {key: report[key] for key in expected} == expected
    assert report["details"]["conflicting_groups"] == [["train/a/relabelled.png", "train/b/1.png"]]
    assert report["classes"]["b"] == {"train": 10, "val": 4, "test": 6}
    run_mien("audit", "--data.root", defective_dataset)
    assert "train/b/empty.jpg: not an image" in capsys.readouterr().out


def test_audit_lists_a_class_with_only_unreadable_files(defective_dataset, capsys):
    (defective_dataset / "train/c").mkdir()
    (defective_dataset / "train/c/empty.jpg").touch()
    assert list(run_audit(capsys, defective_dataset)["details"]["unreadable"]) == [
        "train/c/empty.jpg"
    ]


def test_training_rejects_an_unreadable_file_after_an_audit(defective_dataset, capsys):
    (defective_dataset / "train/b/empty.jpg").touch()
    run_audit(capsys, defective_dataset)
    with pytest.raises(MienError, match=r"empty\.jpg: not an image"):
        _ = ExpressionDataModule(root=str(defective_dataset)).data


@pytest.mark.parametrize(
    ("duplicate_level", "dropped_seeds"), [("near", (0, 2, 4, 6)), ("identical", (0,))]
)
def test_default_split_drops_duplicates_from_training(
    defective_dataset, duplicate_level, dropped_seeds
):
    data = ExpressionDataModule(root=str(defective_dataset), copies=duplicate_level).data
    dropped_ids = set(data.table.get_column("id")[data.splits == ""])
    assert dropped_ids == {f"train/a/{seed}.png" for seed in dropped_seeds}


def test_audit_reports_subjects_that_cross_splits(faces, capsys):
    for split in ("train", "test"):
        shutil.copytree(faces / "sadness", faces / "split" / split / "sadness")
        shutil.copytree(faces / "surprise", faces / "split" / split / "surprise")
    report = run_audit(capsys, faces / "split", "--data.group_pattern", r"/(p\d+)_")
    assert (report["groups"], report["crossing_groups"]) == (10, 10)
    assert "is in both" in report["split_refused"] and report["leaked"]["test"] == 60


@pytest.mark.parametrize("is_strict", [False, True])
def test_near_duplicates_are_detected_among_3000_images(is_strict):
    originals = [create_scene(seed, 48) for seed in range(3000)]
    transforms = (
        ImageOps.mirror,
        lambda image: image.resize((90, 70)),
        lambda image: image.point(lambda value: value // 2),
    )
    duplicates = [transforms[index % 3](image) for index, image in enumerate(originals[:300])]
    cluster_ids = cluster_duplicates(
        np.arange(3300),
        create_thumbnails(originals + duplicates),
        is_strict=np.full(3300, is_strict),
    )
    assert (cluster_ids[:300] == cluster_ids[3000:]).all() and len(set(cluster_ids)) == 3000


def test_static_background_does_not_merge_distinct_frames():
    frames = []
    for index in range(25):  # a small object on a 5x5 grid, over a static background
        frames.append(create_scene(0, 120))
        frames[-1].paste(draw_face(0, "fear", size=16), (index % 5 * 24, index // 5 * 24))
    frames.append(frames[0].resize((80, 80)))
    cluster_ids = cluster_duplicates(
        np.arange(26), create_thumbnails(frames), is_strict=np.zeros(26, bool)
    )
    assert cluster_ids[0] == cluster_ids[25] and len(set(cluster_ids)) == 25
