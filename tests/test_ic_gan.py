"""IC-GAN and its baselines against worked values and a reference training loop."""

import copy
import json
import signal

import numpy as np
import pytest
import torch
from helpers import (
    ALLOW_FAULTS,
    assert_same_weights,
    create_fit_arguments,
    read_csv,
    read_curve,
    read_results,
    read_weights,
    run_fit,
    run_mien,
    start_command,
    wait_for_exit,
)
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from mien.datamodules import IntraClassDataModule
from mien.errors import MienError
from mien.io.images import Preprocessing
from mien.metrics.predictions import ClassPredictions, ScoredSample
from mien.models.architectures.dbn import Rbm
from mien.models.architectures.ic_gan import IcGanNetwork, compute_anomaly_scores, rescale_scores
from mien.models.losses.ic_gan import (
    compute_discriminator_loss,
    compute_matching_loss,
    compute_reconstruction_loss,
)
from mien.serialization.config_file import find_config, read_config
from mien.serialization.model import Model
from mien.tasks import CLASSIFICATION

CONFIG = "demo/ic_gan"
NO_AUGMENTATION = ("--data.transforms", "null", "--data.warp", "{scale: 0, shift: 0, flip: false}")


def create_batch(*values):
    return torch.tensor([values])


def create_dump_options(directory):
    callback = {
        "class_path": "faults.CorruptHead",
        "init_args": {"epochs": [], "dump": str(directory)},
    }
    return "--trainer.callbacks", json.dumps([callback])


def step_optimizer(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.fixture(scope="module")
def gan_run(fer, tmp_path_factory):
    run = run_fit(
        fer, tmp_path_factory.mktemp("gan") / "run", "--trainer.max_epochs", 20, config=CONFIG
    )
    run_mien("test", "--ckpt_path", run)
    return run


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (256, [47_983_360, 47_983_488, 47_983_360, 44_739_328, 505]),
        (64, [3_576_576, 3_576_704, 3_576_576, 2_765_568, 505]),
    ],
)
def test_parameter_counts_match_paper(size, expected):
    with torch.device("meta"):
        network = IcGanNetwork(5, Preprocessing(size, grey=False), latent=100, width=64)
    names = ("encoder", "decoder", "second_encoder", "discriminator", "head")
    modules = map(network.get_submodule, names)
    assert [sum(weight.numel() for weight in module.parameters()) for module in modules] == expected


def test_losses_and_anomaly_scores_match_worked_values():
    codes = create_batch(1.0, 0, -1), create_batch(0.5, 0.5, 0)
    actual = [
        compute_reconstruction_loss(create_batch(1, -1, 0.5, 0), create_batch(0.8, -0.6, 0.5, 0.2)),
        compute_matching_loss(create_batch(1, 2), create_batch(0, 4)),
        compute_matching_loss(*codes),
        compute_anomaly_scores(*codes),
        compute_discriminator_loss(create_batch(0.9).logit(), create_batch(0.2).logit()),
    ]
    assert torch.cat(actual).tolist() == pytest.approx([0.2, 2.5, 0.5, 2, 0.328504], abs=1e-5)
    scores = torch.tensor([2.0, 4, 10])
    assert rescale_scores(scores, *scores.aminmax()).tolist() == [0, 0.25, 1]
    assert rescale_scores(scores, scores[0], scores[0]).tolist() == [0, 0, 0]
    # With two classes, both per-class AUCs equal the macro average.
    scores = np.array([0.9, 0.6, 0.4, 0.7, 0.4, 0.2, 0.1])
    samples = [ScoredSample(str(index), "", label) for index, label in enumerate("aaabbbb")]
    predictions = ClassPredictions(["a", "b"], samples, np.c_[scores, 1 - scores])
    assert CLASSIFICATION.compute_scores(predictions)["auc"] == pytest.approx(0.791667, abs=1e-5)


def test_training_step_matches_reference_loop_with_one_generator_pass(fer, tmp_path, monkeypatch):
    snapshots, run_generator = [], IcGanNetwork.run_generator

    def record_generator_call(network, images):
        if network.training:
            snapshots.append((copy.deepcopy(network), images))
        return run_generator(network, images)

    monkeypatch.setattr(IcGanNetwork, "run_generator", record_generator_call)
    options = ("--trainer.precision", "32-true", "--model.cooldown", 0, "--model.class_weight", 3)
    run = run_fit(
        fer, tmp_path / "run", *NO_AUGMENTATION, *options, "--data.batch_size", 999, config=CONFIG
    )
    assert len(snapshots) == 2 == torch.load(run / "last.ckpt")["global_step"]

    labels = read_config(find_config(CONFIG))["data"]["labels"]
    data = IntraClassDataModule(32, True, labels=labels, root=str(fer), dataset="fer2013").data
    pixels = torch.tensor(data.decoded.pixels[data.get_indices("train")])
    faces = pixels.permute(0, 3, 1, 2) / 127.5 - 1
    targets = torch.tensor(
        CLASSIFICATION.encode_targets(data.get_samples("train"), data.table.classes)
    )
    network = snapshots[0][0]
    generator_parameters = [
        p for name, p in network.named_parameters() if not name.startswith("discriminator")
    ]
    generator_optimizer, discriminator_optimizer = (
        torch.optim.Adam(parameters, 0.003, (0.5, 0.999))
        for parameters in (generator_parameters, network.discriminator.parameters())
    )
    for epoch in range(2):
        code = network.encoder(faces)
        reconstructions = network.decoder(code)
        real = network.discriminator(faces).sigmoid()
        fake = network.discriminator(reconstructions.detach()).sigmoid()
        terms = {"discriminator": -(real.log() + (1 - fake).log()).mean()}
        step_optimizer(discriminator_optimizer, terms["discriminator"])
        features = (
            network.discriminator[0](faces).detach(),
            network.discriminator[0](reconstructions),
        )
        terms["adversarial"] = functional.mse_loss(*features)
        terms["reconstruction"] = functional.l1_loss(faces, reconstructions)
        terms["latent"] = functional.mse_loss(code, network.second_encoder(reconstructions))
        terms["class"] = functional.cross_entropy(network.head(code), targets)
        terms["total"] = sum(
            weight * term
            for weight, term in zip((0, 1, 50, 1, 3), terms.values(), strict=True)
            if weight
        )
        step_optimizer(generator_optimizer, terms["total"])
        for name, term in terms.items():
            assert read_curve(run, f"train_{name}_loss")[epoch] == pytest.approx(
                term.item(), rel=5e-3
            )


def test_ic_gan_learns_and_reports_anomalies_and_reconstructions(gan_run):
    assert read_results(gan_run)["test"]["auc"] > 0.9
    losses = read_curve(gan_run, "train_reconstruction_loss")
    assert losses[-1] < losses[0] / 1.3
    rows = read_csv(gan_run / "predictions.csv")
    val_scores = [float(row["anomaly"]) for row in rows if row["split"] == "val"]
    assert (min(val_scores), max(val_scores)) == pytest.approx((0, 1), abs=1e-4)
    test_rows = [row for row in rows if row["split"] == "test"]
    expected = roc_auc_score(
        [row["label"] == "neutral" for row in test_rows],
        [float(row["anomaly"]) for row in test_rows],
    )
    assert read_results(gan_run)["test"]["per_class"]["neutral"]["anomaly_auc"] == pytest.approx(
        expected
    )
    assert "their reconstructions" in (gan_run / "report.html").read_text()


def test_classification_uses_only_encoder_and_head(gan_run):
    model, faces = Model.load(gan_run / "best.ckpt"), torch.rand(2, 1, 32, 32) * 255
    expected = model.predict_probabilities(faces, torch.zeros(2, 0))
    del model.network.decoder, model.network.second_encoder, model.network.discriminator
    assert torch.equal(model.predict_probabilities(faces, torch.zeros(2, 0)), expected)


def test_ensemble_and_last_checkpoint_have_no_anomaly_score(gan_run, tmp_path):
    run_mien("test", "--ckpt_path", gan_run / "last.ckpt", "--run_dir", tmp_path / "last")
    assert "anomaly" not in read_csv(tmp_path / "last/predictions.csv")[0]
    run_mien("ensemble", gan_run, gan_run, "--run_dir", tmp_path / "ensemble")
    assert "anomaly" not in read_csv(tmp_path / "ensemble/predictions.csv")[0]


def test_bf16_ddp_ranks_stay_synchronized_and_resume_exactly(fer, tmp_path):
    options = ("--trainer.devices", 2, "--trainer.precision", "bf16-mixed")
    options += ("--trainer.max_epochs", 3)
    uninterrupted, interrupted = (
        create_fit_arguments(
            fer, tmp_path / name, *options, *create_dump_options(tmp_path), config=CONFIG
        )
        for name in ("uninterrupted", "resumed")
    )
    wait_for_exit(
        start_command(*interrupted, env={"KILL_AT": f"1,{signal.SIGKILL}"}), -signal.SIGKILL
    )
    wait_for_exit(start_command("fit", "--resume", tmp_path / "resumed", *ALLOW_FAULTS))
    wait_for_exit(start_command(*uninterrupted))
    assert_same_weights(tmp_path / "uninterrupted/last.ckpt", tmp_path / "resumed/last.ckpt")
    first, second = (read_weights(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert all(torch.equal(first[name], second[name]) for name in first if "running" not in name)


@pytest.mark.parametrize(("loss_factor", "failure"), [(0.0, "collapsed"), (np.nan, "diverged")])
def test_discriminator_failure_is_logged_and_best_checkpoint_is_kept(
    fer, tmp_path, monkeypatch, caplog, loss_factor, failure
):
    calls = []

    def compute_failing_loss(real, fake):
        calls.append(None)
        return compute_discriminator_loss(real, fake) * (loss_factor if len(calls) > 1 else 1)

    monkeypatch.setattr(
        "mien.models.losses.ic_gan.compute_discriminator_loss", compute_failing_loss
    )
    try:
        run_fit(fer, tmp_path / "run", "--data.batch_size", 999, config=CONFIG)
    except MienError as error:
        assert failure == "diverged" and "best.ckpt is intact" in str(error)
    assert f"discriminator {failure} in epoch 2" in caplog.text
    assert read_curve(tmp_path / "run", "discriminator_failed") == [0, 1]
    assert all(
        value.isfinite().all() for value in read_weights(tmp_path / "run/best.ckpt").values()
    )


def test_contrastive_divergence_learns_to_reconstruct_patterns():
    rbm, patterns = Rbm(24, 8), torch.eye(4).repeat_interleave(6, dim=1)
    for _ in range(600):
        rbm.update_weights(patterns.repeat(4, 1), 0.2)
    assert torch.equal(rbm.reconstruct_visible(rbm(patterns)).round(), patterns)


def test_study_trains_all_baselines(fer, tmp_path):
    (study_path := tmp_path / "study.yaml").write_text("""
    base: ic_gan/short
    data: {batch_size: 32}
    trainer: {max_epochs: 1}
    variants:
      DBN: {module: dbn, model: {widths: [64, 32]}, data: {size: 24}}
      GoogLeNet: {module: googlenet, data: {train_size: 33}}
      Encoder: {module: ic_gan_encoder, model: {width: 4}, data: {size: 16}}
    """)
    study_directory = tmp_path / "study"
    run_mien("study", study_path, "--data.root", fer, "--run_dir", study_directory)
    names = [row["model"] for row in read_csv(study_directory / "table.csv")]
    assert names[:3] == ["DBN", "GoogLeNet", "Encoder"]
    assert "AUC by class" in (study_directory / "report.html").read_text()
    weights = read_weights(study_directory / "DBN/seed_0/best.ckpt")
    assert weights["network.rbms.1.visible_bias"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--data.size", 48), "data.size must be a power of two"),
        (("--model.latent_weight", -1), "model.latent_weight must be at least 0"),
        (("--trainer.gradient_clip_val", 1), "gradient clipping is not supported"),
    ],
)
def test_invalid_options_are_rejected_before_training(fer, tmp_path, options, message):
    with pytest.raises(MienError, match=message):
        run_fit(fer, tmp_path / "run", *options, config=CONFIG)
    assert not (tmp_path / "run").exists()
