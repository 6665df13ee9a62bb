"""Bounding boxes, Pascal VOC annotations, detectors and detection metrics."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    create_fit_arguments,
    read_csv,
    read_predictions,
    read_results,
    read_weights,
    run_fit,
    run_mien,
    start_command,
    wait_for_exit,
)
from PIL import Image, ImageOps
from sklearn.metrics import precision_recall_curve
from torchvision.ops import box_iou

from mien.data.augmentation import Warp
from mien.data.patches import DownscaledImages, PatchDataset
from mien.data.readers.boxes import read_boxes
from mien.data.sampling import ShardSampler
from mien.data.synthetic_pigs import FRAME_SIZE, Pig, draw_pen, format_voc
from mien.errors import MienError
from mien.io.clips import read_clip
from mien.io.images import Preprocessing, read_image
from mien.metrics.detection import DetectionPredictions, Outcome, PrecisionRecallCurve
from mien.metrics.predictions import ScoredSample
from mien.models.architectures.smtcnn import Smtcnn, apply_offsets
from mien.models.losses import detection
from mien.ops.boxes import compute_iou, remove_duplicate_boxes
from mien.pretrained import BUNDLED_MODELS
from mien.serialization.model import Model, load_detector
from mien.tasks import DETECTION

SMALL_OPTIONS = ("--data.scene", 64, "--data.smallest", 16, "--data.scenes", 2)


def write_annotated_image(directory, name, image, boxes, size=None, **options):
    directory.mkdir(parents=True, exist_ok=True)
    image.save(directory / name, **options)
    (directory / name).with_suffix(".xml").write_text(format_voc(name, size or image.size, boxes))
    return directory


def draw_white_box(box, size=(60, 40)):
    image = Image.new("RGB", size)
    image.paste("white", box)
    return image


def test_smtcnn_parameter_counts_match_paper():
    network = Smtcnn(1, Preprocessing(320, grey=False), smallest=20)
    counts = [sum(p.numel() for p in stage.parameters()) for stage in (network.pnet, network.rnet)]
    assert counts == [6632, 100178]


def test_window_label_and_loss_match_worked_values():
    window, true_boxes = torch.tensor([[10.0, 10, 50, 50]]), torch.tensor([[[14.0, 12, 54, 56, 0]]])
    assert compute_iou(window.numpy(), true_boxes[0].numpy()).item() == pytest.approx(
        0.686747, abs=1e-5
    )
    labels, offsets = detection.label_windows(torch.tensor([0]), window, true_boxes)
    assert labels.tolist() == [detection.POSITIVE]
    assert offsets[0].tolist() == pytest.approx([0.1, 0.05, 0.1, 0.15])
    torch.testing.assert_close(apply_offsets(window, offsets), true_boxes[0, :, :4])
    outputs = torch.tensor([[0, np.log(4), 0, 0, 0, 0]]).float()
    assert detection.compute_cascade_loss(outputs, labels, offsets) == pytest.approx(
        0.245644, abs=1e-5
    )


def test_hard_example_mining_and_window_sampling_ratio():
    outputs = torch.zeros(4, 6)
    outputs[:, 1] = torch.tensor([-9.0, 0, 1, 2])
    loss = detection.compute_cascade_loss(
        outputs, torch.zeros(4, dtype=torch.long), torch.zeros(4, 4)
    )
    assert loss == pytest.approx(np.log1p(np.exp([0, 1, 2])).mean())
    labels = torch.arange(4).repeat(100)
    assert labels[detection.sample_balanced_windows(labels, 50)].bincount().tolist() == [30, 10, 10]


def test_iou_matches_torchvision_and_duplicate_boxes_are_removed():
    corners = np.random.rand(40, 2) * 50
    boxes = np.c_[corners, corners + 5 + np.random.rand(40, 2) * 30, np.random.rand(40)]
    expected = box_iou(*[torch.tensor(boxes[:, :4])] * 2)
    np.testing.assert_allclose(compute_iou(boxes, boxes), expected, atol=1e-9)
    kept = remove_duplicate_boxes(boxes)
    assert kept[0, 4] == pytest.approx(boxes[:, 4].max())
    assert np.triu(compute_iou(kept, kept), 1).max() < 0.35


def test_outcomes_and_average_precision_match_worked_values():
    true_boxes = np.array(
        [[0, 0, 10, 10, 0], [20, 0, 30, 10, 0], [40, 0, 50, 10, 0], [60, 0, 70, 10, 1]]
    )
    detections = [
        [0, 0, 10, 10, 0.9],
        [1, 0, 11, 10, 0.8],
        [60, 0, 70, 10, 0.7],
        [20, 0, 30, 9, 0.6],
    ]
    samples, no_boxes = [ScoredSample(name, "", "") for name in "ab"], np.zeros((0, 5))
    predictions = DETECTION.create_predictions(
        ["face"], samples, [np.array(detections), no_boxes], [true_boxes, no_boxes]
    )
    outcomes = predictions.outputs[0]
    assert [outcome.kind for outcome in outcomes] == ["found", "false", "found", "missed"]
    metrics = DETECTION.compute_metrics(DETECTION.apply_postprocessors(predictions, {"": 0.75}))
    assert (metrics["n"], metrics["faces"]) == (2, 3)
    assert metrics["ap50"] == pytest.approx((1 + 2 / 3) / 3, abs=1e-6)
    assert (metrics["precision"], metrics["recall"]) == pytest.approx((1 / 2, 1 / 3), abs=1e-6)


def test_precision_recall_curve_and_threshold_match_scikit_learn():
    scores = np.random.randint(1, 30, 200) / 30
    is_correct = np.random.rand(200) < scores
    outcomes = list(map(Outcome, np.where(is_correct, "found", "false"), scores))
    samples, outputs = [ScoredSample("a", "", "")], np.fromiter([outcomes], object)
    curve = PrecisionRecallCurve(DetectionPredictions(["face"], samples, outputs))
    precision, recall, thresholds = precision_recall_curve(is_correct, scores)
    np.testing.assert_allclose(curve.precision, precision[-2::-1])
    np.testing.assert_allclose(curve.recall, recall[-2::-1])
    expected = thresholds[(precision * recall / (0.5**2 * precision + recall)).argmax()]
    assert np.array_equal(scores >= curve.select_threshold(), scores >= expected)
    assert is_correct[scores >= curve.select_threshold(0.9)].mean() >= 0.9
    assert is_correct[scores >= expected].mean() < 0.9


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("is_annotated_upright", [True, False])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_voc_boxes_follow_exif_orientation(tmp_path, orientation, is_annotated_upright, suffix):
    for name, exif_orientation in ((f"image.{suffix}", orientation), (f"rotated.{suffix}", 6)):
        (exif := Image.Exif())[0x0112] = exif_orientation
        (stored := draw_white_box((5, 10, 25, 18))).save(tmp_path / name, exif=exif)
        stored.getexif()[0x0112] = exif_orientation
        annotated = ImageOps.exif_transpose(stored) if is_annotated_upright else stored
        (tmp_path / name).with_suffix(".xml").write_text(
            format_voc(name, annotated.size, [annotated.getbbox()])
        )
    for sample in read_boxes(tmp_path).samples:
        assert tuple(sample.boxes[0, :4]) == read_image(sample.image).getbbox()


def test_voc_reader_handles_layouts_and_repairs_boxes(tmp_path):
    image = draw_white_box((5, 10, 25, 18))
    write_annotated_image(
        tmp_path / "train/JPEGImages", "a.b.JPG", image, [(25, 18, 5, 10), (3, 3, 3, 9)]
    )
    (tmp_path / "train/Annotations").mkdir()
    shutil.move(tmp_path / "train/JPEGImages/a.b.xml", tmp_path / "train/Annotations")
    write_annotated_image(tmp_path / "valid", "a.b.png", image, [(-4, 10, 70, 18)], size=(0, 0))
    image.save(tmp_path / "valid/unannotated.png")
    train, val = read_boxes(tmp_path).samples
    assert (train.split, train.boxes.tolist()) == ("train", [[5, 10, 25, 18, 0]])
    assert (val.split, val.boxes.tolist()) == ("val", [[0, 10, 60, 18, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            format_voc("a.png", (120, 80), [(1, 1, 9, 9)]),
            "are for 120x80 pixels, but a.png has 60x40",
        ),
        (format_voc("a.png", (60, 40), [(70, 1, 90, 9)]), "lies outside a.png"),
        (format_voc("a.png", (60, 40), [(1, 1, 9, np.nan)]), "ymax must be a number"),
        ("<annotation><object>", "not well-formed"),
    ],
)
def test_invalid_voc_file_error_names_path_and_cause(tmp_path, text, message):
    write_annotated_image(tmp_path, "a.png", draw_white_box((1, 1, 9, 9)), [])
    (tmp_path / "a.xml").write_text(text)
    with pytest.raises(MienError, match=f"a.xml: .*{message}"):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    ("case", "expected"),
    {
        "difficult": [2],
        "float-coordinates": [1],
        "greyscale": [1],
        "missing-fields": [2],
        "no-objects": [0],
        "zero-area-box": [13, 11],
        "zero-size": [8],
        "missing-image": "example.xml: its image is missing",
        "non-ascii-name": "contains no boxes",
    }.items(),
)
def test_voc_reader_handles_real_labelimg_edge_cases(case, expected):
    if not os.environ.get("MIEN_TEST_DATA"):
        pytest.skip("MIEN_TEST_DATA does not name a directory of real data")
    directory = Path(os.environ["MIEN_TEST_DATA"], "labelimg-oddities", case)
    if isinstance(expected, str):
        with pytest.raises(MienError, match=expected):
            read_boxes(directory)
    else:
        assert [len(sample.boxes) for sample in read_boxes(directory).samples] == expected


def test_patch_boxes_enclose_faces_at_every_scale(tmp_path):
    write_annotated_image(
        tmp_path, "a.png", draw_white_box((300, 100, 420, 260), (800, 600)), [(300, 100, 420, 260)]
    )
    samples = read_boxes(tmp_path).samples
    images = DownscaledImages.from_samples(samples, Preprocessing(400, grey=True))
    dataset = PatchDataset(images, samples, 200, 96, 10, Warp(scale=0.2, flip=True))
    batch = dataset[next(iter(ShardSampler(np.arange(200), 200)))]
    assert (batch.boxes[:, :, 2] > 0).sum() > 200  # so some patches are tiled
    for image, boxes in zip(batch.images[:, 0], batch.boxes, strict=True):
        for x1, y1, x2, y2 in boxes[boxes[:, 2] > 0, :4].round().int().tolist():
            assert (image[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] > 127).all()
            if min(x1, y1) > 2 and max(x2, y2) < 94:
                white_area = (image[y1 - 2 : y2 + 2, x1 - 2 : x2 + 2] > 127).sum()
                assert white_area < 1.25 * (x2 - x1) * (y2 - y1)


def test_detector_learns_and_metrics_match_stored_predictions(detector, tmp_path, capsys):
    run = shutil.copytree(detector, tmp_path / "run")
    run_mien("test", "--ckpt_path", run)
    metrics, threshold = read_results(run)["test"], read_results(run)["threshold"]
    assert min(metrics["ap50"], metrics["precision"], metrics["recall"]) > 0.85
    assert read_results(run)["val"] == read_results(detector)["val"]
    rows = [row for row in read_csv(run / "predictions.csv") if row["split"] == "test"]
    accepted = [row["outcome"] for row in rows if float(row["score"]) >= threshold]
    assert metrics["precision"] == pytest.approx(accepted.count("found") / len(accepted), abs=1e-6)
    report_html = (run / "report.html").read_text()
    assert report_html.count("<img") >= 10 and "AP at IoU 0.5" in report_html
    (run / "report.html").unlink()
    run_mien("report", run)
    assert (run / "report.html").read_text() == report_html
    run_mien("compare", run, detector)  # identical predictions on the validation split
    assert "+0.0 points of AP at IoU 0.5" in capsys.readouterr().out
    with pytest.raises(MienError, match="is a detection run, whose outputs cannot be averaged"):
        run_mien("ensemble", run, detector, "--run_dir", tmp_path / "ensemble")


def test_detections_use_input_image_coordinates(detector):
    network, pig = load_detector(detector / "best.ckpt"), Pig(1, 50, 60, 24)
    for scale in (1, 9):
        detections = network.detect(
            draw_pen([pig], 999).resize((FRAME_SIZE[0] * scale, FRAME_SIZE[1] * scale))
        )
        assert compute_iou(detections[:1], scale * np.array([pig.box])).item() > 0.6
    for size in ((1, 1), (2000, 1), (1, 40)):
        assert network.detect(Image.new("RGB", size)).shape[1] == 5


def test_detector_evaluation_rejects_training_images(detector, boxed_pigs, tmp_path):
    root = shutil.copytree(boxed_pigs, tmp_path / "other")
    (root / "pen_000.xml").unlink()
    with pytest.raises(MienError, match="was trained on"):
        run_mien(
            "test", "--ckpt_path", detector, "--data.root", root, "--run_dir", tmp_path / "run"
        )


def test_cascade_trains_stages_sequentially_and_resumes_exactly(boxed_pigs, tmp_path):
    options = (*SMALL_OPTIONS, "--model.optimizer", "adamw", "--model.lr", 0.004)
    options += ("--data.batch_size", 4, "--model.pnet_epochs", 10)
    # With seed 0, AP on the five validation images depends on the CPU's floating-point rounding.
    options += ("--seed_everything=1",)
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    run_fit(boxed_pigs, uninterrupted, *options, "--trainer.max_epochs", 22, config="smtcnn/paper")
    assert read_results(uninterrupted)["val"]["ap50"] > 0.8
    run_fit(boxed_pigs, resumed, *options, "--trainer.max_epochs", 20, config="smtcnn/paper")
    final_weights = read_weights(uninterrupted / "best.ckpt")
    for name, value in read_weights(resumed / "best.ckpt").items():
        if "net." in name:
            assert torch.equal(value, final_weights[name]) == ("pnet" in name)
    run_mien("fit", "--resume", resumed, "--trainer.max_epochs", 22)
    assert_same_weights(uninterrupted / "best.ckpt", resumed / "best.ckpt")


@pytest.mark.parametrize("config", ["smtcnn/paper", "smtcnn/faces"])
def test_detectors_train_with_ddp(boxed_pigs, tmp_path, config):
    options = (*SMALL_OPTIONS, "--trainer.devices", 2, "--data.batch_size", 25)
    options += ("--wandb", "offline")
    stdout, _ = wait_for_exit(
        start_command(*create_fit_arguments(boxed_pigs, tmp_path / "run", *options, config=config))
    )
    assert stdout.count("val: AP at IoU 0.5") == 1
    assert len(read_csv(tmp_path / "run/metrics.csv")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--data.transforms", "[HorizontalFlip]"), "would invalidate the boxes"),
        (("--data.objects", "sow"), "has no 'sow', only pig"),
        (("--model.keep", "val_accuracy"), "model.keep"),
    ],
)
def test_invalid_detector_options_are_rejected(boxed_pigs, tmp_path, options, message):
    with pytest.raises(MienError, match=message):
        run_fit(boxed_pigs, tmp_path / "run", *options, config="smtcnn/faces")
    assert not (tmp_path / "run").exists()


def test_detector_folds_have_disjoint_test_images(boxed_pigs, tmp_path):
    image_ids = []
    for fold in (0, 1):
        options = (*SMALL_OPTIONS, "--data.folds", 3, "--data.fold", fold)
        run = run_fit(boxed_pigs, tmp_path / f"fold_{fold}", *options, config="demo/detector")
        run_mien("test", "--ckpt_path", run)
        image_ids.append({row["id"] for row in read_predictions(run, "test")[0]})
    assert all(image_ids) and set.isdisjoint(*image_ids)


def test_orphaned_annotation_does_not_match_image_in_other_directory(tmp_path):
    for name in ("a.png", "b.png"):
        write_annotated_image(tmp_path / "pen1", name, draw_white_box((1, 1, 9, 9)), [(1, 1, 9, 9)])
    (tmp_path / "pen2").mkdir()
    (tmp_path / "pen1/a.png").rename(tmp_path / "pen2/a.png")
    with pytest.raises(MienError, match=r"a\.xml: its image is missing"):
        read_boxes(tmp_path)


def test_evaluation_uses_training_crops_unless_overridden(detector, fer, tmp_path):
    run = run_fit(fer, tmp_path / "run", "--data.detector", detector, "--data.margin", -0.3)
    expected = read_predictions(run, "val")[1]
    run_mien("validate", "--ckpt_path", run)
    np.testing.assert_allclose(read_predictions(run, "val")[1], expected, atol=1e-5)
    with pytest.raises(MienError, match=r"another data\.margin need a new --run_dir"):
        run_mien("validate", "--ckpt_path", run, "--data.margin", 1)
    run_mien("validate", "--ckpt_path", run, "--data.margin", 1, "--run_dir", tmp_path / "wide")
    assert Model.load(tmp_path / "wide/best.ckpt").cropper.margin == 1
    assert np.abs(read_predictions(tmp_path / "wide", "val")[1] - expected).max() > 1e-4


def test_bundled_detector_detects_faces_in_real_images_and_videos():
    if not os.environ.get("MIEN_TEST_DATA"):
        pytest.skip("MIEN_TEST_DATA does not name a directory of real data")
    media = Path(os.environ["MIEN_TEST_DATA"], "face-media")
    network = load_detector(BUNDLED_MODELS["faces"])
    images = {"apollo11-crew.png": 3, "astronaut.png": 1, "two_people.jpg": 2}
    for name, face_count in images.items():
        assert len(network.detect(read_image(media / name))) == face_count
    videos = {"one-signer.mkv": 1, "two-heads-turning.mp4": 2, "three-walking.mp4": 3}
    for name, face_count in videos.items():
        frames = read_clip(media / name, 4).frames
        assert {len(network.detect(frame)) for frame in frames} == {face_count}
