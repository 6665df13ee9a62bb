"""By default, `predict` applies the framing of the model's training images."""

import numpy as np
import pytest
import torch
from helpers import read_predictions, run_fit, run_mien
from PIL import Image

from mien import Predictor
from mien.data import synthetic


def paste_on_canvas(face, size=(200, 160)):
    canvas = Image.new("L", size, face.getpixel((0, 0)))
    canvas.paste(face, (70, 40))
    return canvas


def train_and_test(faces, run, *options):
    run_mien("test", "--ckpt_path", run_fit(faces, run, "--data.dataset", "folder", *options))
    return run


def assert_predict_matches_test_command(model, run, root):
    rows, expected = read_predictions(run, "test")
    records = Predictor(model).stream(*(root / row["id"] for row in rows))
    faces = [face for record in records for face in record["faces"]]
    actual = [list(face["probabilities"].values()) for face in faces]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_model_trained_on_uncropped_images_predicts_without_cropping(faces, tmp_path):
    for path in faces.glob("*/*.png"):
        paste_on_canvas(Image.open(path)).save(path)
    run = train_and_test(faces, tmp_path / "run", "--trainer.max_epochs", 1)
    run_mien("export", run, "--output", tmp_path / "model.onnx")
    for model in (run, tmp_path / "model.onnx"):
        assert_predict_matches_test_command(model, run, faces)

    checkpoint = torch.load(run / "best.ckpt")
    del checkpoint["framing"]
    torch.save(checkpoint | {"format": 3}, run / "best.ckpt")
    assert_predict_matches_test_command(run, run, faces)


def test_model_trained_on_face_crops_crops_only_uncropped_input(faces, tmp_path):
    assert_predict_matches_test_command(run := train_and_test(faces, tmp_path / "run"), run, faces)
    image = paste_on_canvas(synthetic.draw_face(0, "happiness", size=64))
    [face] = Predictor(run).predict(image)["faces"]
    assert face["box"] == pytest.approx([70, 40, 134, 104], abs=12)
    assert Predictor(run).predict(Image.new("L", (200, 160)))["faces"] == []
