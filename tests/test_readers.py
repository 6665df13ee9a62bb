"""Dataset readers, on canonical layouts and their formatting variants. Images are synthetic."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from mien.data import synthetic
from mien.data.decoding import decode_samples
from mien.data.readers import ferplus
from mien.data.readers.layout import Layout
from mien.data.readers.registry import read_table
from mien.errors import MienError
from mien.io.images import Preprocessing, read_image
from mien.tasks import CLASSIFICATION

FER_CLASSES = ["anger", "disgust", "fear", "happiness", "neutral", "sadness", "surprise"]
GRAYSCALE = Preprocessing(48, grey=True)

CSV_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "title": lambda text: "My faces,,\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "upper header": lambda text: text[: text.index("\n")].upper() + text[text.index("\n") :],
    "column order": lambda text: "\n".join(
        ",".join(row.split(",")[::-1]) for row in text.split("\n")
    ),
    "quotes": lambda text: "\n".join(f'"{row}"'.replace(",", '","') for row in text.splitlines()),
    "decimal points": lambda text: re.sub(r"(?m)^(\d),", r"\1.0,", text),
    "backslashes": lambda text: text.replace("/", "\\"),
}


def read_contents(dataset, root):
    table = read_table(dataset, root)
    fields = [(sample.id, sample.label, sample.group, sample.split) for sample in table.samples]
    return fields, decode_samples(table, GRAYSCALE).digests.tolist()


def encode_targets(table):
    return CLASSIFICATION.encode_targets(table.samples, table.classes)


def edit_line(path, line_number, transform):
    lines = path.read_text().splitlines()
    lines[line_number - 1] = transform(lines[line_number - 1])
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.parametrize(
    ("dataset", "name"), [("manifest", "manifest.csv"), ("fer2013", "fer2013.csv")]
)
def test_csv_formatting_variants_read_identically(tmp_path, dataset, name, variant):
    synthetic.write_class_directories(synthetic.write_fer2013(tmp_path, 2), range(2))
    expected = read_contents(dataset, tmp_path)
    (tmp_path / name).write_bytes(CSV_VARIANTS[variant]((tmp_path / name).read_text()).encode())
    assert read_contents(dataset, tmp_path) == expected


def test_fer2013_root_is_the_csv_or_any_ancestor_directory(tmp_path):
    directory = synthetic.write_fer2013(tmp_path / "a" / "b", 6)
    for root in (directory / "fer2013.csv", directory, tmp_path):
        table = read_table("fer2013", root)
        assert table.classes == FER_CLASSES
        assert Counter(table.get_column("split")) == {"train": 28, "val": 7, "test": 7}
        assert (table.samples[6].id, table.samples[6].label) == ("6", "neutral")
        np.testing.assert_array_equal(table.samples[6].image, synthetic.draw_face(0, "neutral"))


def test_fer2013_kaggle_competition_files(tmp_path):
    csv_path = synthetic.write_fer2013(tmp_path, 6) / "fer2013.csv"
    rows = [line.split(",") for line in csv_path.read_text().splitlines()[1:]]
    expected = read_contents("fer2013", tmp_path)
    (tmp_path / "fer2013.csv").unlink()
    (tmp_path / "train.csv").write_text(
        "emotion,pixels\n" + "".join(f'{emotion},"{pixels}"\n' for emotion, pixels, _ in rows)
    )
    (tmp_path / "test.csv").write_text("pixels\n" + rows[0][1])
    assert set(read_table("fer2013", tmp_path).get_column("split")) == {""}
    with pytest.raises(MienError, match=r"test\.csv.*emotion"):
        read_table("fer2013", tmp_path / "test.csv")
    icml = "emotion, Usage, pixels\n" + "".join(
        f"{emotion},{usage},{pixels}\n" for emotion, pixels, usage in rows
    )
    (tmp_path / "icml_face_data.csv").write_text(icml)
    assert read_contents("fer2013", tmp_path) == expected


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            lambda emotion, pixels, usage: (emotion, pixels.rpartition(" ")[0], usage),
            "2303 pixels instead of 2304",
        ),
        (lambda emotion, pixels, usage: (emotion, "", usage), "0 pixels"),
        (
            lambda emotion, pixels, usage: (emotion, "256 " + pixels.partition(" ")[2], usage),
            "from 0 to 255",
        ),
        (lambda emotion, pixels, usage: (emotion, pixels + ".5", usage), "integers"),
        (lambda emotion, pixels, usage: (emotion, pixels + " x", usage), "integers"),
        (lambda emotion, pixels, usage: ("7", pixels, usage), "0 to 6"),
        (lambda emotion, pixels, usage: (emotion, pixels), "split must be"),
    ],
)
def test_invalid_fer2013_row_is_reported_with_its_line(tmp_path, transform, message):
    csv_path = synthetic.write_fer2013(tmp_path, 2) / "fer2013.csv"
    edit_line(csv_path, 5, lambda line: ",".join(transform(*line.split(","))))
    with pytest.raises(MienError, match=rf"fer2013\.csv, line 5 \(row 3\).*{message}"):
        read_table("fer2013", tmp_path)


def test_fer2013_directories_separate_public_and_private_test(tmp_path):
    table = read_table(
        "fer2013", synthetic.write_fer2013_directories(tmp_path / "archive", 6).parent
    )
    by_id = {sample.id: (sample.label, sample.split) for sample in table.samples}
    assert table.is_official and table.classes == FER_CLASSES
    assert by_id["archive/train/angry/Training_0.jpg"] == ("anger", "train")
    assert by_id["archive/test/neutral/PublicTest_34.jpg"] == ("neutral", "val")
    assert by_id["archive/test/sad/PrivateTest_39.jpg"] == ("sadness", "test")


@pytest.mark.parametrize(
    ("prefix", "directory_name", "expected_split"),
    [("", "test", "test"), ("images/", "validation", "val")],
)
def test_renamed_fer2013_directories_are_not_official(
    tmp_path, prefix, directory_name, expected_split
):
    for split in ("train", directory_name):
        for name in ("disgusted", "fearful", "surprised"):
            (tmp_path / prefix / split / name).mkdir(parents=True)
            synthetic.draw_face(0, "fear").save(tmp_path / prefix / split / name / "im0.png")
    table = read_table("fer2013", tmp_path)
    assert table.classes == ["disgust", "fear", "surprise"] and not table.is_official
    assert Counter(table.get_column("split")) == {"train": 3, expected_split: 3}


def test_ferplus_votes_are_soft_labels_joined_by_position(tmp_path):
    votes_path = synthetic.write_fer2013(tmp_path, 6) / "fer2013new.csv"
    edit_line(votes_path, 2, lambda _: "Training,fer0000099.png,4.0,0,0,1,3,2,0,0,0,0")
    edit_line(votes_path, 3, lambda _: "Training,,0,0,0,0,0,0,0,0,0,10")
    edit_line(votes_path, 43, lambda _: "PrivateTest,x,5,5,0,0,0,0,0,0,0,0")
    table = read_table("ferplus", tmp_path)
    fractions = dict(zip(table.classes, encode_targets(table)[0].tolist(), strict=True))
    expected = {"neutral": 0.4, "sadness": 0.1, "anger": 0.3, "disgust": 0.2}
    assert {name: value for name, value in fractions.items() if value} == pytest.approx(expected)
    assert [table.samples[row].label for row in (0, 1, 2, 41)] == ["neutral", "", "fear", ""]
    edit_line(votes_path, 4, lambda _: "")
    with pytest.raises(MienError, match=r"fer2013new\.csv: 41 rows"):
        read_table("ferplus", tmp_path)


@pytest.mark.parametrize(
    ("votes", "label"),
    [
        ({"fear": 4, "anger": 3, "neutral": 1, "sadness": 1, "nf": 1}, "fear"),
        ({"fear": 5, "anger": 3, "neutral": 2}, ""),
        ({"unknown": 7, "anger": 3}, ""),
    ],
)
def test_ferplus_majority_rule(votes, label):
    assert ferplus.find_majority_label(votes) == label


def test_ferplus_directories_match_the_csv_form(tmp_path):
    csv_table = read_table("ferplus", synthetic.write_fer2013(tmp_path / "csv", 6))
    directory_table = read_table(
        "ferplus", synthetic.write_ferplus_directories(tmp_path / "directories", 6)
    )
    np.testing.assert_array_equal(encode_targets(directory_table), encode_targets(csv_table))
    np.testing.assert_array_equal(
        directory_table.get_column("split"), csv_table.get_column("split")
    )
    np.testing.assert_array_equal(
        decode_samples(directory_table, GRAYSCALE).digests,
        decode_samples(csv_table, GRAYSCALE).digests,
    )


def test_ckplus_reads_the_peak_frame_of_labelled_sequences(tmp_path):
    synthetic.write_ckplus(tmp_path, 3)
    (tmp_path / "Emotion_labels").mkdir()
    (tmp_path / "Emotion").rename(tmp_path / "Emotion_labels" / "Emotion")
    (tmp_path / "Emotion_labels/Emotion/S005/001").mkdir()
    (tmp_path / "cohn-kanade-images/S005/002/._S005_002_00000003.png").touch()
    table = read_table("ckplus", tmp_path)
    first = table.samples[0]
    assert len(table.samples) == 21
    assert first.id == "cohn-kanade-images/S005/002/S005_002_00000003.png"
    assert (first.label, first.group) == ("anger", "S005")
    assert table.exclude_classes(["contempt"]).classes == [
        name for name in FER_CLASSES if name != "neutral"
    ]
    with pytest.raises(MienError, match="Emotion"):
        read_table("ckplus", tmp_path / "cohn-kanade-images")


def test_ckplus48_is_read_and_a_duplicate_tree_is_rejected(tmp_path):
    table = read_table("ckplus", synthetic.write_ckplus48(tmp_path, 2))
    assert Counter(table.get_column("group")) == {"S005": 21, "S006": 21}
    assert Counter(table.get_column("label"))["happiness"] == 6
    shutil.copytree(tmp_path / "CK+48", tmp_path / "ck" / "CK+48")
    with pytest.raises(MienError, match="duplicate of"):
        read_table("ckplus", tmp_path)


def test_jaffe_labels_and_subjects(tmp_path):
    directory = synthetic.write_jaffe(tmp_path / "jaffe")
    (directory / "KA.AN1.1.tiff").rename(directory / "KA_AN1_1.TIFF")
    table = read_table("jaffe", tmp_path)
    assert table.classes == FER_CLASSES and len(table.samples) == 140
    group_sizes = Counter(table.get_column("group"))
    assert group_sizes["NA"] == group_sizes["KA"] == 14
    assert {sample.id: sample.label for sample in table.samples}[
        "jaffe/KA.SA1.11.tiff"
    ] == "sadness"


def test_class_directories_keep_names_and_ignore_system_files(faces):
    (faces / "manifest.csv").unlink()
    (faces / "happiness").rename(faces / "Tre\u0300s Happy")
    (faces / "sadness/p0_0.png").rename(faces / "sadness/p0_0.PNG")
    for system_file in (
        ".DS_Store",
        "sadness/._p0_1.png",
        "sadness/Thumbs.db",
        "__MACOSX/sadness/a.png",
    ):
        (faces / system_file).parent.mkdir(parents=True, exist_ok=True)
        (faces / system_file).touch()
    (faces / "checkpoints/run").mkdir(parents=True)
    (faces / "sadness/cycle").symlink_to(faces / "sadness")
    for root in (faces, faces.parent):
        counts = Counter(read_table("folder", root).get_column("label"))
        assert counts == {"Très Happy": 30, "sadness": 30, "surprise": 30}


def test_two_directories_for_one_split_are_rejected(tmp_path):
    for name in ("train", "train_augmented", "test"):
        synthetic.write_class_directories(tmp_path / name, [0])
    with pytest.raises(MienError, match="train_augmented: train/ is already the train directory"):
        read_table("folder", tmp_path)


def test_subject_directories_are_not_read_as_classes(tmp_path):
    for subject in range(2):
        synthetic.write_class_directories(tmp_path / f"p{subject}", [subject])
    table = read_table("folder", tmp_path)
    assert len(table.classes) == 3 and set(table.get_column("group")) == {"p0", "p1"}
    with pytest.raises(MienError, match="p0: would be a class"):
        read_table("folder", tmp_path, Layout(detect=False))


def test_exclude_resolves_synonyms_or_rejects_the_class(fer, faces):
    classes = read_table("fer2013", fer).exclude_classes(["Happy", "sad", "contempt"]).classes
    assert classes == ["anger", "disgust", "fear", "neutral", "surprise"]
    with pytest.raises(MienError, match="no class 'happy'"):
        read_table("folder", faces).exclude_classes(["happy"])


@pytest.mark.parametrize(("train", "val"), [("Train", "valid"), ("train_set", "Validation Data")])
def test_class_directories_inside_split_directories(tmp_path, train, val):
    synthetic.write_class_directories(tmp_path / train, range(3))
    synthetic.write_class_directories(tmp_path / val, [3])
    assert Counter(read_table("folder", tmp_path).get_column("split")) == {"train": 27, "val": 9}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("happiness/none.png,happiness,p0", "there is no file"),
        ("happiness/p0_1.png,,p0", "label is empty"),
        ("happiness/p0_1.png,happiness,", "group is empty"),
        ("happiness/p0_1.png,Happiness,p0", "spelt 'happiness'"),
        ("happiness/p0_1.png,happiness,P0", "spelt 'p0'"),
        ("happiness/p0_0.png,sadness,p0", "already on line 2"),
        ("happiness/p0_1.png,happiness,p0,x", "more cells"),
    ],
)
def test_invalid_manifest_row_is_reported_with_its_line(faces, line, message):
    edit_line(faces / "manifest.csv", 3, lambda _: line)
    with pytest.raises(MienError, match=rf"manifest\.csv, line 3.*{message}"):
        read_table("manifest", faces)


def test_group_pattern_and_group_column_agree(faces):
    edit_line(faces / "manifest.csv", 1, lambda _: "path,label,Subject ID")
    by_pattern = read_table("folder", faces).assign_groups(r"/(p\d+)_")
    assert by_pattern.samples == read_table("manifest", faces).samples


def test_images_are_exif_transposed_and_converted_to_8_bits(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "16bit.png")
    Image.fromarray(pixels).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(pixels).convert("P").save(tmp_path / "palette.png")
    for path in tmp_path.glob("*.png"):
        np.testing.assert_array_equal(read_image(path).convert("L"), pixels)


def test_cache_is_keyed_by_content_and_preprocessing(faces, monkeypatch):
    table = read_table("folder", faces)
    before = decode_samples(table, GRAYSCALE)
    assert decode_samples(table, Preprocessing(20, grey=False)).pixels.shape == (90, 20, 20, 3)
    Image.new("L", (64, 64), 9).save(table.samples[0].image)
    after = decode_samples(table, GRAYSCALE)
    assert (after.pixels[0] == 9).all() and after.digests[0] != before.digests[0]
    monkeypatch.setattr("mien.data.decoding.read_image", None)
    np.testing.assert_array_equal(decode_samples(table, GRAYSCALE).pixels[1:], before.pixels[1:])


def test_nested_ambiguous_and_dangling_class_directories(tmp_path):
    def write_layout(name, *directories):
        for directory in directories:
            (tmp_path / name / directory).mkdir(parents=True)
            (tmp_path / name / directory / "a.PNG").touch()
        return tmp_path / name

    nested = write_layout(
        "a", "train/train/calm", "train/train/pain", "test/test/calm", "$RECYCLE.BIN"
    )
    by_subject = write_layout("b", "calm/pig1", "calm/pig2", "pain/pig1", "pain/pig2")
    assert (
        read_table("folder", nested).classes
        == read_table("folder", by_subject).classes
        == ["calm", "pain"]
    )
    (by_subject / "pain/pig3").symlink_to("/unmounted")
    for root, message in (
        (by_subject, "pig3: is a link to /unmounted"),
        (
            write_layout("c", "am/calm", "am/pain", "pm/calm", "pm/pain"),
            "cannot tell .* --data.levels",
        ),
        (write_layout("d", "train/calm", "train/pain", "test/Calm"), "'Calm' and 'calm'"),
    ):
        with pytest.raises(MienError, match=message):
            read_table("folder", root)
