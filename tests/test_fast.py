"""The small residual network and its optimizer."""

import copy
import json
import shutil

import pytest
import torch
from helpers import (
    assert_same_weights,
    create_fit_arguments,
    read_curve,
    read_results,
    read_weights,
    run_fit,
    run_mien,
    start_command,
    wait_for_exit,
)
from torch.utils.flop_counter import FlopCounterMode

from mien.data import synthetic
from mien.data.augmentation import Warp
from mien.errors import MienError
from mien.io.images import Preprocessing
from mien.lightning_modules import Fast
from mien.models.losses.temporal_ensemble import TemporalEnsemble
from mien.models.optimizers import Muon, orthogonalize_matrix
from mien.pretrained import BUNDLED_MODELS
from mien.serialization.config_file import find_config, read_config
from mien.serialization.model import Model
from mien.training.config_parser import ConfigParser

SMALL_OPTIONS = ("--model.stem", 8, "--model.widths", "[8, 16, 16]", "--data.batch_size", 32)


def count_multiply_adds(module, size):
    network = module.create_network(7, Preprocessing(size, grey=True)).eval()
    with FlopCounterMode(display=False) as counter:
        network(torch.rand(1, 1, size, size), torch.empty(1, 0))
    return counter.get_total_flops() / 2


def test_coarse_layout_takes_64_million_multiply_adds():
    # The stem, six times the cost of a stage's first convolution, and the head
    assert count_multiply_adds(Fast(), 48) == 24**2 * 16 * 32 + 6 * 24**2 * 9 * 32 * 64 + 256 * 7


@pytest.mark.parametrize(
    ("name", "expected"), [("quick", "4.4e+13"), ("best", "8.2e+14"), ("long", "1.6e+15")]
)
def test_configs_take_documented_multiply_add_counts(name, expected):
    path = find_config(f"fast/{name}")
    parser = ConfigParser(read_config(path), path, [])
    pass_count = 3 * 28_709 * parser.config.trainer.max_epochs
    total = pass_count * count_multiply_adds(parser.model, parser.config.data.size)
    assert f"{total:.1e}" == expected


def test_orthogonalization_keeps_singular_vectors_and_equalizes_values():
    matrix = torch.randn(8, 72) * torch.logspace(0, -1, 8)[:, None]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    projected = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(projected, projected.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < projected.diag().min() < projected.diag().max() < 1.25


def test_muon_steps_match_torch_muon_and_adam():
    parameters = [torch.randn(4, 5, 3, 3, requires_grad=True), torch.randn(6, requires_grad=True)]
    reference_parameters = [
        p.detach().clone().reshape(len(p), -1).requires_grad_() for p in parameters
    ]
    initial_parameters = copy.deepcopy(parameters)
    muon = Muon(parameters[:1], parameters[1:], 0.1, 0.01, 0.9, 0.05)
    reference_optimizers = (
        torch.optim.Muon(reference_parameters[:1], 0.1, weight_decay=0.05, momentum=0.9),
        torch.optim.Adam(reference_parameters[1:], 0.01, betas=(0.9, 0.99)),
    )
    for _ in range(3):
        for parameter, reference in zip(parameters, reference_parameters, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.reshape(reference.shape)
        for optimizer in (muon, *reference_optimizers):
            optimizer.step()
    assert (parameters[0] - initial_parameters[0]).abs().max() > 0.05
    # torch.optim.Muon orthogonalizes in bf16, hence the tolerance.
    torch.testing.assert_close(
        parameters[0].flatten(1), reference_parameters[0], atol=0.005, rtol=0
    )
    torch.testing.assert_close(parameters[1], reference_parameters[1][:, 0])


def test_fast_module_learns_warms_up_and_resumes_exactly(fer, tmp_path):
    options = (*SMALL_OPTIONS, "--model.cooldown", 0, "--model.warmup", 10, "--trainer.max_epochs")
    uninterrupted = run_fit(fer, tmp_path / "uninterrupted", *options, 12, config="fast/quick")
    assert read_results(uninterrupted)["val"]["accuracy"] > 0.7
    learning_rates = read_curve(uninterrupted, "lr")
    assert learning_rates[0] == pytest.approx(learning_rates[1] / 2)  # 5 steps per epoch
    assert learning_rates[1] == learning_rates[-1]
    resumed = run_fit(fer, tmp_path / "resumed", *options, 1, config="fast/quick")
    run_mien("fit", "--resume", resumed, "--trainer.max_epochs", 12)
    assert_same_weights(uninterrupted / "best.ckpt", resumed / "best.ckpt")


def test_fine_layout_takes_149_million_multiply_adds():
    expected = 48**2 * 9 * 32 + 14 * 24**2 * 9 * 32 * 64 + 256 * 7
    assert count_multiply_adds(Fast(layout="fine"), 48) == expected


def test_erasing_fills_one_rectangle_in_given_fraction_of_images():
    images = torch.rand(2000, 1, 48, 48).round() * 255
    is_changed = (Warp(erase=0.3)(images, torch.rand(2000, 6)) - images).abs()[:, 0] > 1
    erased = is_changed[is_changed.flatten(1).any(dim=1)]
    assert len(erased) == pytest.approx(600, abs=60)
    rows, columns = erased.any(dim=2), erased.any(dim=1)
    assert torch.equal(erased, rows[:, :, None] & columns[:, None, :])
    assert rows.sum(dim=1).max() <= 24 and erased.any(dim=0).all()


def test_self_distillation_blends_targets():
    ensemble = TemporalEnsemble(torch.zeros(3, 2))
    indices, labels = torch.tensor([0, 2]), torch.eye(2)
    for probabilities in ([0.5, 0.5], [0.05, 0.95]):
        ensemble.update_predictions(indices[:1], torch.tensor([probabilities]).log())
        ensemble.finish_epoch(lambda sums: sums)
    # (0.16 * 0.5 + 0.2 * 0.05) / 0.36 = 0.25; sample 2 has no predictions yet
    torch.testing.assert_close(
        ensemble.blend_targets(indices, labels, 0.6), torch.tensor([[0.55, 0.45], [0, 1]])
    )


def test_self_distillation_resumes_exactly_and_aggregates_all_ranks(fer, tmp_path):
    options = (*SMALL_OPTIONS, "--trainer.max_epochs", 4, "--data.protocol", "paper")
    uninterrupted = run_fit(fer, tmp_path / "uninterrupted", *options, config="fast/best")
    baseline = run_fit(
        fer, tmp_path / "baseline", *options, "--model.distil", 0, config="fast/best"
    )
    assert read_curve(uninterrupted, "val_loss")[0] == read_curve(baseline, "val_loss")[0]
    assert read_curve(uninterrupted, "val_loss")[1] != read_curve(baseline, "val_loss")[1]
    early_stopping = {"class_path": "EarlyStopping", "init_args": {"monitor": "lr", "patience": 1}}
    # The learning rate increases during warm-up, so EarlyStopping triggers in the second epoch.
    callbacks = ("--trainer.callbacks", json.dumps([early_stopping]))
    resumed = run_fit(fer, tmp_path / "resumed", *options, *callbacks, config="fast/best")
    assert len(read_curve(resumed, "lr")) == 2
    run_mien("fit", "--resume", resumed, "--trainer.callbacks", "[]")
    assert_same_weights(uninterrupted / "best.ckpt", resumed / "best.ckpt")

    ddp_run = tmp_path / "ddp"
    arguments = create_fit_arguments(
        fer, ddp_run, *options, "--trainer.devices", 2, config="fast/best"
    )
    wait_for_exit(start_command(*arguments))
    sums = torch.load(ddp_run / "last.ckpt", weights_only=True)["memory"].sum(dim=1)
    torch.testing.assert_close(sums, (torch.arange(210) < 140) * (1 - 0.8**4))


def test_ferplus_is_small_calibrated_and_transfers_by_class_alias(tmp_path, monkeypatch):
    bundled = Model.load(BUNDLED_MODELS["ferplus"])
    assert BUNDLED_MODELS["ferplus"].stat().st_size < 7e6 and bundled.metadata.temperature != 1
    # A directory that has the bundled model's name but is not a run must not shadow it.
    faces = synthetic.write_class_directories(tmp_path / "ferplus", manifest=False)
    (faces / "happiness").rename(faces / "Happy")
    (faces / "sadness").rename(faces / "bored")
    monkeypatch.chdir(tmp_path)
    options = ("--model.lr", 1e-9, "--model.adam_lr", 1e-9, "--trainer.max_epochs", 1)
    run = run_fit(
        faces, tmp_path / "run", *options, "--data.ungrouped", "true", config="fast/finetune"
    )
    assert read_config(run / "config.yaml")["init_from"] == "ferplus"
    assert read_results(run)["classes"] == ["Happy", "bored", "surprise"]
    indices = [bundled.metadata.classes.index(name) for name in ("happiness", "surprise")]
    weight = read_weights(run / "best.ckpt")["network.head.weight"]
    torch.testing.assert_close(
        weight[[0, 2]], bundled.network.head.weight[indices], atol=1e-6, rtol=0
    )


def test_leakage_check_detects_jpeg_encoded_training_images(fer, trained_runs, tmp_path):
    root = synthetic.write_fer2013_directories(tmp_path / "jpeg", subject_count=30) / "train"
    for name in ("angry", "happy", "sad"):
        shutil.rmtree(root / name)
    options = ("--data.dataset", "folder", "--data.root", root, "--run_dir", tmp_path / "run")
    with pytest.raises(MienError, match="was trained on"):
        run_mien("test", "--ckpt_path", trained_runs / "cnn", *options)
