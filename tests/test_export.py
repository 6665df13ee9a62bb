"""Exported models match their checkpoints, run without torch, and read no external files."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import read_results, run_mien, start_interpreter, wait_for_exit

from mien import Predictor
from mien.data.leakage import TrainingRecord
from mien.data.synthetic import draw_face
from mien.detection.cropping import FaceCropper
from mien.errors import MienError
from mien.features.descriptors import EMBEDDING_SIZE
from mien.inference.loading import load_backend, load_face_detector
from mien.io.images import Preprocessing, read_image
from mien.models.architectures.dbn import Dbn
from mien.models.architectures.ensemble import Ensemble
from mien.models.architectures.googlenet import GoogLeNet
from mien.models.architectures.pretrained import PretrainedNetwork
from mien.models.architectures.smtcnn import Smtcnn
from mien.models.architectures.stc_nlstm import StcNlstm, apply_adaptive_max_pool
from mien.models.backbones import Backbone, create_encoder
from mien.models.registry import BUILTIN_NETWORKS
from mien.ops.boxes import compute_iou
from mien.pretrained import BUNDLED_MODELS, DEFAULT_MODEL
from mien.serialization.metadata import ModelMetadata
from mien.serialization.model import Model, load_detector
from mien.serialization.onnx_file import compute_checksum
from mien.tasks import CLASSIFICATION

STORED_MODELS = Path(__file__).with_name("stored_models")
STORED_PROBABILITIES = json.loads((STORED_MODELS / "answers.json").read_text())


def create_pattern(height, width, channels):
    """Return the input of the stored probabilities. Integer arithmetic makes it reproducible."""
    y, x, k = np.mgrid[:height, :width, :channels]
    checkerboard = ((x + y // width) // 5 + y % width // 7) % 2
    return (checkerboard * 150 + (x * y + k * 31) % 83).astype(np.uint8)


def save_model(path, network, preprocessing, classes="abc", cropper=None, scenes=False):
    metadata = ModelMetadata(CLASSIFICATION.name, list(classes), preprocessing, scenes=scenes)
    record = TrainingRecord(np.zeros(0, np.int64), np.zeros((0, EMBEDDING_SIZE), np.int8), {}, [])
    Model(network.eval(), metadata, record).replace_cropper(cropper).save(path)
    return path


def export_model(checkpoint, directory):
    run_mien("export", checkpoint, "--output", directory / "model.onnx")
    return directory / "model.onnx"


def assert_export_matches_checkpoint(checkpoint, onnx_path):
    model, exported = Model.load(checkpoint), load_backend(onnx_path)
    pixels = np.stack(
        [model.metadata.preprocessing(draw_face(subject, "fear", size=96)) for subject in range(3)]
    )
    with torch.no_grad():
        features = torch.tensor(np.array(model.network.compute_features(pixels))).float()
        expected = model.predict_from_pixels(torch.tensor(pixels), features)
    np.testing.assert_allclose(exported.run_batch(list(pixels)), expected, atol=1e-3)


@pytest.mark.parametrize("name", STORED_PROBABILITIES)
def test_stored_model_and_its_export_reproduce_stored_probabilities(name, tmp_path):
    paths = [STORED_MODELS / name]
    if name.endswith(".ckpt"):
        paths.append(export_model(STORED_MODELS / name, tmp_path))
    for model in map(load_backend, paths):
        actual = model.run_batch([create_pattern(*model.metadata.preprocessing.shape)])[0]
        np.testing.assert_allclose(actual, STORED_PROBABILITIES[name], atol=1e-3)


def test_export_tests_cover_every_builtin_network():
    tested_directly = {"cnn_sift", "pretrained", "googlenet", "residual", "smtcnn", "dense"}
    names = (name for name in STORED_PROBABILITIES if not name.startswith(("export", "residual")))
    stored = {Path(name).stem for name in names}
    assert tested_directly | stored == BUILTIN_NETWORKS.keys()


def test_exported_sift_ensemble_runs_without_torch(trained_runs, tmp_path):
    members = trained_runs / "cnn", trained_runs / "cnn_sift"
    run_mien("ensemble", *members, "--run_dir", tmp_path / "ensemble")
    onnx_path = export_model(tmp_path / "ensemble", tmp_path)
    assert_export_matches_checkpoint(tmp_path / "ensemble/best.ckpt", onnx_path)
    assert str(Path(__file__).parents[1]).encode() not in onnx_path.read_bytes()
    draw_face(0, "fear").save(tmp_path / "face.png")
    script = (
        "import sys; from mien.cli.main import run_command;"
        "run_command(['predict', 'face.png']);"
        "run_command(['predict', 'face.png', '--model', 'model.onnx', '--detector', 'none']);"
        "assert not {'torch', 'pytorch_lightning'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_exported_ensemble_stores_frozen_backbone_once(tmp_path):
    weights = create_encoder("test_resnet").state_dict()
    backbone = Backbone("test_resnet", [0.5] * 3, [0.2] * 3, weights)
    preprocessing = Preprocessing(32, False)
    members = [
        PretrainedNetwork.from_backbone(backbone, 3, preprocessing, finetune=False)
        for _ in range(3)
    ]
    members[0].test_view = "mirror"
    checkpoint = save_model(tmp_path / "a.ckpt", Ensemble(members), preprocessing, scenes=True)
    onnx_path = export_model(checkpoint, tmp_path)
    assert_export_matches_checkpoint(checkpoint, onnx_path)
    assert onnx_path.stat().st_size < 1.5 * sum(value.nbytes for value in weights.values())
    faces = Predictor(onnx_path).predict(np.zeros((5, 9, 3), np.uint8))["faces"]
    assert faces[0]["box"] == [0, 0, 9, 5]


def test_export_keeps_embedded_detector_and_special_class_names(tmp_path):
    preprocessing = Preprocessing(64, True)
    cascade = Smtcnn(1, Preprocessing(96, False), smallest=30).eval()
    cascade.gate.fill_(0)
    cropper, classes = FaceCropper(cascade, 0.3), ["location", "é", "=1"]
    checkpoint = save_model(
        tmp_path / "a.ckpt", GoogLeNet(3, preprocessing), preprocessing, classes, cropper
    )
    exported = load_backend(onnx_path := export_model(checkpoint, tmp_path))
    assert_export_matches_checkpoint(checkpoint, onnx_path)
    assert (exported.metadata.classes, exported.metadata.margin) == (classes, 0.3)
    for size in ((90, 70), (31, 200), (30, 30), (5, 5)):
        image = draw_face(1, "fear", size=200).resize(size)
        np.testing.assert_allclose(
            exported.detector.detect(image, 0), cascade.detect(image, 0), atol=0.01
        )


def test_stc_nlstm_exports_with_indivisible_feature_map_size(tmp_path):
    for map_size, output_size in product(range(1, 8), (1, 2, 4)):
        maps = torch.rand(2, 3, map_size, map_size)
        assert torch.equal(
            apply_adaptive_max_pool(maps, output_size),
            torch.nn.AdaptiveMaxPool2d(output_size)(maps),
        )
    preprocessing = Preprocessing(22, True, frames=3)
    checkpoint = save_model(
        tmp_path / "a.ckpt", StcNlstm(3, preprocessing, widths=[2, 2], hidden=4), preprocessing
    )
    exported, reference = map(load_backend, (export_model(checkpoint, tmp_path), checkpoint))
    clip = create_pattern(*preprocessing.shape)
    np.testing.assert_allclose(exported.run_batch([clip]), reference.run_batch([clip]), atol=1e-3)


def test_exported_detector_matches_checkpoint(detector, tmp_path):
    exported = load_face_detector(export_model(detector, tmp_path))
    image = draw_face(1, "fear", size=150)
    expected = load_detector(detector / "best.ckpt").detect(image, 0.05)
    np.testing.assert_allclose(exported.detect(image, 0.05), expected, atol=0.01)
    with pytest.raises(MienError, match="already exists"):
        export_model(detector, tmp_path)


def test_bundled_onnx_files_match_bundled_checkpoints():
    assert_export_matches_checkpoint(BUNDLED_MODELS["ferplus"], "ferplus")
    # The other two are int8, so they match only approximately.
    image = read_image(Path(__file__).parents[1] / "docs/astronaut.jpg")
    [expected] = load_detector(BUNDLED_MODELS["faces"]).detect(image)
    np.testing.assert_allclose(load_face_detector("faces").detect(image), [expected], rtol=0.05)
    backend, model = load_backend(DEFAULT_MODEL), Model.load(BUNDLED_MODELS[DEFAULT_MODEL])
    pixels = backend.metadata.preprocessing(image.crop(expected[:4].tolist()))
    probabilities = model.predict_from_pixels(torch.tensor(pixels[None])).detach()
    np.testing.assert_allclose(backend.run_batch([pixels]), probabilities, atol=0.05)


def test_int8_export_reports_its_validation_scores(trained_runs, tmp_path, capsys):
    run, onnx_path = trained_runs / "cnn_sift", tmp_path / "int8.onnx"
    run_mien("export", run, "--int8", "--output", onnx_path)
    fp32, int8 = map(
        float, re.search(r"accuracy: (\S+) and (\S+)", capsys.readouterr().out).groups()
    )
    assert fp32 == pytest.approx(read_results(run)["val"]["accuracy"], abs=1e-4)
    assert int8 == pytest.approx(fp32, abs=0.06)
    assert any(tensor.data_type == tensor.INT8 for tensor in onnx.load(onnx_path).graph.initializer)
    assert b"/mien/" not in onnx_path.read_bytes()
    expected, actual = (
        Predictor(model, "none").predict(draw_face(0, "fear"))["faces"][0]["probabilities"]
        for model in (run, onnx_path)
    )
    assert actual == pytest.approx(expected, abs=0.1)


def test_int8_detector_finds_the_same_boxes(detector, boxed_pigs, tmp_path):
    run_mien("export", detector, "--int8", "--output", tmp_path / "int8.onnx")
    expected, actual = (
        load_face_detector(name).detect(read_image(boxed_pigs / "pen_001.jpg"))
        for name in (detector, tmp_path / "int8.onnx")
    )
    assert len(actual) == 2 and compute_iou(expected, actual).max(axis=1).min() > 0.85


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_result_does_not_depend_on_its_batch(device):
    """Without a GPU, the batching for `cuda` runs on the CPU."""
    backend = load_backend(DEFAULT_MODEL, device if torch.cuda.is_available() else "cpu")
    backend = replace(backend, device=device)
    samples = list(np.random.default_rng(0).integers(0, 256, (35, 48, 48, 1), np.uint8))
    expected = [backend.run_batch([samples[index]])[0] for index in (0, 7, 34)]
    np.testing.assert_array_equal(np.array(backend.run_batch(samples))[[0, 7, 34]], expected)


def flip_bit(content):
    return content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]


def remove_metadata(content):
    model = onnx.load_from_string(content)
    del model.metadata_props[:]
    return model.SerializeToString()


def add_external_reference(content):
    model = onnx.load_from_string(content)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "secret.bin")
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def create_metadata_modifier(**changes):
    def apply_changes(content):
        model = onnx.load_from_string(content)
        entry, checksum = model.metadata_props[0], model.metadata_props[-1].value
        entry.value = json.dumps(json.loads(entry.value) | changes)
        content = model.SerializeToString()
        return content.replace(checksum.encode(), compute_checksum(content, checksum).encode())

    return apply_changes


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: content[:9000], "damaged, truncated"),
        (lambda content: b"", "damaged, truncated"),
        (flip_bit, "damaged"),
        (remove_metadata, "not one that `mien export` wrote"),
        (add_external_reference, "refers to other files"),
        (create_metadata_modifier(format=99), "needs a newer mien"),
        (create_metadata_modifier(preprocessing={"size": 10**6, "grey": True}), "damaged"),
        (
            create_metadata_modifier(preprocessing={"size": 32, "grey": True}),
            "but its metadata expects",
        ),
        (create_metadata_modifier(classes=["a"]), "but its metadata expects"),
        (create_metadata_modifier(features=[{"kind": "os.system", "length": 1}]), "damaged"),
    ],
)
def test_invalid_onnx_file_error_names_path_and_cause(corrupt_content, message, tmp_path):
    (onnx_path := tmp_path / "m.onnx").write_bytes(
        corrupt_content(BUNDLED_MODELS["ferplus"].with_suffix(".onnx").read_bytes())
    )
    with pytest.raises(MienError, match=f"m.onnx: .*{message}"):
        Predictor(onnx_path)


def test_smtcnn_exports_from_a_process_that_has_not_imported_torchvision(tmp_path):
    preprocessing, network = Preprocessing(32, True), Dbn(3, Preprocessing(32, True), widths=[4])
    cropper = FaceCropper(Smtcnn(1, Preprocessing(96, False), smallest=30).eval(), 0.1)
    checkpoint = save_model(tmp_path / "model.ckpt", network, preprocessing, cropper=cropper)
    wait_for_exit(start_interpreter("export", checkpoint, "--output", tmp_path / "model.onnx"))
    assert load_backend(tmp_path / "model.onnx").detector
