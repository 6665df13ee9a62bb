"""`predict` and Predictor on images."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from helpers import read_csv, read_predictions, run_fit, run_mien, start_command, wait_for_exit
from PIL import Image, ImageOps

from mien import MienError, Predictor
from mien.data.synthetic import draw_face
from mien.data.synthetic_pigs import Pig, draw_pen
from mien.detection.scanning import downscale_images
from mien.io.images import read_image
from mien.ops.boxes import compute_iou
from mien.pretrained import DEFAULT_MODEL

PORTRAIT = Image.fromarray(skimage.data.astronaut())
PIGS = [Pig(0, 40, 50, 22, 0.2, 0.8), Pig(1, 120, 70, 20, 0.9, 0.1)]


@pytest.fixture(scope="module")
def pig_predictor(detector):
    return Predictor(DEFAULT_MODEL, detector)


def get_probabilities(record):
    return np.array([list(face["probabilities"].values()) for face in record["faces"]])


def get_boxes(record):
    return np.reshape([face["box"] for face in record["faces"]], (-1, 4))


def test_path_image_and_array_inputs_give_same_faces(pig_predictor, tmp_path):
    (image := draw_pen(PIGS, 0)).save(tmp_path / "pigs.png")
    record = pig_predictor.predict(tmp_path / "pigs.png")
    assert list(record) == ["source", "frame", "time", "faces"] and record["frame"] is None
    assert list(record["faces"][0]) == ["box", "score", "track", "label", "probabilities"]
    ious = compute_iou(np.array([pig.box for pig in PIGS]), get_boxes(record))
    assert ious.max(axis=1).min() > 0.5
    assert get_probabilities(record).sum(axis=1) == pytest.approx([1, 1], abs=1e-4)
    for source in (image, np.asarray(image)):
        assert pig_predictor.predict(source)["faces"] == record["faces"]


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def save_as_16_bit(image, path):
    Image.fromarray(np.uint16(image.convert("L")) * 257).save(path)


IMAGE_WRITERS = {
    "rotated.png": save_with_exif_rotation,
    "alpha.png": lambda image, path: image.convert("RGBA").save(path),
    "gray.tif": lambda image, path: image.convert("L").save(path),
    "16-bit.png": save_as_16_bit,
    "palette.png": lambda image, path: image.convert("L").convert("P").save(path),
    "cmyk.tiff": lambda image, path: image.convert("CMYK").save(path),
    "a.WEBP": lambda image, path: image.save(path, lossless=True),
    "phone.heic": lambda image, path: image.save(path, quality=100, chroma=444),
    "no suffix é": lambda image, path: image.save(path, "PNG"),
    os.fsdecode(b"\xff.png"): lambda image, path: image.save(path),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS, ids=ascii)
def test_image_encoding_does_not_change_boxes(pig_predictor, tmp_path, name):
    IMAGE_WRITERS[name](image := draw_pen(PIGS, 0), tmp_path / name)
    [record] = pig_predictor.stream(tmp_path / name)
    np.testing.assert_allclose(get_boxes(record), get_boxes(pig_predictor.predict(image)), atol=1)
    assert pig_predictor.predict(Image.open(tmp_path / name))["faces"] == record["faces"]


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (9000, 2), (40, 40)])
def test_blank_image_has_no_faces(size):
    assert Predictor().predict(Image.new("RGB", size, "grey"))["faces"] == []


@pytest.mark.parametrize("seed", range(10))
def test_boxes_are_within_image_bounds(pig_predictor, seed):
    left, top, right, bottom = (
        np.random.default_rng(seed).integers((10, 20, 100, 60), (45, 55, 140, 90)).tolist()
    )
    actual = get_boxes(pig_predictor.predict(draw_pen(PIGS, seed).crop((left, top, right, bottom))))
    assert (actual >= 0).all() and (actual <= [right - left, bottom - top] * 2).all()


@pytest.mark.parametrize("seed", range(10))
def test_downscaling_matches_torch_adaptive_pooling(seed):
    rng = np.random.default_rng(seed)
    images = rng.uniform(0, 255, (2, *rng.integers(1, 90, 2), 3)).astype(np.float32)
    actual, _ = downscale_images(images, rng.uniform(0.05, 1.5))
    expected = torch.nn.functional.adaptive_avg_pool2d(
        torch.tensor(images).permute(0, 3, 1, 2), actual.shape[1:3]
    )
    np.testing.assert_allclose(actual, expected.permute(0, 2, 3, 1), atol=1e-3)


@pytest.mark.parametrize("config", ["demo/cnn_sift", "demo/ic_gan"])
def test_predict_without_detector_reproduces_run_predictions(faces, tmp_path, config):
    options = ("--data.dataset", "folder", *("--data.labels", "null") * ("gan" in config))
    run = run_fit(faces, tmp_path / "run", *options, config=config)
    run_mien("test", "--ckpt_path", run)
    rows, expected = read_predictions(run, "test")
    files = [faces / row["id"] for row in rows]
    run_mien(
        "predict", *files, "--model", run, "--detector", "none", "--output", tmp_path / "p.csv"
    )
    actual_rows = read_csv(tmp_path / "p.csv")
    assert [row["label"] for row in actual_rows] == [row["predicted"] for row in rows]
    probabilities = [
        [float(row[key]) for key in row if key.startswith("p_")] for row in actual_rows
    ]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_record_is_independent_of_other_inputs(faces):
    predictor = Predictor(detector="none")
    records = list(predictor.stream(faces))
    assert len(records) == 90
    assert records[::9] == [predictor.predict(record["source"]) for record in records[::9]]


def test_unreadable_inputs_produce_error_records(tmp_path):
    (tmp_path / "in/empty").mkdir(parents=True)
    draw_face(0, "fear").save(tmp_path / "in/b.png")
    for name in ("a.jpg", "c.mp4", ".DS_Store", "notes.txt"):
        (tmp_path / "in" / name).write_text("invalid content")
    stdout, stderr = wait_for_exit(
        start_command("predict", "in", "in/empty", "missing.png", cwd=tmp_path), 1
    )
    records = map(json.loads, stdout.splitlines())
    assert {record["source"]: record.get("error") for record in records} == {
        "in/a.jpg": "not an image, or a corrupt one",
        "in/b.png": None,
        "in/c.mp4": "not a video, or a corrupt or truncated one "
        "(Invalid data found when processing input)",
        "in/empty": "holds no images or videos",
        "missing.png": "No such file or directory",
    }
    warning, *errors = stderr.splitlines()
    assert warning == "in: skipping 1 file that is not an image or video: notes.txt"
    assert len(errors) == 4


def test_csv_output_is_escaped_and_matches_dataframe(
    pig_predictor, detector, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    names = ("=pigs.png", "none.png")
    draw_pen(PIGS, 0).save(names[0])
    draw_pen([], 0).save(names[1])
    outputs = ("--output", "a/p.csv", "--annotate", "annotated")
    run_mien("predict", *names, f"--model={DEFAULT_MODEL}", "--detector", detector, *outputs)
    rows, table = read_csv(tmp_path / "a/p.csv"), pig_predictor.dataframe(*names)
    assert [row["source"] for row in rows] == ["'=pigs.png", "'=pigs.png", "none.png"]
    assert list(rows[0]) == list(table) and table["label"].isna().tolist() == [False, False, True]
    assert [float(row["p_fear"]) for row in rows[:2]] == table["p_fear"][:2].tolist()
    is_unchanged = [
        np.array_equal(Image.open(f"annotated/{name}"), Image.open(name)) for name in names
    ]
    assert is_unchanged == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--output", "old.csv"), "old.csv: already exists"),
        (("--timeline", "old.png"), "old.csv: already exists"),
        (("--annotate", "nonempty"), "nonempty: already exists"),
        (("--annotate", ".", "--overwrite"), "is or holds the input"),
        (("--timeline", "a.png", "--overwrite"), "is or holds the input"),
        (("--timeline", "b.png", "--output", "b.csv"), "two of --output, --timeline and"),
        (("--summary", "old.csv"), "old.csv: already exists"),
        (("--summary", "b.csv", "--bin", "0"), "--bin must be at least 0.1"),
        (("--bin", "5"), "--bin needs --summary"),
        (("--threshold", "57"), "threshold must be from 0.1 to 1"),
        (("--threshold", "0.5", "--detector", "none"), "threshold applies to a detector"),
        (("--region", "9,0,5,5"), "x1 < x2"),
        (("--region", "0,0,5"), "four integers"),
        (("--device", "gpu"), "cpu, cuda or cuda:N"),
        (("--device", "cuda:99"), "device is cuda:99"),
        (("--output", "b.txt"), "ends in .jsonl or .csv"),
        (("--start", "5", "--end", "2"), "end must be after the start"),
        (("--every", "0"), "every must be at least 1"),
        (("--model", "faces", "--detector", "none"), "faces: is a detector"),
        (("--detector", "ferplus"), "ferplus: is not a detector"),
        (("--model", "missing"), "missing: no such model"),
    ],
)
def test_rejected_command_writes_nothing(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nonempty").mkdir()
    for name in ("a.png", "old.csv", "nonempty/a.png"):
        (tmp_path / name).write_text("original")
    with pytest.raises(MienError, match=message):
        run_mien("predict", "a.png", *options)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["original"] * 3


@pytest.mark.parametrize(
    "array", [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 0, 3), np.uint8)]
)
def test_invalid_image_array_is_rejected(array):
    with pytest.raises(MienError, match="uint8 array"):
        Predictor().predict(array)


def test_input_symlink_target_is_not_overwritten(tmp_path):
    for name in ("links", "originals"):
        (tmp_path / name).mkdir()
    draw_face(0, "fear").save(tmp_path / "originals/a.png")
    (tmp_path / "links/a.png").symlink_to("../originals/a.png")
    with pytest.raises(MienError, match="is or holds the input"):
        run_mien("predict", tmp_path / "links", "--annotate", tmp_path / "originals", "--overwrite")


def test_prediction_continues_after_annotation_or_listing_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "in/unreadable").mkdir(parents=True)
    Image.new("L", (70_000, 2)).save(tmp_path / "in/a.bmp")
    draw_face(0, "fear").save(tmp_path / "in/b.png")
    original_iterdir = Path.iterdir

    def list_or_deny(directory):
        if directory.name == "unreadable":
            raise PermissionError(13, "Permission denied", str(directory))
        return original_iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", list_or_deny)
    with pytest.raises(SystemExit):
        run_mien("predict", "x" * 300, tmp_path / "in", "--annotate", tmp_path / "annotated")
    errors = [json.loads(line).get("error") for line in capsys.readouterr().out.splitlines()]
    assert errors == ["File name too long", None, None, "Permission denied"]
    assert (tmp_path / "annotated/b.png").exists()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    draw_pen(PIGS, 0).save(tmp_path / "a.png", exif=exif)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.png")).convert("RGB")
    assert np.array_equal(read_image(tmp_path / "a.png"), expected)


def test_min_size_faces_are_detected_once_across_tiles(pig_predictor):
    image = draw_pen(PIGS, 0)
    canvas, offsets = draw_pen([], 0).resize((2800, 300)), (100, 1180, 1368, 2600)
    for x in offsets:
        canvas.paste(image, (x, 100))
    expected = np.array([np.add(pig.box, [x, 100] * 2) for x in offsets for pig in PIGS])
    ious = compute_iou(expected, pig_predictor.analyzer.detector.find_faces(canvas, 20))
    assert ((ious > 0.3).sum(axis=1) == 1).all()


def test_region_limits_faces_and_keeps_source_coordinates(detector):
    predictor, image = (
        Predictor(DEFAULT_MODEL, detector, region=(80, 20, 160, 120)),
        draw_pen(PIGS, 0),
    )
    for record in (predictor.predict(image), *predictor.stream([image])):
        [[iou]] = compute_iou(get_boxes(record), np.array([PIGS[1].box]))
        assert iou > 0.6
    with pytest.raises(MienError, match="exceeds the image size, 100x100"):
        predictor.predict(image.resize((100, 100)))


def test_threshold_replaces_the_detectors(pig_predictor, detector):
    scores = [face["score"] for face in pig_predictor.predict(draw_pen(PIGS, 0))["faces"]]
    record = Predictor(DEFAULT_MODEL, detector, threshold=np.mean(scores)).predict(
        draw_pen(PIGS, 0)
    )
    assert [face["score"] for face in record["faces"]] == [max(scores)]


def test_small_faces_in_a_large_photo_are_found_by_default():
    portrait, canvas = PORTRAIT, Image.new("RGB", (4032, 3024), "silver")
    [[left, _, right, _]] = get_boxes(Predictor().predict(portrait))
    small = ImageOps.scale(portrait, 30 / (right - left))
    for index in range(30):
        canvas.paste(small, (150 + index % 6 * 661, 150 + index // 6 * 555))
    assert len(Predictor().predict(canvas)["faces"]) in (29, 30)


@pytest.mark.parametrize("degrees", [-45, 45])
def test_rotated_face_is_detected_and_leveled(degrees):
    portrait, predictor = PORTRAIT, Predictor()
    rotated = portrait.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="gray")
    [expected], [actual] = (predictor.predict(image)["faces"] for image in (portrait, rotated))
    assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=0.1)


def test_missing_input_preserves_existing_output(tmp_path):
    (tmp_path / "p.csv").write_text("original")
    with pytest.raises(MienError, match="typo: no such file"):
        run_mien("predict", tmp_path / "typo", "--output", tmp_path / "p.csv", "--overwrite")
    assert (tmp_path / "p.csv").read_text() == "original"


def test_annotation_rejects_symlink_outside_output_directory(tmp_path):
    (tmp_path / "in/day").mkdir(parents=True)
    (tmp_path / "annotated").mkdir()
    draw_face(0, "fear").save(source := tmp_path / "in/day/a.png")
    (tmp_path / "annotated/day").symlink_to(source.parent)
    expected = source.read_bytes()
    with pytest.raises(SystemExit):
        run_mien("predict", tmp_path / "in", "--annotate", tmp_path / "annotated", "--overwrite")
    assert source.read_bytes() == expected


def test_invalid_argument_types_are_rejected():
    predictor = Predictor(detector="None")
    for call in (
        lambda: predictor.predict(7),
        lambda: predictor.dataframe("a.png", ["b.png"]),
        lambda: predictor.stream("a.mp4", end="0:00:01"),
    ):
        with pytest.raises(MienError, match="must be"):
            call()
