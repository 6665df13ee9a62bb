"""The CNN-SIFT networks against the paper's worked values."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from helpers import read_curve, run_fit
from torch.nn import functional

from mien.data.synthetic import draw_face
from mien.datamodules import ExpressionDataModule
from mien.features import sift
from mien.io.images import Preprocessing
from mien.lightning_modules import CnnSift
from mien.models.architectures.cnn_sift import CnnSiftNetwork
from mien.models.architectures.ensemble import Ensemble
from mien.models.layers import Dropout, standardize_images
from mien.models.network import Network
from mien.serialization.config_file import BUNDLED_CONFIGS, find_config, read_config
from mien.training.config_parser import ConfigParser

PREPROCESSING = Preprocessing(48, grey=True)
FIT_CONFIGS = [
    path
    for path in sorted(BUNDLED_CONFIGS.glob("*/*.yaml"))
    if not path.name.startswith("study") and path.parent.name != "wandb"
]
SMALL_ARGUMENTS = {"widths": (4, 6, 8), "hidden": 16, "sift_hidden": 12, "codebook_size": 5}


def parse_configs(*names):
    config = read_config(*(find_config(f"cnn_sift/{name}") for name in names))
    return ConfigParser(config, names, [])


def draw_faces(count):
    return np.stack([PREPROCESSING(draw_face(subject, "fear")) for subject in range(count)])


@pytest.mark.parametrize(
    ("member", "parameter_count", "dropout_rates"),
    [
        ("c1", 20_035_015, [0.25, 0, 0.5, 0.5]),
        ("c2", 20_035_015, [0.1, 0.1, 0.4, 0.5]),
        ("c3", 20_035_015, [0.1, 0.1, 0.3, 0.5]),
        ("s1", 29_476_295, [0.1, 0.1, 0.4, 0.5, 0.5]),
        ("s2", 30_524_871, [0.1, 0.1, 0.4, 0.5, 0.5]),
        ("s3", 32_622_023, [0.1, 0.1, 0.4, 0.5, 0.5]),
    ],
)
def test_members_match_paper_parameter_counts_and_dropout_rates(
    member, parameter_count, dropout_rates
):
    with torch.device("meta"):
        network = parse_configs(member).model.create_network(7, PREPROCESSING)
    assert sum(p.numel() for p in network.parameters()) == parameter_count
    assert sum(p.numel() for p in network.trunk.parameters()) == 1_144_256
    assert [layer.p for layer in network.modules() if isinstance(layer, Dropout)] == dropout_rates


@pytest.mark.parametrize("path", FIT_CONFIGS, ids=lambda path: path.stem)
def test_every_config_parses_and_sets_model_keep(path):
    config = read_config(path)
    assert ConfigParser(config, path, []).model.keep == config["model"]["keep"]


def test_dataset_config_combines_with_any_member():
    config = parse_configs("s3", "ckplus").config
    assert config.model.codebook_size == 1024
    assert (config.data.batch_size, config.trainer.max_epochs) == (32, 20)
    assert parse_configs("jaffe", "short").config.data.dataset == "jaffe"
    network = parse_configs("c1", "jaffe", "as_printed").model.create_network(7, PREPROCESSING)
    assert network.arguments["dropout"] == [0.25, 0, 0.5]


def test_as_printed_config_has_paper_learning_rate_and_no_augmentation():
    parser = parse_configs("as_printed")
    images = torch.rand(2, 1, 48, 48)
    assert parser.model.lr == 0.01
    assert torch.equal(parser.datamodule.warp(images, torch.rand(2, 6)), images)


def test_standardize_images_matches_worked_values():
    images = torch.tensor([[0.0, 50, 100, 250], [0] * 4, [77] * 4]).view(3, 1, 2, 2)
    expected = [[-1.069045, -0.534522, 0, 1.603567], [0] * 4, [0] * 4]
    np.testing.assert_allclose(standardize_images(images).view(3, 4), expected, atol=1e-5)


def test_forward_matches_paper_layer_order():
    torch.manual_seed(0)
    network = CnnSiftNetwork(7, PREPROCESSING, **SMALL_ARGUMENTS).eval()
    images, histograms = 255 * torch.rand(3, 1, 48, 48), torch.rand(3, 5)

    def apply_leaky_relu(x):
        return torch.maximum(x, x / 20)

    convs = [layer for layer in network.trunk if isinstance(layer, torch.nn.Conv2d)]
    x = standardize_images(images)
    for first, second in zip(convs[::2], convs[1::2], strict=True):
        x = functional.max_pool2d(apply_leaky_relu(second(apply_leaky_relu(first(x)))), 2)
    concatenated = torch.cat(
        [x.flatten(1), apply_leaky_relu(network.bag.linear(histograms))], dim=1
    )
    expected = network.head(apply_leaky_relu(network.dense[0](concatenated)))
    torch.testing.assert_close(network(images, histograms), expected)


@pytest.mark.parametrize("dropout_rate", [0.1, 0.25, 0.5])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_is_independent_and_preserves_mean(dropout_rate, layout):
    torch.manual_seed(0)
    values = Dropout(dropout_rate)(torch.ones(33, 17, 21, 21).to(memory_format=layout))
    dropped = (values == 0).flatten().numpy()
    assert dropped.mean() == pytest.approx(dropout_rate, abs=0.004)
    assert values.mean() == pytest.approx(1, abs=0.008)
    assert abs(np.corrcoef(dropped[1:], dropped[:-1])[0, 1]) < 0.01


def test_weight_decay_equals_paper_l2_penalty(fer):
    module = CnnSift(**SMALL_ARGUMENTS)
    module.build(ExpressionDataModule(root=str(fer), dataset="fer2013"))
    module.trainer = SimpleNamespace(gradient_clip_val=None)
    reference = CnnSiftNetwork(7, PREPROCESSING, **SMALL_ARGUMENTS).eval()
    reference.load_state_dict(module.network.eval().state_dict())
    decay_optimizer = module.configure_optimizers()
    reference_optimizer = torch.optim.Adam(reference.parameters(), module.lr)
    images, histograms, labels = 255 * torch.rand(4, 1, 48, 48), torch.rand(4, 5), torch.arange(4)
    for network, optimizer, penalty_weight in (
        (module.network, decay_optimizer, 0),
        (reference, reference_optimizer, 0.01),
    ):
        for _ in range(3):
            optimizer.zero_grad()
            penalty = penalty_weight * network.bag.linear.weight.square().sum()
            (functional.cross_entropy(network(images, histograms), labels) + penalty).backward()
            optimizer.step()
    torch.testing.assert_close(module.network.bag.state_dict(), reference.bag.state_dict())
    torch.testing.assert_close(module.network.head.weight, reference.head.weight)


def test_nearest_centers_match_worked_counts():
    centers = np.array([(0, 0), (10, 0), (0, 10)])
    descriptors = np.array([(1, 1), (9, 1), (8, -1), (2, 7), (6, 0)])
    assert np.bincount(sift.find_nearest_centers(descriptors, centers)).tolist() == [1, 3, 1]


def test_histograms_match_reference_and_are_zero_for_blank_image():
    images = draw_faces(6)
    images[2] = 0
    centers = sift.fit_codebook(images, np.arange(6), 4)
    histograms = sift.compute_histograms(images, centers, 4)
    assert not histograms[2].any()
    for index in (0, 1, 3, 4, 5):
        _, descriptors = cv2.SIFT.create().detectAndCompute(images[index], None)
        descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
        assignments = np.linalg.norm(descriptors[:, None] - centers, axis=2).argmin(axis=1)
        assert histograms[index].tolist() == np.bincount(assignments, minlength=4).tolist()


def test_codebook_depends_only_on_training_images():
    images, train_indices = draw_faces(12), np.arange(0, 12, 2)
    codebook = sift.fit_codebook(images, train_indices, 4)
    images[1::2] = 255 - images[1::2]
    np.testing.assert_array_equal(sift.fit_codebook(images, train_indices, 4), codebook)
    assert not np.array_equal(sift.fit_codebook(images, train_indices + 1, 4), codebook)


@pytest.mark.parametrize("is_blank", [False, True])
def test_unused_histogram_bins_are_zero(is_blank):
    images = draw_faces(4)
    images[0] *= not is_blank
    network = CnnSiftNetwork(7, PREPROCESSING, **SMALL_ARGUMENTS | {"codebook_size": 256})
    network.fit_features(images, np.array([0]))
    center_count = int(network.bag.centres_used)
    histograms = network.compute_features(images)
    assert center_count == histograms[0].sum() < 256
    assert histograms.shape == (4, 256)
    assert histograms.any() != is_blank and not histograms[:, center_count:].any()


class ConstantNetwork(Network):
    name = "constant"

    def forward(self, images, features):
        return torch.tensor([[self.arguments["p"], 1 - self.arguments["p"]]]).log() + 3


def test_ensemble_averages_probabilities():
    cnn, with_sift = (
        [ConstantNetwork(p=p) for p in probabilities]
        for probabilities in ((0.6, 0.7, 0.5), (0.2, 0.4, 0.3))
    )
    for members, expected in ((cnn, 0.6), (with_sift, 0.3), (cnn + with_sift, 0.45)):
        mean = Ensemble(members).predict_probabilities(torch.zeros(1, 1, 2, 2), torch.zeros(1, 0))
        assert mean[0, 0] == pytest.approx(expected, abs=1e-5)


def test_mirror_view_averages_over_horizontal_flip():
    network = CnnSiftNetwork(7, PREPROCESSING, **SMALL_ARGUMENTS).eval()
    images, histograms = 255 * torch.rand(2, 1, 48, 48), torch.zeros(2, 5)
    view_probabilities = [
        network.predict_probabilities(view, histograms) for view in (images, images.flip(3))
    ]
    network.test_view = "mirror"
    assert not torch.equal(*view_probabilities)
    torch.testing.assert_close(
        network.predict_probabilities(images, histograms), sum(view_probabilities) / 2
    )


def test_baseline_parameter_counts_and_subnet3_learning_rate_decay(fer, tmp_path):
    def count_parameters(name):
        with torch.device("meta"):
            return sum(
                p.numel()
                for p in parse_configs(name).model.create_network(7, PREPROCESSING).parameters()
            )

    # Convolutions 640 + 73,856 + 295,168, then 9,216 x 2,048 and the head
    assert count_parameters("plain_cnn") == 369_664 + 18_876_416 + 14_343
    # Two additional convolutions, 147,584 + 590,080, then 9,216 x 4,096, 4,096 x 4,096 and the head
    assert count_parameters("subnet3") == 1_107_328 + 37_752_832 + 16_781_312 + 28_679
    options = ("--model.widths", "[4, 4, 4]", "--model.hidden", 8, "--trainer.max_epochs", 5)
    run = run_fit(fer, tmp_path / "run", *options, config="cnn_sift/subnet3")
    # 10 steps in total; the learning rate of the last step of each epoch is logged
    assert read_curve(run, "lr") == pytest.approx(
        [0.01 - 0.0009 * step for step in (1, 3, 5, 7, 9)]
    )
