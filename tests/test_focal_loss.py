"""The focal loss and the gamma schedule against values computed from the paper's equations."""

import pytest
import torch
from helpers import read_curve, read_results, read_weights, run_fit

from mien.callbacks.gamma_schedule import GammaSchedule
from mien.models.losses.focal import compute_class_weights, compute_focal_loss


@pytest.mark.parametrize(
    ("p", "expected"),
    [(0.1, [2.302585, 1.865094, 1.510726]), (0.9, [0.105361, 1.053605e-3, 1.053605e-5])],
)
def test_focal_loss_matches_worked_values(p, expected):
    logits, target = torch.tensor([[p, 1 - p]]).log(), torch.tensor([[1.0, 0]])
    actual = [compute_focal_loss(logits, target, gamma).item() for gamma in (0, 2, 4)]
    assert actual == pytest.approx(expected, rel=1e-4)


def test_class_weights_match_worked_values():
    counts = torch.tensor([4942, 1266, 3151, 5374, 1658, 2963, 1032, 2922.0])
    expected = [0.5895, 2.3013, 0.9246, 0.5421, 1.7572, 0.9833, 2.8232, 0.9971]
    assert compute_class_weights(counts).tolist() == pytest.approx(expected, abs=1e-4)
    assert compute_class_weights(torch.tensor([30, 0, 10.0])).tolist() == pytest.approx(
        [2 / 3, 0, 2]
    )


def test_focal_loss_applies_class_weights_and_soft_labels():
    logits = torch.tensor([[2, 1, 0], [0.5, 1.5, 0]])
    alpha = compute_class_weights(torch.tensor([60, 30, 10.0]))
    losses = compute_focal_loss(logits, torch.eye(3)[[0, 2]], 1.8, alpha)
    assert losses.tolist() == pytest.approx([0.031585, 4.988578], rel=1e-4)
    hard_losses = compute_focal_loss(logits[[0, 0]], torch.eye(3)[:2], 1.8, alpha)
    soft_loss = compute_focal_loss(logits[:1], torch.tensor([[0.5, 0.5, 0]]), 1.8, alpha)
    assert soft_loss.item() == pytest.approx(hard_losses.mean().item())


def test_gradients_include_focal_factor_and_are_finite_at_saturation():
    logits = torch.randn(4, 3, dtype=torch.double, requires_grad=True)
    targets = torch.eye(3)[[0, 1, 2, 0]]
    assert torch.autograd.gradcheck(lambda x: compute_focal_loss(x, targets.double(), 1.6), logits)
    saturated_logits = torch.tensor([[200.0, 0, 0]], requires_grad=True)
    compute_focal_loss(saturated_logits, targets[:1], 0.36).backward()
    assert saturated_logits.grad.isfinite().all()


def test_gamma_schedule_increases_in_steps():
    actual = [1.8 * GammaSchedule().compute_fraction(epoch) for epoch in (0, 9, 10, 25, 39, 40, 99)]
    assert actual == pytest.approx([0.36, 0.36, 0.72, 1.08, 1.44, 1.8, 1.8])
    assert GammaSchedule(hold=False).compute_fraction(99) == 2


def test_any_classifier_trains_with_gamma_schedule(fer, tmp_path):
    options = ("--trainer.callbacks+", "mien.callbacks.gamma_schedule.GammaSchedule")
    options += ("--trainer.callbacks.every", 1, "--model.gamma", 2)
    baseline, focal = (
        run_fit(fer, tmp_path / "baseline"),
        run_fit(fer, tmp_path / "focal", *options),
    )
    assert read_curve(focal, "gamma") == pytest.approx([0.4, 0.8])
    assert read_results(focal)["val"]["n"] == 35
    head_weights = [
        read_weights(run / "last.ckpt")["network.head.weight"] for run in (baseline, focal)
    ]
    assert (
        not torch.equal(*head_weights)
        and "Gamma against epoch" in (focal / "report.html").read_text()
    )
