"""The focal module with a small backbone, whose random weights are read from a local file."""

import json
import shutil
import signal
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import (
    ALLOW_FAULTS,
    assert_same_weights,
    read_curve,
    read_predictions,
    read_results,
    read_uncalibrated,
    read_weights,
    run_mien,
    start_command,
    wait_for_exit,
)
from PIL import Image

from mien.data import synthetic
from mien.errors import MienError
from mien.io.images import Preprocessing
from mien.models import backbones
from mien.models.architectures.pretrained import PretrainedNetwork
from mien.serialization.config_file import find_config, read_config
from mien.serialization.model import Model

BACKBONE = "test_resnet"


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.pth"
    torch.manual_seed(0)
    torch.save(timm.create_model(BACKBONE, zero_init_last=False).state_dict(), path)
    return path


@pytest.fixture(scope="module")
def artphoto(tmp_path_factory):
    return synthetic.write_artphoto(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def create_arguments(artphoto, weights_path):
    def create_command(run, *options, command="fit", config="focal/resnet50"):
        model = ("--model.backbone", BACKBONE, "--model.weights", weights_path, "--model.lr", 0.05)
        data = ("--data.root", artphoto, "--data.size", 32, "--data.batch_size", 16)
        trainer = ("--trainer.max_epochs", 3, "--trainer.accelerator", "cpu")
        return [command, "--config", config, *model, *data, *trainer, "--run_dir", run, *options]

    return create_command


@pytest.fixture
def fit(create_arguments):
    def run_training(run, *options, **kwargs):
        run_mien(*create_arguments(run, *options, **kwargs))
        return run

    return run_training


def load_image_batch(paths, size):
    images = [
        Image.open(path).convert("RGB").resize((size, size), Image.BILINEAR) for path in paths
    ]
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2).float()


def normalize_for_imagenet(images):
    return torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(
        images / 255
    )


def test_frozen_backbone_learns_and_checkpoint_accepts_images(
    fit, artphoto, weights_path, tmp_path
):
    options = ("--model.standardise", "true", "--model.test_view", "mirror")
    run = fit(tmp_path / "run", *options, "--trainer.max_epochs", 20)
    run_mien("test", "--ckpt_path", run)
    assert read_results(run)["test"]["accuracy"] > 0.7  # chance level is 1/8
    rows, probabilities = read_predictions(run, "test")
    images = load_image_batch([artphoto / row["id"] for row in rows], 32)
    model = Model.load(shutil.copy(run / "best.ckpt", tmp_path / "standalone.ckpt"))
    with torch.no_grad():
        actual = model.predict_probabilities(images, torch.empty(len(rows), 0))
    np.testing.assert_allclose(actual, probabilities, atol=1e-3)
    [stored] = model.network.get_frozen_weights().values()
    initial_weights = torch.load(weights_path)
    assert all(torch.equal(value, initial_weights[name]) for name, value in stored.items())


def test_images_are_encoded_once_across_epochs_folds_and_variants(
    fit, weights_path, tmp_path, monkeypatch
):
    image_counts, encode_images = [], backbones.Backbone.encode_images

    def count_and_encode(backbone, images):
        image_counts.append(len(images) * images.any())  # excludes all-zero probe inputs
        return encode_images(backbone, images)

    monkeypatch.setenv("MIEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backbones.Backbone, "encode_images", count_and_encode)
    runs = [
        fit(tmp_path / gamma, "--folds", 2, "--model.gamma", gamma, command="crossval")
        for gamma in "02"
    ]
    assert sum(image_counts) == 96
    file_sizes = {
        name: (runs[0] / name).stat().st_size
        for name in ("best.ckpt", "fold_0/best.ckpt", "fold_0/last.ckpt")
    }
    pooled_size = file_sizes.pop("best.ckpt")
    assert max(file_sizes.values()) < pooled_size / 10
    assert pooled_size < 1.1 * weights_path.stat().st_size


def test_training_on_cached_features_matches_training_on_images(fit, tmp_path):
    fp32_options = ("--trainer.precision", "32-true")
    cached = fit(tmp_path / "cached", *fp32_options)
    identity_transform = ("--data.transforms", "[{HorizontalFlip: {p: 0}}]")
    assert_same_weights(
        fit(tmp_path / "direct", *fp32_options, *identity_transform) / "best.ckpt",
        cached / "best.ckpt",
        1e-5,
    )
    flipped = fit(tmp_path / "flipped", *fp32_options, "--data.warp.flip", "true")
    assert read_curve(flipped, "train_loss") != read_curve(cached, "train_loss")


def test_killed_run_validates_and_resumes_gamma_schedule(create_arguments, fit, tmp_path):
    schedule = {
        "class_path": "mien.callbacks.gamma_schedule.GammaSchedule",
        "init_args": {"every": 1},
    }
    kill_callback = {"class_path": "faults.CorruptHead", "init_args": {"epochs": []}}
    options = ("--trainer.callbacks", json.dumps([schedule, kill_callback]))
    options += ("--model.standardise", "true", "--trainer.precision", "32-true")
    run = tmp_path / "run"
    wait_for_exit(
        start_command(*create_arguments(run, *options), env={"KILL_AT": f"2,{signal.SIGKILL:d}"}),
        -signal.SIGKILL,
    )
    run_mien("validate", "--ckpt_path", run)
    with pytest.raises(MienError, match="frozen backbone or detector is in another file"):
        Model.load(shutil.copy(run / "last.ckpt", tmp_path / "last.ckpt"))
    run_mien("fit", "--resume", run, *ALLOW_FAULTS)
    assert read_curve(run, "gamma") == pytest.approx([0.32, 0.64, 0.96])
    assert not (run / "frozen.ckpt").exists()
    uninterrupted = fit(tmp_path / "uninterrupted", *options)
    assert_same_weights(run / "best.ckpt", uninterrupted / "best.ckpt", 1e-6)
    wait_for_exit(
        start_command(*create_arguments(tmp_path / "ddp", *options, "--trainer.devices", 2))
    )
    assert_same_weights(tmp_path / "ddp/best.ckpt", uninterrupted / "best.ckpt", 1e-5)
    run_mien("fit", "--resume", run, "--trainer.max_epochs", 4, *ALLOW_FAULTS)
    assert read_curve(run, "gamma")[-1] == pytest.approx(1.28)


def test_finetuned_backbone_transfers_as_frozen_backbone(fit, weights_path, tmp_path, caplog):
    source_options = ("--config", "focal/fi", "--data.root", synthetic.write_fi(tmp_path / "fi"))
    source = fit(tmp_path / "source", *source_options, "--model.finetune", "true")
    source_weights = read_weights(source / "best.ckpt")
    assert not torch.equal(
        source_weights["network.body.conv1.0.weight"], torch.load(weights_path)["conv1.0.weight"]
    )
    options = ("--init_from", source, "--model.lr", 1e-12, "--model.weights", "null")
    target_root = synthetic.write_artphoto(tmp_path / "artphoto", synthetic.MIKELS_CLASSES[1:])
    run = fit(tmp_path / "run", *options, "--data.root", target_root, config="focal/fi_to_artphoto")
    network = Model.load(run / "best.ckpt").network
    for name, value in network.backbone.weights.items():
        assert torch.equal(value, source_weights[f"network.body.{name}"])
    torch.testing.assert_close(network.head.weight, source_weights["network.head.weight"][1:])
    with pytest.raises(MienError, match="its backbone is test_resnet, not alexnet"):
        fit(tmp_path / "x", *options, "--model.backbone", "alexnet")


def test_standardization_and_prompts_preserve_transferred_class_logits(weights_path):
    backbone = backbones.create_backbone(BACKBONE, str(weights_path))
    network = PretrainedNetwork.from_backbone(backbone, 3, Preprocessing(32, False), finetune=False)
    features = 5 + 3 * torch.randn(40, backbone.measure_width(32))
    prior = torch.randn_like(network.prior)
    before = network(None, features)
    network.fit_standardization(features, prior, torch.tensor([True, True, False]))
    after = network(None, features)
    torch.testing.assert_close(after[:, :2], before[:, :2], atol=1e-4, rtol=0)
    similarity = (features - features.mean(dim=0)) @ (prior - prior.mean(dim=0)).T
    torch.testing.assert_close(after[:, 2], similarity[:, 2] / similarity.std(), atol=1e-4, rtol=0)


def test_crossval_resume_rejects_changed_initial_weights(fit, weights_path, tmp_path):
    options = ("--folds", 2, "--model.weights", shutil.copy(weights_path, tmp_path))
    for _ in range(2):
        fit(tmp_path / "run", *options, command="crossval")
    torch.save(timm.create_model(BACKBONE).state_dict(), options[-1])
    with pytest.raises(MienError, match="started from other weights"):
        fit(tmp_path / "run", *options, command="crossval")


@pytest.mark.parametrize("overlay", ["fi", "iaps", "fi_to_artphoto", "fi_to_iaps"])
def test_dataset_config_does_not_override_model_options(overlay):
    for name in ("alexnet", "clip"):
        model_path, overlay_path = find_config(f"focal/{name}"), find_config(f"focal/{overlay}")
        actual = read_config(model_path, overlay_path)["model"] | {"keep": "last"}
        assert actual == read_config(model_path)["model"]


def test_alexnet_matches_torchvision(artphoto, tmp_path, monkeypatch):
    reference = torchvision.models.alexnet().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (path := tmp_path / "hub/checkpoints/alexnet-owt-7be5be79.pth").parent.mkdir(parents=True)
    torch.save(reference.state_dict(), path)
    images = load_image_batch(sorted(artphoto.glob("*.jpg"))[:2], 227)
    for weights_option in (None, str(path)):  # torchvision's cache, then an explicit path
        backbone = backbones.create_backbone("alexnet", weights_option)
        actual = reference.classifier[-1](backbone.encode_images(images))
        torch.testing.assert_close(actual, reference(normalize_for_imagenet(images)))
        assert backbone.measure_width(227) == 4096
    path.unlink()
    backbones._load_backbone.cache_clear()


@pytest.mark.parametrize("name", ["alexnet", "resnet18"])
def test_failed_download_raises_before_run_directory_is_created(fit, tmp_path, monkeypatch, name):
    def raise_url_error(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", raise_url_error)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", raise_url_error)
    with pytest.raises(MienError, match=f"weights of {name} could not be downloaded .*no route"):
        fit(tmp_path / "run", "--model.backbone", name, "--model.weights", "null")
    assert not (tmp_path / "run").exists()


def test_truncated_cached_weights_error_names_path(fit, weights_path, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name = Path(torchvision.models.AlexNet_Weights.IMAGENET1K_V1.url).name
    (cached := tmp_path / "hub/checkpoints" / name).parent.mkdir(parents=True)
    cached.write_bytes(weights_path.read_bytes()[:5000])
    with pytest.raises(MienError, match=f"^{cached}: cannot load these cached weights"):
        fit(tmp_path / "run", "--model.backbone", "alexnet", "--model.weights", "null")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224"),
        ("vit_large_patch14_clip_336.openai", "vit_large_patch14_clip_quickgelu_336"),
        ("vit_base_patch16_clip_224.metaclip_400m", "vit_base_patch16_clip_quickgelu_224"),
        ("vit_base_patch16_clip_quickgelu_224.openai", "vit_base_patch16_clip_quickgelu_224"),
        ("vit_base_patch16_clip_224.openai_ft_in1k", "vit_base_patch16_clip_224"),
        ("vit_base_patch32_clip_224.laion2b", "vit_base_patch32_clip_224"),
    ],
)
def test_clip_weights_select_their_training_activation(name, expected, monkeypatch):
    monkeypatch.setattr(backbones, "_download_weights", lambda _: {})
    monkeypatch.setattr(backbones, "_load_backbone", backbones._load_backbone.__wrapped__)
    assert backbones.create_backbone(name, None).architecture == expected


def test_mismatched_weights_and_unknown_backbones_are_rejected(fit, weights_path, tmp_path):
    partial = {
        name: value for name, value in torch.load(weights_path).items() if "layer4" not in name
    }
    extended = torch.load(weights_path) | {"layer4.1.conv1.weight": torch.zeros(1)}
    cases = [
        (partial, "missing key layer4"),
        (extended, "unexpected key layer4.1"),
        ({"x": tmp_path}, "not a state dict"),
    ]
    for content, message in cases:
        torch.save(content, tmp_path / "bad.pth")
        with pytest.raises(MienError, match=rf"bad\.pth: .*{message}"):
            fit(tmp_path / "run", "--model.weights", tmp_path / "bad.pth")
    for name in ("resnet5000", "test_resnet.nope", "local-dir:/tmp"):
        with pytest.raises(MienError, match="neither alexnet nor a timm model"):
            fit(tmp_path / "run", "--model.backbone", name)


def test_checkpoint_cannot_name_timm_source_prefix(fit, tmp_path):
    path = fit(tmp_path / "run") / "best.ckpt"
    checkpoint = torch.load(path)
    checkpoint["arguments"]["architecture"] = f"local-dir:{tmp_path}"
    torch.save(checkpoint, path)
    with pytest.raises(MienError, match="timm has no model called"):
        run_mien("test", "--ckpt_path", path)


def test_frozen_and_finetuned_models_form_one_ensemble(fit, tmp_path):
    members = [fit(tmp_path / flag, "--model.finetune", flag) for flag in ("false", "true")]
    run_mien("ensemble", *members, "--run_dir", tmp_path / "ensemble")
    for run in (*members, tmp_path / "ensemble"):
        run_mien("test", "--ckpt_path", run)
    mean = np.mean([read_uncalibrated(member, "test") for member in members], axis=0)
    np.testing.assert_allclose(read_uncalibrated(tmp_path / "ensemble", "test"), mean, atol=1e-4)
