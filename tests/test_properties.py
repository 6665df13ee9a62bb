"""Randomized property tests of readers and box operations. For splits, see test_splits.py."""

import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou, nms

from mien.data.readers.boxes import read_boxes
from mien.data.readers.manifest import read_manifest
from mien.data.synthetic import draw_face
from mien.data.synthetic_pigs import format_voc
from mien.detection.cropping import crop_square
from mien.errors import MienError
from mien.io.video import parse_seconds
from mien.ops.boxes import (
    apply_nms,
    compute_intersection_over_min,
    compute_iou,
    remove_duplicate_boxes,
)

CELL_VALUES = ["NA", "null", "007", "1e3", "é ü", "a,b", "a;b", 'a"b', "豚", "x y"]
parametrize_seed = pytest.mark.parametrize("seed", range(20))


def create_random_boxes(rng, count):
    corners = rng.uniform(0, 60, (count, 2))
    return np.c_[corners, corners + rng.uniform(2, 39, (count, 2)), rng.random(count)]


@parametrize_seed
def test_manifest_is_invariant_to_csv_formatting(seed, tmp_path):
    rng = np.random.default_rng(seed)
    (tmp_path / "día 1").mkdir()
    expected = [(f"día 1/{index}.PNG", *rng.choice(CELL_VALUES, 2).tolist()) for index in range(8)]
    for name, *_ in expected:
        (tmp_path / name).touch()
    column_order, text = rng.permutation(3), io.StringIO()
    delimiter, line_ending, separator = map(rng.choice, ([*",;\t"], ["\n", "\r\n"], [*"/\\"]))
    rows = [[rng.choice([str.upper, str.title, str])(name) for name in ("path", "label", "group")]]
    rows += [[path.replace("/", separator), *cells] for path, *cells in rng.permutation(expected)]
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_ending)
    writer.writerows([["Pigs, week 3"]] * rng.integers(2))
    for row in rows:
        writer.writerow([row[index] + " " * rng.integers(2) for index in column_order])
        writer.writerows([["", "", ""]] * rng.integers(2))
    (tmp_path / "m.csv").write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"])))
    samples = read_manifest(tmp_path).samples
    assert [(sample.id, sample.label, sample.group) for sample in samples] == expected


@parametrize_seed
def test_voc_boxes_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    boxes = create_random_boxes(rng, rng.integers(1, 5))[:, :4].round()
    Image.new("L", (100, 100)).save(tmp_path / "a.JPG")
    stored_boxes = boxes[:, [2, 3, 0, 1]] if seed % 2 else boxes
    text = format_voc("C:\\photos\\a.JPG", (100, 100), stored_boxes).replace("\n", "\r\n")
    (tmp_path / "a.XML").write_bytes(text.encode(["utf-8", "utf-8-sig", "utf-16"][seed % 3]))
    np.testing.assert_array_equal(read_boxes(tmp_path).samples[0].required_boxes[:, :4], boxes)


@parametrize_seed
def test_iou_and_nms_match_torchvision(seed):
    boxes = create_random_boxes(np.random.default_rng(seed), 40)
    corners, scores = torch.tensor(boxes[:, :4]), torch.tensor(boxes[:, 4])
    np.testing.assert_allclose(compute_iou(boxes, boxes), box_iou(corners, corners))
    kept = apply_nms(boxes, lambda first, others: compute_iou(first, others)[0] > 0.3, 99)
    np.testing.assert_allclose(kept, boxes[nms(corners, scores, 0.3)], rtol=1e-6)
    assert (compute_intersection_over_min(boxes, boxes) >= compute_iou(boxes, boxes)).all()
    np.testing.assert_array_equal(
        remove_duplicate_boxes(remove_duplicate_boxes(boxes)), remove_duplicate_boxes(boxes)
    )


@parametrize_seed
def test_crop_is_a_square_centered_on_the_box(seed):
    [(x1, y1, x2, y2, _)] = boxes = create_random_boxes(np.random.default_rng(seed), 1)
    ImageDraw.Draw(image := Image.new("L", (400, 400))).ellipse(boxes[0, :4].tolist(), fill=255)
    crop = crop_square(image, boxes[0], 0.5)
    assert crop.width == crop.height == round(1.5 * ((x2 - x1) * (y2 - y1)) ** 0.5)
    if crop.width > max(x2 - x1, y2 - y1) + 2:
        centroid = np.argwhere(np.asarray(crop)).mean(axis=0)
        assert centroid == pytest.approx([crop.width / 2 - 0.5] * 2, abs=1.5)


@pytest.mark.parametrize("degrees", [-45, 30])
def test_crop_levels_a_rotated_face(degrees):
    face, box = draw_face(0, "fear", size=200).convert("L"), np.array([60, 60, 140, 140])
    rotated = face.rotate(-degrees, Image.Resampling.BICUBIC)  # clockwise
    leveled = crop_square(rotated, box, 0.1, 0.05, np.radians(degrees))
    assert np.abs(np.asarray(leveled, int) - crop_square(face, box, 0.1, 0.05)).mean() < 4


@pytest.mark.parametrize("misspelling", ["calm.", "\uff43alm", "ca\u200blm"])
def test_misspelled_label_is_rejected(misspelling, tmp_path):
    (tmp_path / "a.png").touch(), (tmp_path / "b.png").touch()
    (tmp_path / "m.csv").write_text(f"path,label\na.png,calm\0\nb.png,{misspelling}", "utf-8")
    with pytest.raises(MienError, match="is spelt 'calm' in an earlier row"):
        read_manifest(tmp_path)


def test_seconds_accept_scientific_notation():
    assert parse_seconds("1.25E+02", "") == 125
