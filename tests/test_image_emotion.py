"""The readers of whole-image emotion datasets, on synthetic data and on MIEN_TEST_DATA."""

import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import read_results, run_fit
from PIL import Image

from mien.data import synthetic
from mien.data.readers import iaps
from mien.data.readers.registry import read_table
from mien.datamodules import ImageEmotionDataModule
from mien.errors import MienError
from mien.io.images import Preprocessing
from mien.tasks import CLASSIFICATION


def prepare_data(root, dataset, **options):
    return ImageEmotionDataModule(size=16, root=str(root), dataset=dataset, **options).data


def count_labels(table):
    return list(Counter(sorted(filter(None, table.get_column("label")))).values())


@pytest.fixture
def real_data_directory():
    if not os.environ.get("MIEN_TEST_DATA"):
        pytest.skip("MIEN_TEST_DATA does not name a directory of real data")
    return Path(os.environ["MIEN_TEST_DATA"])


def test_real_artphoto_has_the_published_class_counts(real_data_directory):
    table = read_table("artphoto", real_data_directory / "artphoto")
    assert table.classes == list(synthetic.MIKELS_CLASSES)
    assert count_labels(table) == [101, 77, 102, 70, 70, 105, 115, 166]


def test_clip_zero_shot_beats_chance_on_artphoto(real_data_directory, tmp_path):
    for photo in sorted((real_data_directory / "artphoto").resolve().glob("*.jpg"))[::5]:
        (tmp_path / photo.name).symlink_to(photo)
    zero_shot_options = ("--model.lr", 1e-12, "--trainer.max_epochs", 1, "--data.val_fraction", 0.5)
    backbone_options = ("--model.backbone", "timm/vit_base_patch32_clip_quickgelu_224.openai")
    try:
        run = run_fit(
            tmp_path,
            tmp_path / "checkpoints",
            *zero_shot_options,
            *backbone_options,
            config="focal/clip",
        )
    except MienError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip("needs CLIP's weights")
    assert read_results(run)["val"]["auc"] > 0.62


def test_center_crop_keeps_the_central_square():
    pixels = np.zeros((20, 60, 3), np.uint8)
    pixels[:, 15:45] = 200
    assert (Preprocessing(10, grey=False, crop=True)(Image.fromarray(pixels)) == 200).all()


def test_real_mikels_tables_give_the_published_subset(real_data_directory, tmp_path):
    labels = iaps.read_labels(real_data_directory / "iaps")
    assert (len(labels), sum(map(len, labels.values()))) == (246, 397)
    assert (labels["2352"], labels["2352.2"]) == (["amusement"], ["disgust"])
    root = shutil.copytree(
        real_data_directory / "iaps", tmp_path / "iaps", copy_function=shutil.copyfile
    )
    root.chmod(0o755)
    for seed, number in enumerate(sorted(labels.keys() - {"2819"})):
        synthetic.draw_scene("awe", seed).save(root / f"{number}.jpg")
    folds = [prepare_data(root, "iaps", folds=5, fold=fold) for fold in range(5)]
    assert count_labels(folds[0].table) == [37, 8, 54, 63, 74, 55, 42, 62]
    for data in folds:
        pairs = zip(data.table.samples, data.splits, strict=True)
        assert len({(sample.image, split) for sample, split in pairs}) == 245


@pytest.fixture
def iaps_root(tmp_path):
    negative, positive = iaps.TABLES
    (tmp_path / negative).write_bytes(
        b"Picture\tCategory\tGendDiff\r\n1019\tDF\t\r\n2352.2\tA\t*\r\n1040\tU\t\r\n2819\tAS\t\r\n"
    )
    (tmp_path / positive).write_bytes(
        b"Picture\tCategory\r\n2352\tAm\r\n7640\tAwE\x86\r\n60001\tC\r\n"
    )
    (tmp_path / "IAPS 1-20 Images").mkdir()
    for seed, name in enumerate(("1019.jpg", "2352.2.jpg", "2352.jpg", "1040.jpg", "7640.JPG")):
        synthetic.draw_scene("awe", seed).save(tmp_path / "IAPS 1-20 Images" / name)
    return tmp_path


def test_iaps_yields_one_sample_per_image_and_emotion(iaps_root):
    assert [Path(sample.id).name for sample in read_table("iaps", iaps_root).samples] == [
        "1019.jpg#disgust", "1019.jpg#fear", "2352.2.jpg#anger", "2352.jpg#amusement",
        "7640.JPG#awe", "7640.JPG#excitement",
    ]  # fmt: skip


def test_iaps_as_multilabel_has_one_sample_per_image(iaps_root):
    datamodule = ImageEmotionDataModule(root=iaps_root, dataset="iaps", task="multilabel")
    labels = {
        Path(sample.id).name: [name for name, value in sample.targets.items() if value]
        for sample in datamodule.source.raw_table.samples
    }
    assert labels == {
        "1019.jpg": ["disgust", "fear"],
        "2352.2.jpg": ["anger"],
        "2352.jpg": ["amusement"],
        "7640.JPG": ["awe", "excitement"],
    }


def test_iaps_unknown_category_is_rejected(iaps_root):
    table_path = iaps_root / "Mikels2005positivenorms.txt"
    table_path.write_bytes(table_path.read_bytes().replace(b"Am", b"A"))
    with pytest.raises(MienError, match=r"norms\.txt, line 2: 'A' is not a category"):
        read_table("iaps", iaps_root)


@pytest.mark.parametrize("delimiter", ",;")
def test_fi_keeps_images_with_majority_agreement(tmp_path, delimiter):
    root = synthetic.write_fi(tmp_path)
    assert count_labels(read_table("fi", root)) == [12] * 8
    (root / "agg").mkdir()
    rows = [("0000", 0, 5), ("0001", 2, 3), ("0002", 3, 2), ("0003", 2, 2), ("9999", 0, 5)]
    for name in ("awe", "fear"):
        lines = [
            f"{name},http://x.test/{name}_{number}.jpg,{disagree},{agree}\n"
            for number, disagree, agree in rows
        ]
        (root / f"agg/{name}_1.csv").write_text("".join(lines).replace(",", delimiter))
    table = read_table("fi", root)
    assert count_labels(table) == [12, 12, 2, 12, 12, 12, 2, 12]
    stems = [Path(sample.id).stem for sample in table.samples if sample.label in ("awe", "fear")]
    assert stems == ["awe_0000", "awe_0001", "fear_0000", "fear_0001"]
    (root / "agg/awe_1.csv").write_text("awe,http://x.test/a.jpg,many,5\n")
    with pytest.raises(MienError, match=r"awe_1\.csv, line 1"):
        read_table("fi", root)


def test_fi_ignores_vote_tables_that_list_other_files(tmp_path):
    (directory := synthetic.write_fi(tmp_path) / "emotion_dataset/agg").mkdir()
    (directory / "awe_1.csv").write_text("awe,http://x.test/123_abc.jpg,5,0\n")
    assert count_labels(read_table("fi", tmp_path)) == [12] * 8


def test_failed_downloads_do_not_misalign_labels(tmp_path, caplog):
    caplog.set_level("INFO")
    root = synthetic.write_fi(tmp_path) / "emotion_dataset"
    shutil.rmtree(root / "anger")
    truncated_path = root / "awe/awe_0001.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:700])
    for name in ("amusement/amusement_0000", "fear/fear_0003", "fear/fear_0004"):
        synthetic.draw_scene("awe", 999).save(root / f"{name}.jpg")
    for name, mode, size in (("0000", "CMYK", 64), ("0001", "L", 64), ("0002", "RGB", 6000)):
        path = root / f"sadness/sadness_{name}.jpg"
        Image.open(path).convert(mode).resize((size, size)).save(path, quality=95)
    with pytest.raises(MienError, match=r"awe_0001\.jpg: cannot read"):
        prepare_data(tmp_path, "fi")
    data = prepare_data(tmp_path, "fi", unreadable="skip")
    assert "1 unreadable files" in caplog.text and "3 duplicates of a placeholder" in caplog.text
    assert count_labels(data.table) == [11, 11, 12, 12, 12, 10, 12]
    targets = CLASSIFICATION.encode_targets(data.table.samples, data.table.classes)
    for index in np.flatnonzero(data.splits != ""):
        sample = data.table.samples[index]
        assert data.table.classes[targets[index].argmax()] == sample.image.parent.name
        expected = Image.open(sample.image).convert("RGB").resize((16, 16), Image.BILINEAR)
        assert (data.decoded.pixels[index] == np.asarray(expected)).all()


def test_artphoto_rejects_an_image_with_an_unknown_prefix(tmp_path):
    synthetic.draw_scene("awe", 0).save(synthetic.write_artphoto(tmp_path) / "holiday.jpg")
    with pytest.raises(MienError, match=r"holiday\.jpg.* is not a class of this data set"):
        read_table("artphoto", tmp_path)
