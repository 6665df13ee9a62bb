"""COCO and YOLO exports give the same boxes as Pascal VOC, and `audit` describes them."""

import json

import numpy as np
import pytest
from helpers import run_mien
from PIL import Image

from mien import MienError
from mien.data.readers.boxes import read_boxes

EXPECTED_BOXES = [[20, 10, 60, 40, 0]]  # in an image of 200x100 pixels
YOLO_LINE = "1 0.2 0.25 0.2 0.3"


def format_coco(file_name, bbox=(20, 10, 40, 30), first_id=1, **fields):
    image = {"id": first_id, "file_name": file_name, "width": 200, "height": 100}
    annotation = {"id": 1, "image_id": first_id, "category_id": first_id, "bbox": bbox, **fields}
    categories = [{"id": first_id, "name": "head"}, {"id": 7, "name": "unused"}]
    return json.dumps({"images": [image], "annotations": [annotation], "categories": categories})


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.effect_noise((200, 100), 60).save(root / name)
        else:
            (root / name).write_text(text, "utf-8", newline="")
    return root


EXPORTS = {
    "cvat-coco": {
        "annotations/instances_Train.json": format_coco("a.jpg", iscrowd=0),
        "annotations/instances_Test.json": format_coco("a.jpg"),
        "images/Train/a.jpg": None,
        "images/Test/a.jpg": None,
    },
    "label-studio-coco": {
        "result.json": format_coco("..\\..\\media\\upload\\1\\9f-a%20b.jpg", first_id=0, ignore=0),
        "images/9f-a b.jpg": None,
    },
    "roboflow-coco": {
        "train/_annotations.coco.json": format_coco("a.jpg", ["20", "10", "40.0", "30"]),
        "test/_annotations.coco.json": "\ufeff" + format_coco("a.jpg"),
        "train/a.jpg": None,
        "test/a.jpg": None,
    },
    "cvat-yolo": {
        "obj.names": "tail\nhead\n",
        "train.txt": "data/obj_train_data/a.jpg\n",
        "obj_train_data/a.txt": f"{YOLO_LINE}\r\n0 0.5 0.5 0.1 0.1\r\n",
        "obj_train_data/a.jpg": None,
    },
    "label-studio-yolo": {
        "classes.txt": "\ufefftail\nhead",
        "notes.json": '{"categories": []}',
        "labels/a.txt": YOLO_LINE,
        "images/a.jpg": None,
        "images/unannotated.jpg": None,
    },
    "roboflow-yolo": {
        "data.yaml": "nc: 2\nnames: ['tail', 'head']",
        "README.roboflow.txt": "text",
        "train/labels/a.txt": "1 0.1 0.1 0.3 0.1 0.3 0.4 0.1 0.4",
        "test/labels/a.txt": YOLO_LINE,
        "train/images/a.jpg": None,
        "test/images/a.jpg": None,
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_the_expected_boxes_and_splits(name, tmp_path):
    samples = read_boxes(write_files(tmp_path, EXPORTS[name]), ["head"]).samples
    for sample in samples:
        np.testing.assert_allclose(sample.boxes, EXPECTED_BOXES, atol=1e-4)
        assert not sample.is_model_labelled
    expected_splits = {"cvat-yolo": ["train"], "label-studio-coco": [""], "label-studio-yolo": [""]}
    assert [sample.split for sample in samples] == expected_splits.get(name, ["test", "train"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": format_coco("b.jpg")}, "its image b.jpg is missing"),
        ({"a.json": format_coco("a.jpg")[:-9]}, "a.json: not a valid COCO file"),
        ({"a.json": format_coco("a.jpg", [1, 2, 3])}, "a.json: not a valid COCO file"),
        ({"a.json": format_coco("a.jpg", [300, 0, 9, 9])}, "lies outside a.jpg"),
        ({"a.json": format_coco("a.jpg"), "b.json": format_coco("a.jpg")}, "a.jpg too"),
        ({"a.txt": "0 20 10 60 40"}, "a.txt, line 1: expected a class index"),
        ({"a.txt": "a caption"}, "a.txt, line 1: expected a class index"),
        ({"notes.txt": "text"}, "contains no boxes"),
    ],
)
def test_invalid_annotation_names_its_file(files, message, tmp_path):
    with pytest.raises(MienError, match=message):
        read_boxes(write_files(tmp_path, {"a.jpg": None, **files}))


def test_yolo_lists_and_frame_names_give_splits_and_recordings(tmp_path):
    names = {split: f"0a1b2c3d-{split}cam_00h01m02-500s" for split in ("test", "train", "val")}
    files = {f"{split}.txt": f"./images/{name}.jpg\n" for split, name in names.items()}
    files |= {f"images/{name}.jpg": None for name in names.values()}
    files |= {f"labels/{name}.txt": f"{YOLO_LINE} 0.9" for name in names.values()}
    samples = read_boxes(write_files(tmp_path, files)).samples
    assert [(s.split, s.group) for s in samples] == [(split, f"{split}cam") for split in names]
    assert all(sample.is_model_labelled for sample in samples)


def test_audit_counts_boxes_that_downscaling_makes_too_small(tmp_path, capsys):
    files = {f"{name}.jpg": None for name in "abc"}
    files |= {"a.txt": "0 .5 .5 .15 .3\n0 .2 .5 .3 .6", "b.txt": "0 .5 .5 .05 .1", "c.txt": ""}
    options = "-c", "demo/detector", "--data.root", write_files(tmp_path, files)
    run_mien("audit", *options, "--data.size=100", "--data.smallest=20", "--json")
    boxes = json.loads(capsys.readouterr().out)["boxes"]
    assert (boxes["n"], boxes["empty_images"], boxes["most_per_image"]) == (3, 1, 2)
    assert (boxes["sizes"], boxes["scaled_sizes"]) == ([10, 30, 60], [5, 15, 30])
    assert (boxes["too_small_images"], boxes["sufficient_size"]) == (["a.jpg", "b.jpg"], 134)
    run_mien("audit", *options)
    assert "3 boxes, at most 2 in an image" in capsys.readouterr().out
