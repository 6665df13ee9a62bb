"""MA-LSTM and its clip DataModule, on synthetic clips."""

import logging
import shutil
from itertools import product

import numpy as np
import pytest
import timm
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
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from mien.data.augmentation import Transforms, Warp
from mien.data.duplicates import compute_perceptual_hashes
from mien.data.synthetic_pigs import Pig, draw_pen, write_recordings
from mien.datamodules import PigClipsDataModule
from mien.errors import MienError
from mien.io.images import Preprocessing
from mien.lightning_modules import MaLstm
from mien.models.architectures.ma_lstm import Attention, MotionHead, normalize_maps
from mien.models.layers import split_frames
from mien.models.losses.grouping import (
    compute_distance_loss,
    compute_diversity_loss,
    compute_grouping_loss,
    find_peaks,
)
from mien.serialization.model import Model

GROUP_BY_PIG_OPTIONS = ("--data.detector", "none", "--data.group_pattern", r"/(pig\d+)_")


def write_clips(directory, classes, draw_frames, pig_count=20, clips_per_pig=2):
    """Write one directory per clip, with the frames from `draw_frames(label, pig, rng)`."""
    clips = product(classes, range(pig_count), range(clips_per_pig))
    for seed, (label, pig, clip_index) in enumerate(clips):
        (clip_directory := directory / label / f"pig{pig}_{clip_index}").mkdir(parents=True)
        for index, frame in enumerate(draw_frames(label, pig, np.random.default_rng(seed))):
            frame.save(clip_directory / f"{index}.png")
    return directory


def draw_mouth_frames(label, pig, rng):
    """Draw the eight frames of a clip. The two classes differ only in frame order."""
    x, y, seed = *rng.uniform(14, 18, 2), rng.integers(10**6)
    frames = [
        draw_pen([Pig(pig, x, y, 15, 0, mouth)], seed, (32, 32)) for mouth in np.linspace(0, 1, 8)
    ]
    return frames[:: 1 if label == "opening" else -1]


@pytest.fixture(scope="module")
def clips_root(tmp_path_factory):
    return write_clips(
        tmp_path_factory.mktemp("ordered"), ("closing", "opening"), draw_mouth_frames
    )


def train_ma_lstm(root, run, *options, epochs=20):
    return run_fit(
        root,
        run,
        *GROUP_BY_PIG_OPTIONS,
        "--trainer.max_epochs",
        epochs,
        *options,
        config="demo/ma_lstm",
    )


def test_parameter_and_multiply_add_counts_match_paper():
    with torch.device("meta"):
        network = MaLstm().create_network(4, Preprocessing(224, grey=False, frames=16))
        with FlopCounterMode(display=False) as counter:
            maps = network.encoder.compute_feature_maps(torch.zeros(16, 3, 224, 224))
    attention = network.attention
    modules = (
        network.encoder.trunk,
        attention.groupings,
        attention.fusion,
        network.lstm,
        network.head,
    )
    counts = [sum(weight.numel() for weight in module.parameters()) for module in modules]
    assert counts == [17_437_760, 1_572_864, 524_800, 328_704, 516]
    assert maps.shape == (16, 512, 28, 28)
    assert 290e9 < counter.get_total_flops() / 2 < 320e9


def test_masks_and_grouping_loss_match_worked_values():
    first = normalize_maps(torch.tensor([[[[6.0, 4, 2], [4, 3, 2], [2, 2, 2]]]]))
    assert first.flatten().tolist() == pytest.approx([1, 0.5, 0, 0.5, 0.25, 0, 0, 0, 0], abs=1e-5)
    masks = torch.cat([first, torch.tensor([[[[0, 0, 0], [0, 0.5, 0.5], [0, 0.5, 1]]]])], dim=1)
    assert compute_distance_loss(masks)[0].tolist() == pytest.approx([0.041667, 0.055556], abs=1e-5)
    assert compute_diversity_loss(masks)[0].tolist() == pytest.approx(
        [0.008889, 0.008333], abs=1e-5
    )
    assert compute_grouping_loss(masks).item() == pytest.approx(0.065833, abs=1e-5)


def test_attention_equals_spatial_mean_of_fused_map():
    attention, maps = Attention(6, 3), torch.rand(2, 6, 5, 5)
    outputs, masks = attention(maps)
    memberships = attention.compute_memberships(maps.mean(dim=(2, 3)))
    sums = (memberships[..., None, None] * maps[:, None]).sum(dim=2)
    torch.testing.assert_close(masks, normalize_maps(sums), atol=1e-4, rtol=0)
    attended = sum(maps * masks[:, [region]] for region in range(3))
    kernel, bias = attention.fusion.weight[..., None, None], attention.fusion.bias
    fused = torch.conv2d(torch.cat([maps, attended], dim=1), kernel, bias)
    torch.testing.assert_close(outputs, fused.mean(dim=(2, 3)))


def test_all_frames_of_clip_get_same_augmentation():
    stacked_frames = np.tile(
        np.random.randint(256, size=(4, 16, 16, 3), dtype=np.uint8), (1, 5, 1, 1)
    )
    random_values = np.random.rand(4, 6).astype(np.float32)
    steps = [{"RandomBrightnessContrast": {"p": 1}}, {"Rotate": {"p": 1}}, {"GaussNoise": {"p": 1}}]
    transformed = (
        torch.tensor(Transforms(steps, (16, 16, 3))(stacked_frames, random_values))
        .permute(0, 3, 1, 2)
        .float()
    )
    warp = Warp(20, 0.1, 0.1, flip=True, erase=1)
    clips = split_frames(warp(transformed, torch.tensor(random_values))).unflatten(0, (4, 5))
    for index in range(5):
        torch.testing.assert_close(
            clips[:, index], warp(transformed[:, :, :16], torch.tensor(random_values))
        )


def test_accuracy_depends_on_frame_order(clips_root, tmp_path):
    run = train_ma_lstm(clips_root, tmp_path / "run")
    run_mien("test", "--ckpt_path", run)
    assert read_results(run)["test"]["accuracy"] > 0.9
    assert "each region&#39;s attention" in (run / "report.html").read_text()
    assert Model.load(run / "best.ckpt").metadata.duration is None

    def draw_shuffled_frames(label, pig, rng):
        frames = draw_mouth_frames(label, pig + 100, rng.spawn(1)[0])
        return [frames[index] for index in rng.permutation(8)]

    root = write_clips(
        tmp_path / "shuffled",
        ("closing", "opening"),
        draw_shuffled_frames,
        pig_count=60,
        clips_per_pig=1,
    )
    options = ("--data.root", root, "--data.group_pattern", "(.*)", "--run_dir", tmp_path / "new")
    run_mien("test", "--ckpt_path", run, *options)
    assert read_results(tmp_path / "new")["test"]["accuracy"] == pytest.approx(0.5, abs=0.13)


def test_attention_mask_peaks_on_discriminative_region(tmp_path):
    colors = ("blue", "cyan", "magenta", "white")

    def draw_patch_frames(label, pig, rng):
        image = draw_pen([], rng.integers(10**6), (64, 64))
        x, y = rng.integers(1, 7, 2) * 8
        image.paste(label, (x - 4, y - 4, x + 5, y + 5))
        image.info["patch_center"] = y, x
        return [image] * 2

    root = write_clips(tmp_path / "clips", colors, draw_patch_frames, pig_count=12)
    run = train_ma_lstm(root, tmp_path / "run", "--data.size", 64, "--data.frames", 2, epochs=25)
    assert read_results(run)["val"]["accuracy"] >= 0.75  # 8 clips; chance level is 0.25
    rng = np.random.default_rng(1000)
    images = [draw_patch_frames(label, 0, rng)[0] for label in colors * 10]
    batch = torch.tensor(np.stack(images)).permute(0, 3, 1, 2).float()
    masks = Model.load(run / "best.ckpt").network.compute_logits_and_masks(batch)[1]
    patch_centers = torch.tensor([image.info["patch_center"] for image in images])[:, None] / 8
    is_on_patch = (find_peaks(masks) * 7 - patch_centers).abs().amax(dim=2) < 1.1
    # One class is identifiable by elimination. Three random masks have a hit rate of 37%.
    hit_rates = is_on_patch.any(dim=1).view(-1, len(colors)).float().mean(dim=0)
    assert (hit_rates >= 0.9).sum() >= len(colors) - 1


@pytest.mark.parametrize("stop_epoch", [2, 3])
def test_resume_before_or_after_channel_grouping_is_exact(clips_root, tmp_path, stop_epoch):
    options = ("--model.cooldown", 0, "--data.train_size", 16, "--data.warp.rotate", 10)
    uninterrupted = train_ma_lstm(clips_root, tmp_path / "uninterrupted", *options, epochs=4)
    resumed = train_ma_lstm(clips_root, tmp_path / "resumed", *options, epochs=stop_epoch)
    run_mien("fit", "--resume", resumed, "--trainer.max_epochs", 4)
    assert_same_weights(uninterrupted / "best.ckpt", resumed / "best.ckpt")


def test_grouping_assigns_each_channel_to_one_region(clips_root, tmp_path):
    options = ("--model.widths", "[8, 8, 16, 64]", "--model.lr", 1e-4)
    run = train_ma_lstm(clips_root, tmp_path / "run", *options, epochs=3)
    network = Model.load(run / "best.ckpt").network
    frame = torch.tensor(np.array(draw_mouth_frames("opening", 0, np.random.default_rng(0))[4]))
    maps = network.encoder.compute_feature_maps(frame[None].permute(0, 3, 1, 2).float())
    memberships = network.attention.compute_memberships(maps.mean(dim=(2, 3)))[0]
    assert ((memberships > 0.5).sum(dim=0) == 1).all() and (memberships > 0.5).any(dim=1).all()


def test_ddp_matches_single_process_when_initialized_from_image_model(clips_root, fer, tmp_path):
    source_options = ("--model.stem", 8, "--model.widths", "[8, 16]", "--data.size", 32)
    source = run_fit(fer, tmp_path / "faces", *source_options, config="fast/quick")
    options = (
        *GROUP_BY_PIG_OPTIONS,
        "--init_from",
        source,
        "--data.grey",
        True,
        "--model.plain_epochs",
        1,
    )
    options += ("--model.optimizer", "sgd", "--model.motion", True, "--model.backbone_lr", 0)
    options += ("--trainer.precision", "32-true")
    single_run = run_fit(clips_root, tmp_path / "single", *options, config="demo/ma_lstm")
    arguments = create_fit_arguments(
        clips_root, tmp_path / "ddp", *options, "--trainer.devices", 2, config="demo/ma_lstm"
    )
    wait_for_exit(start_command(*arguments))
    assert_same_weights(single_run / "best.ckpt", tmp_path / "ddp/best.ckpt", 2e-3)
    for name, value in read_weights(source / "best.ckpt").items():
        if "trunk" in name:
            assert torch.equal(
                read_weights(single_run / "best.ckpt")[name.replace("trunk", "encoder.trunk")],
                value,
            )


def test_paper_protocol_leaks_augmented_clips_across_splits(clips_root):
    options = {"root": str(clips_root), "detector": "none", "size": 32, "frames": 8}
    default_data = PigClipsDataModule(ungrouped=True, **options).data
    paper_data = PigClipsDataModule(protocol="paper", **options).data
    assert len(paper_data.table.samples) == 7 * len(default_data.table.samples) == 560
    assert np.isin(paper_data.get_digests("test"), paper_data.get_digests("train")).all()
    assert not np.isin(default_data.get_digests("test"), default_data.get_digests("train")).any()
    original, flipped, left, right, brighter, darker, _ = paper_data.decoded.pixels[:7].astype(int)
    assert np.array_equal(original, default_data.decoded.pixels[0])
    assert np.array_equal(flipped, original[:, ::-1])
    assert darker.mean() < original.mean() < brighter.mean() and (left != right).any()


def test_clips_require_subject_groups_and_detector_option(clips_root, tmp_path):
    with pytest.raises(MienError, match="names no people or animals"):
        options = ("--data.detector", "none", "--data.detect_layout", "false")
        run_fit(clips_root, tmp_path / "run", *options, config="demo/ma_lstm")
    with pytest.raises(MienError, match=r"data\.detector is not set"):
        run_fit(clips_root, tmp_path / "run", "--data.ungrouped", True, config="demo/ma_lstm")


def test_invalid_clip_raises_and_skipped_file_is_logged(clips_root, tmp_path, caplog):
    root = shutil.copytree(clips_root, tmp_path / "clips")
    (root / "opening/pig0_9.mp4").write_bytes(b"\0" * 100)
    (root / "opening/pig0_8.xyz").touch()
    with caplog.at_level(logging.INFO), pytest.raises(MienError, match=r"pig0_9\.mp4: not a video"):
        train_ma_lstm(root, tmp_path / "run")
    assert "skipping 1 file that is not a clip: pig0_8.xyz" in caplog.text


def test_recordings_train_model_with_embedded_detector(detector, tmp_path, caplog):
    detector_copy = shutil.copytree(detector, tmp_path / "detector")
    clips, run = tmp_path / "clips", tmp_path / "run"
    run_mien("clips", write_recordings(tmp_path / "pen") / "spans.csv", "--output", clips)
    (clips / "empty").mkdir()
    for name in "ab":
        Image.new("RGB", (160, 120), "olive").save(clips / f"empty/{name}.png")
    with (clips / "manifest.csv").open("a") as manifest:
        manifest.write("empty,calm,pig0,\n")
    data = ("--data.root", clips, "--data.dataset", "manifest")
    options = ("--data.detector", detector_copy, "--trainer.max_epochs", 40)
    options += ("--trainer.accelerator", "cpu")
    run_mien("crossval", "-c", "demo/ma_lstm", *data, *options, "--folds", 2, "--run_dir", run)
    assert "no face was found in these, so they are not cropped to one: empty" in caplog.text
    assert read_results(run)["test"]["n"] == 49 and read_results(run)["test"]["accuracy"] > 0.8
    rows = [row for row in read_csv(run / "predictions.csv") if row["split"] == "test"]
    assert len({(row["group"], row["fold"]) for row in rows}) == 8

    shutil.rmtree(detector_copy)
    checkpoint = shutil.copy(run / "fold_0/best.ckpt", tmp_path / "standalone.ckpt")
    assert Model.load(checkpoint).metadata.duration == pytest.approx(1.9)
    folds = ("--data.folds", 2, "--data.fold", 0)
    run_mien(
        "test", "--ckpt_path", checkpoint, *data, *folds, "--run_dir", tmp_path / "reevaluated"
    )
    actual, expected = (
        read_predictions(directory, "test")[1]
        for directory in (tmp_path / "reevaluated", run / "fold_0")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    run_mien("fit", "--resume", run / "fold_0")


def test_static_background_does_not_make_clips_duplicates(tmp_path):
    def draw_small_pig(label, pig, rng):
        return [draw_pen([Pig(pig, *rng.uniform(20, 100, 2), 4)], 0)] * 2

    root = write_clips(tmp_path, ("a", "b"), draw_small_pig, pig_count=40, clips_per_pig=1)
    data = PigClipsDataModule(
        root=str(root), detector="none", group_pattern="(pig.*)_", size=32
    ).data
    assert len(set(data.cluster_ids)) == 80
    clips = (draw_small_pig("a", pig, np.random.default_rng(pig)) for pig in range(50))
    frames = [clip[0].convert("L").resize((24, 24)) for clip in clips]
    assert not any(compute_perceptual_hashes(np.stack(frames)))


def test_motion_statistics_ignore_static_appearance():
    maps = torch.tensor([0.0, 4, 2]).view(3, 1, 1, 1).expand(3, 2, 6, 6)
    statistics = MotionHead(2, 4).compute_statistics(maps + torch.rand(2, 6, 6), clip_count=1)
    assert statistics[0].tolist() == pytest.approx([2] * 18 + [3] * 18, abs=1e-4)


def test_timm_backbone_finetunes_with_frozen_batch_norm_statistics(clips_root, tmp_path):
    pretrained = timm.create_model("test_efficientnet").state_dict()
    torch.save(pretrained, tmp_path / "weights.pt")
    backbone = ("--model.backbone", "test_efficientnet", "--model.weights", tmp_path / "weights.pt")
    options = (
        *GROUP_BY_PIG_OPTIONS,
        *backbone,
        "--model.backbone_lr",
        1,
        "--data.size",
        64,
        "--data.frames",
        2,
    )
    weights = read_weights(
        run_fit(clips_root, tmp_path / "run", *options, config="ma_lstm/animals") / "best.ckpt"
    )
    for name, is_frozen in (("bn1.running_mean", True), ("conv_stem.weight", False)):
        assert (
            torch.equal(weights[f"network.encoder.trunk.body.{name}"], pretrained[name])
            == is_frozen
        )
