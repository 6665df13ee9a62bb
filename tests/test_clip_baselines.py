"""LBP-TOP, HOG-TOP, ELRCN and STC-NLSTM against reference implementations, on synthetic clips."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from helpers import read_results, run_mien
from scipy.ndimage import gaussian_filter, map_coordinates, shift
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from test_ma_lstm import GROUP_BY_PIG_OPTIONS, draw_mouth_frames, write_clips

from mien.features.flow import compute_flow_features, compute_optical_strain
from mien.features.top import compute_hog_top, compute_lbp_top
from mien.io.images import Preprocessing
from mien.models.architectures.svm import TopSvm

UNIT_VECTORS = {"x": np.array([0, 0, 1]), "y": np.array([0, 1, 0]), "t": np.array([1, 0, 0])}
PLANES = ("xy", "xt", "yt")


def test_lbp_top_matches_per_voxel_loop():
    clip = np.random.randint(4, size=(8, 16, 16)) * 60.0  # four intensities, so ties are frequent
    uniform_codes = [
        code
        for code, bits in enumerate(f"{code:08b}" for code in range(256))
        if sum(bits[i] != bits[i - 1] for i in range(8)) <= 2
    ]
    counts = np.zeros((8, 8, 3, 59))
    for t, y, x, plane in product(range(3, 5), range(3, 13), range(3, 13), range(3)):
        first_axis, second_axis = (UNIT_VECTORS[axis] for axis in PLANES[plane])
        angles = np.arange(8)[:, None] * math.pi / 4
        points = [t, y, x] + 3 * (np.cos(angles) * first_axis + np.sin(angles) * second_axis)
        neighbors = map_coordinates(clip, points.T, order=1, mode="nearest")
        code = (neighbors >= clip[t, y, x] - 1e-6) @ 2 ** np.arange(8)
        bin_index = uniform_codes.index(code) if code in uniform_codes else 58
        counts[(y - 3) * 8 // 10, (x - 3) * 8 // 10, plane, bin_index] += 1
    expected = (counts / counts.sum(axis=3, keepdims=True)).ravel()
    assert len(expected) == 11328
    np.testing.assert_allclose(compute_lbp_top(clip.astype(np.uint8)), expected)


def test_hog_top_matches_per_voxel_loop():
    clip = np.random.randint(256, size=(4, 16, 16))

    def compute_derivative(index, direction):
        upper, lower = (
            np.clip(index + sign * direction, 0, np.array(clip.shape) - 1) for sign in (1, -1)
        )
        return (clip[*upper] - clip[*lower]) / (upper - lower).sum()

    blocks = np.zeros((7, 7, 3, 9))
    for index, plane in product(np.ndindex(clip.shape), range(3)):
        du, dv = (compute_derivative(np.array(index), UNIT_VECTORS[axis]) for axis in PLANES[plane])
        bin_index = int(math.degrees(math.atan2(dv, du)) % 180 // 20)
        for row, column in product(range(7), repeat=2):
            if 0 <= index[1] - 2 * row < 4 and 0 <= index[2] - 2 * column < 4:
                blocks[row, column, plane, bin_index] += math.hypot(du, dv)
    expected = (blocks / np.linalg.norm(blocks, axis=3, keepdims=True)).ravel()
    assert len(expected) == 1323
    np.testing.assert_allclose(compute_hog_top(clip.astype(np.uint8)), expected)


@pytest.mark.parametrize("degree", [1, 2])
def test_svm_decision_function_matches_scikit_learn(degree):
    features, labels = np.random.rand(40, 1323).astype(np.float32), np.arange(30) % 3
    preprocessing = Preprocessing(32, True, frames=8)
    network = TopSvm(3, preprocessing, descriptor="hog", degree=degree, clips=30)
    network.fit_classifiers(torch.tensor(features[:30]), np.eye(3)[labels], 1.0, balanced=False)
    centered = features - features[:30].mean(axis=0)
    reference = OneVsRestClassifier(SVC(kernel="poly", degree=degree, coef0=1))
    reference.fit(centered[:30], labels)
    actual = network(None, torch.tensor(features[30:])).detach()
    np.testing.assert_allclose(actual, reference.decision_function(centered[30:]), atol=5e-3)


def test_optical_flow_and_strain_match_known_motion():
    y, x = np.mgrid[:8, :8]
    strain = compute_optical_strain(0.3 * x + 0.1 * y, 0.4 * y + 0.1 * x)
    np.testing.assert_allclose(strain, math.sqrt(0.27))
    frame = gaussian_filter(np.random.rand(48, 48), 2)
    frame = (frame - frame.min()) / np.ptp(frame) * 255
    clip = np.stack([frame, shift(frame, (-1, 2), mode="nearest")]).clip(0, 255).astype(np.uint8)
    medians = np.median(compute_flow_features(clip).reshape(5, 48, 48)[:4, 8:-8, 8:-8], axis=(1, 2))
    np.testing.assert_allclose(medians, [2, -1, math.sqrt(5), 0], atol=0.1)


def test_every_baseline_in_study_learns_frame_order(tmp_path):
    classes = ("closing", "opening")
    root = write_clips(
        tmp_path / "clips", classes, draw_mouth_frames, pig_count=12, clips_per_pig=2
    )
    study_path, study_directory = tmp_path / "study.yaml", tmp_path / "study"
    study_path.write_text("""
        base: ma_lstm/base
        data: {test_fraction: 0.25}
        variants:
          No attention: {base: demo/ma_lstm, model: {attention: false}, trainer: {max_epochs: 30}}
          LBP-TOP: {base: ma_lstm/lbp_top}
          HOG-TOP: {base: ma_lstm/hog_top}
          ELRCN:
            base: ma_lstm/elrcn
            model: {width: 4, dense: 16, hidden: 16, lr: 0.003}
            trainer: {max_epochs: 15}
          STC-NLSTM:
            base: ma_lstm/stc_nlstm
            model: {widths: [4, 8], hidden: 16, optimizer: adamw}
            trainer: {max_epochs: 30}
    """)
    options = ("--data.root", root, *GROUP_BY_PIG_OPTIONS, "--trainer.accelerator", "cpu")
    options += ("--data.size", 32, "--data.frames", 8, "--data.batch_size", 8)
    run_mien("study", study_path, *options, "--run_dir", study_directory)
    rows = read_results(study_directory)["tables"][0]["runs"]
    accuracies = {row["name"]: row["accuracy"]["value"] for row in rows}
    assert len(accuracies) == 5 and min(accuracies.values()) > 0.8, accuracies
    for name in accuracies:
        run_mien("validate", "--ckpt_path", run := study_directory / name / "seed_0")
        assert read_results(run)["val"]["n"] == 4
