"""Inferred groups of related images, stored splits, and leakage checks at evaluation."""

import json
import os
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, read_predictions, read_results, run_fit, run_mien
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from mien.data import related
from mien.data.grouping import join_groups
from mien.data.neighbors import find_neighbors
from mien.datamodules import ExpressionDataModule
from mien.errors import MienError
from mien.features.descriptors import compute_embeddings, create_preview, normalize_rows

RELATED_SETS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "related_sets.py"))
create_versions, write_set = RELATED_SETS["create_versions"], RELATED_SETS["write_set"]


def create_scene(seed):
    rng, scene = random.Random(seed), Image.new("RGB", (96, 96), "gray")
    for index in range(40):
        x, y, radius = rng.randrange(96), rng.randrange(96), rng.randrange(6, 50 - index)
        ImageDraw.Draw(scene).circle((x, y), radius, tuple(rng.randbytes(3)))
    return scene


def create_scenes(count, first_seed=0):
    return [create_scene(first_seed + index) for index in range(count)]


def write_versions(directory, source_count=30, version_count=3):
    """Write augmented synthetic scenes with random names. Return the source of each id."""
    versions = create_versions(create_scenes(source_count), version_count, seed=0)
    return write_set(versions, directory, export_names=False)


def measure_leakage(root, sources, **options):
    data = ExpressionDataModule(root=str(root), **options).data
    source_ids = np.array([sources[sample.id] for sample in data.table.samples])
    return np.isin(
        source_ids[data.get_indices("test")], source_ids[data.get_indices("train")]
    ).mean()


def create_camera_frames(camera_count, object_count, object_size):
    """Yield frames with moving objects and varying exposure, on one background per camera."""
    rng = random.Random(0)
    for camera, scene in enumerate(create_scenes(camera_count)):
        for _ in range(60):
            frame = scene.copy()
            for _ in range(object_count):
                left, top = (rng.randrange(96 - object_size) for _ in range(2))
                frame.paste("gray", (left, top, left + object_size, top + object_size))
            yield str(camera), ImageEnhance.Brightness(frame).enhance(rng.uniform(0.7, 1))


@pytest.fixture(scope="module")
def versions_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("versions")
    sources = write_versions(directory / "data")
    run_fit(directory / "data", directory / "run", "--data.dataset", "folder")
    return directory, sources


@pytest.fixture(scope="module")
def real_sets(real_fer):
    return RELATED_SETS["create_sets"](Path(os.environ["MIEN_TEST_DATA"]), real_fer, "val")


@pytest.mark.parametrize("seed", range(3))
def test_exact_neighbors_match_scikit_learn(seed):
    vectors = normalize_rows(np.random.default_rng(seed).normal(size=(200, 16)))
    distances, expected = NearestNeighbors(n_neighbors=5, metric="cosine").fit(vectors).kneighbors()
    indices, similarities = find_neighbors(vectors, 5)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_allclose(similarities, 1 - distances, atol=1e-5)


def test_approximate_neighbors_recall_injected_pairs():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(5000, 64))
    vectors = normalize_rows(np.tile(centers, (2, 1)) + 0.25 * rng.normal(size=(10000, 64)))
    indices, _ = find_neighbors(vectors, 10)
    assert (indices[:, 0] == np.roll(np.arange(10000), 5000)).mean() > 0.98
    assert all(len({*row, index}) == 11 for index, row in enumerate(indices.tolist()))


@pytest.mark.parametrize("seed", range(5))
def test_joined_groups_are_the_connected_components(seed):
    rng = np.random.default_rng(seed)
    ids, rows, other_ids = rng.integers(-40, 40, 50), rng.permutation(50)[:20], rng.choice(15, 20)
    adjacency = ids[:, None] == ids
    adjacency[np.ix_(rows, rows)] |= other_ids[:, None] == other_ids
    components = connected_components(adjacency)[1]
    expected = [ids[components == component].min() for component in components]
    assert join_groups(ids, rows, other_ids).tolist() == expected


def test_embedding_is_independent_of_its_batch():
    previews = np.stack([create_preview(scene) for scene in create_scenes(300)])
    difference = compute_embeddings(previews)[-3:].astype(int) - compute_embeddings(previews[-3:])
    assert np.abs(difference).max() <= 1


@pytest.mark.parametrize(("source_count", "version_count"), [(100, 2), (30, 3), (8, 40)])
def test_versions_of_an_image_are_in_one_split(tmp_path, source_count, version_count):
    sources = write_versions(tmp_path, source_count, version_count)
    assert measure_leakage(tmp_path, sources) < 0.1
    assert measure_leakage(tmp_path, sources, copies="near") > 0.5
    data = ExpressionDataModule(root=str(tmp_path)).data
    source_ids = [sources[sample.id] for sample in data.table.samples]
    assert adjusted_rand_score(source_ids, data.cluster_ids) > 0.8


def test_unrelated_images_are_not_merged(tmp_path):
    write_set((("", scene) for scene in create_scenes(200)), tmp_path, export_names=False)
    assert len(set(ExpressionDataModule(root=str(tmp_path)).source.grouping.ids)) > 190


def test_recording_directories_are_joined_by_inference(tmp_path):
    sources = {}
    for index, (name, source) in enumerate(write_versions(tmp_path / "all", 12, 4).items()):
        new_name = f"{'ab'[index // 2 % 2]}/clip{index // 2}/{index}.jpg"
        (target := tmp_path / "clips" / new_name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "all" / name).rename(target)
        sources[new_name] = source
    assert measure_leakage(tmp_path / "clips", sources) == 0


def test_stored_split_is_rejected_if_named_subjects_cross_it(versions_run, tmp_path):
    root = shutil.copytree(versions_run[0] / "data", tmp_path / "data")
    run = shutil.copytree(versions_run[0] / "run", tmp_path / "run")
    rows = [f"{name},{name[0]},P{index % 5}" for index, name in enumerate(versions_run[1])]
    (root / "manifest.csv").write_text("\n".join(["path,label,subject", *rows]))
    with pytest.raises(MienError, match="in several splits"):
        run_mien("fit", "--resume", run, "--data.root", root, "--trainer.max_epochs", 3)


@pytest.mark.parametrize("unrelated_count", [0, 200])
def test_given_split_drops_training_versions_of_test_images(tmp_path, unrelated_count):
    versions = list(create_versions(create_scenes(30), 3, seed=0))
    unrelated = enumerate(create_scenes(unrelated_count, first_seed=100), 100)
    versions += [(str(source), scene) for source, scene in unrelated]
    sources = write_set(versions, tmp_path / "all", export_names=False)
    new_sources = {}
    for index, (name, source) in enumerate(sources.items()):
        split = "test" if int(source) < 10 and index % 3 == 0 else "train"
        (target := tmp_path / "given" / split / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "all" / name).rename(target)
        new_sources[f"{split}/{name}"] = source
    assert measure_leakage(tmp_path / "given", new_sources) == 0
    assert measure_leakage(tmp_path / "given", new_sources, protocol="paper") > 0.8
    assert len(ExpressionDataModule(root=str(tmp_path / "given")).data.get_indices("test")) == 10


def test_frames_are_grouped_by_static_camera(tmp_path):
    sources = write_set(create_camera_frames(5, 2, 16), tmp_path, export_names=False)
    data = ExpressionDataModule(root=str(tmp_path)).data
    source_ids = [sources[sample.id] for sample in data.table.samples]
    assert adjusted_rand_score(source_ids, data.cluster_ids) == 1


@pytest.mark.parametrize("count_and_size", [(1, 10), (1, 32), (4, 16)])
def test_single_static_camera_is_rejected_unless_ungrouped(tmp_path, count_and_size):
    write_set(
        create_camera_frames(1, *count_and_size), root := tmp_path / "data", export_names=False
    )
    with pytest.raises(MienError, match=r"60 of its 60 images .* --data\.ungrouped true"):
        run_fit(root, tmp_path / "run", "--data.dataset", "folder")
    assert not (tmp_path / "run").exists()
    data = ExpressionDataModule(root=str(root), ungrouped=True).data
    assert data.describe_split("test")["grouping"] == "ungrouped"


def test_run_keeps_its_split_when_group_inference_changes(
    versions_run, tmp_path, monkeypatch, capsys
):
    directory, sources = versions_run
    run = shutil.copytree(directory / "run", tmp_path / "run")
    splits = {row["id"]: row["split"] for row in read_csv(run / "splits.csv")}
    assert splits.keys() == sources.keys()
    monkeypatch.setenv("MIEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(related, "infer_groups", lambda vectors, _: np.arange(len(vectors)))
    run_mien("fit", "--resume", run, "--trainer.max_epochs", 3)
    run_mien("test", "--ckpt_path", run)
    assert {splits[row["id"]] for row in read_predictions(run, "test")[0]} == {"test"}
    assert read_results(run)["test"]["n"] == list(splits.values()).count("test")
    assert read_results(run)["test"]["grouping"] == "inferred"
    assert "grouped by inference" in capsys.readouterr().out


def test_edited_split_file_is_rejected(versions_run, tmp_path):
    run = shutil.copytree(versions_run[0] / "run", tmp_path / "run")
    path = run / "splits.csv"
    path.write_text(path.read_text().replace(",train,", ",test,", 1))
    with pytest.raises(MienError, match=r"splits\.csv: has been edited"):
        run_mien("test", "--ckpt_path", run)


@pytest.mark.parametrize("transform", [ImageOps.mirror, lambda image: ImageOps.crop(image, 4)])
def test_evaluation_rejects_versions_of_training_images(versions_run, tmp_path, transform):
    directory, _ = versions_run
    rows = [row for row in read_csv(directory / "run" / "splits.csv") if row["split"] == "train"]
    images = [transform(Image.open(directory / "data" / row["id"])) for row in rows[:3]]
    new_images = [("", scene) for scene in create_scenes(20, first_seed=1000)]
    write_set(new_images, tmp_path / "disjoint", export_names=False)
    write_set(
        new_images + [("", image) for image in images], tmp_path / "leaked", export_names=False
    )
    command = ("test", "--ckpt_path", directory / "run", "--run_dir", tmp_path / "scores")
    with pytest.raises(MienError, match=r"trained on versions of [23] of the 23"):
        run_mien(*command, "--data.root", tmp_path / "leaked")
    run_mien(*command, "--data.root", tmp_path / "disjoint")
    assert read_results(tmp_path / "scores")["test"]["n"] == 20


def test_audit_reports_inferred_groups_in_json_and_html(tmp_path, capsys):
    root, html_path = tmp_path / "<b>data", tmp_path / "audit.html"
    sources = write_versions(root, source_count=12)
    run_mien("audit", "--data.root", root, "--json", "--output", html_path)
    groups = json.loads(capsys.readouterr().out)["details"]["inferred_groups"]
    group_indices = {name: index for index, group in enumerate(groups) for name in group}
    assert len({(source, group_indices[name]) for name, source in sources.items()}) == 12
    assert len(groups) >= 9
    html = html_path.read_text()
    assert html.count("data:image/jpeg") >= 36 and "<b>data" not in html
    with pytest.raises(MienError, match="--overwrite"):
        run_mien("audit", "--data.root", root, "--output", html_path)


@pytest.mark.parametrize(
    ("name", "max_leakage"), [("faces", 0.03), ("ArtPhoto", 0.05), ("frames", 0.1)]
)
def test_real_related_images_are_in_one_split(real_sets, tmp_path, name, max_leakage):
    sources = write_set(real_sets[name](), tmp_path, export_names=False)
    assert measure_leakage(tmp_path, sources) < max_leakage


def test_ferplus_evaluation_rejects_versions_of_training_images(real_fer, tmp_path):
    samples = ExpressionDataModule(root=str(real_fer), dataset="ferplus").source.raw_table.samples
    faces = [Image.fromarray(np.asarray(sample.image)) for sample in samples[:20]]
    for index, face in enumerate(faces):
        path = tmp_path / "data" / ("anger", "fear")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        ImageOps.mirror(ImageOps.crop(face, 2)).save(path)
    with pytest.raises(MienError, match=r"trained on versions of (1\d|20) of the 20"):
        run_mien(
            *("test", "--ckpt_path", "ferplus", "--data.dataset", "folder"),
            *("--data.root", tmp_path / "data", "--run_dir", tmp_path / "scores"),
        )
