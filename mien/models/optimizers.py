"""A factory for SGD and AdamW, and Muon (Jordan et al. 2024) for convolution filters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor, optim

from mien.errors import check_option

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # as published with Muon


def check_optimizer_options(momentum: float, weight_decay: float) -> None:
    """Validate `model.momentum` and `model.weight_decay`.

    Raises:
        MienError: If `momentum` is outside [0, 1) or `weight_decay` is negative.
    """
    check_option(0 <= momentum < 1, "model.momentum", "at least 0 and below 1", momentum)
    check_option(weight_decay >= 0, "model.weight_decay", "at least 0", weight_decay)


@dataclass(frozen=True)
class OptimizerConfig:
    """A validated choice of optimizer. Calling it creates the optimizer.

    Attributes:
        kind: The algorithm.
        momentum: The momentum of SGD; AdamW ignores it.
        weight_decay: The weight decay.
    """

    kind: Literal["sgd", "adamw"]
    momentum: float
    weight_decay: float

    def __post_init__(self) -> None:
        check_optimizer_options(self.momentum, self.weight_decay)

    def __call__(self, parameters: Iterable[Any], lr: float, *, fused: bool) -> optim.Optimizer:
        """Create the optimizer.

        Args:
            parameters: Parameters or parameter groups.
            lr: The default learning rate.
            fused: Whether AdamW uses its fused implementation.

        Returns:
            An SGD or AdamW instance.
        """
        if self.kind == "sgd":
            return optim.SGD(parameters, lr, self.momentum, weight_decay=self.weight_decay)
        return optim.AdamW(parameters, lr, weight_decay=self.weight_decay, fused=fused)


def orthogonalize_matrix(matrix: Tensor, steps: int = 5) -> Tensor:
    """Bring the singular values of a matrix close to 1 by Newton-Schulz iteration.

    Each step multiplies the matrix by a polynomial of its Gram matrix. These factors are small and
    square, so they are multiplied together first, and only two products involve `matrix`. That
    order requires fp32.

    Args:
        matrix: The matrix. Fastest with more columns than rows.
        steps: The number of iterations.

    Returns:
        A matrix of the same shape.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    factors: list[Tensor] = []
    gram = matrix @ matrix.T
    for _ in range(steps):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal().add_(linear)
    return reduce(torch.matmul, reversed(factors)) @ matrix


class Muon(optim.Optimizer):
    """Orthogonalized Nesterov momentum for convolution filters, and Adam for other parameters.

    Both are in one optimizer so that Lightning's automatic optimization, gradient clipping and
    resuming apply.

    Args:
        filters: The 4D convolution weights that Muon updates.
        others: The parameters that Adam updates.
        lr: The learning rate of `filters`.
        adam_lr: The learning rate of `others`.
        momentum: The momentum of `filters`.
        weight_decay: The decoupled weight decay of `filters`.
    """

    def __init__(
        self,
        filters: Iterable[Tensor],
        others: Iterable[Tensor],
        lr: float,
        adam_lr: float,
        momentum: float,
        weight_decay: float,
    ) -> None:
        super().__init__([{"params": filters, "lr": lr}, {"params": others, "lr": adam_lr}], {})
        self.momentum, self.weight_decay = momentum, weight_decay

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        updates = (self._apply_muon, self._apply_adam)
        with torch.no_grad():
            for apply_update, group in zip(updates, self.param_groups, strict=False):
                for weight in group["params"]:
                    # StochasticWeightAveraging's batch norm epoch steps without a backward pass.
                    if weight.grad is not None:
                        apply_update(weight, weight.grad, self.state[weight], group["lr"])
        return loss

    def _apply_muon(self, weight: Tensor, grad: Tensor, state: dict[str, Any], lr: float) -> None:
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].lerp_(grad, 1 - self.momentum)
        nesterov = grad.lerp(velocity, self.momentum).permute(0, 2, 3, 1)  # channels-last order
        update = orthogonalize_matrix(nesterov.flatten(1)).view(nesterov.shape)
        weight.mul_(1 - lr * self.weight_decay).add_(update.permute(0, 3, 1, 2), alpha=-lr)

    def _apply_adam(self, weight: Tensor, grad: Tensor, state: dict[str, Any], lr: float) -> None:
        if not state:
            state.update(steps=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        state["steps"] += 1
        first_moment = state["mean"].lerp_(grad, 0.1) / (1 - 0.9 ** state["steps"])
        second_moment = state["square"].lerp_(grad**2, 0.01) / (1 - 0.99 ** state["steps"])
        weight.addcdiv_(first_moment, second_moment.sqrt() + 1e-8, value=-lr)
