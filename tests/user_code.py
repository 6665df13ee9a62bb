"""A user's own classes, which configs name by class path."""

from pathlib import Path

import torch
from torch import nn

import mien
from mien.datamodules import ExpressionDataModule
from mien.lightning_modules import BaseModule


class TinyNet(nn.Module):
    def __init__(self, num_classes, in_channels, width=4):
        super().__init__()
        self.register_buffer("offset", torch.tensor(0.5), persistent=False)
        self.convolution = nn.Conv2d(in_channels, width, 8, stride=8)
        self.output = nn.Linear(36 * width, num_classes)

    def forward(self, images):
        return self.output(self.convolution(images - self.offset).view(images.shape[0], -1))


class ScaledLoss(nn.Module):
    def __init__(self, factor: float = 1.0):
        super().__init__()
        self.factor = factor

    def forward(self, logits, labels):
        return -self.factor * logits.log_softmax(dim=1).gather(1, labels[:, None]).mean()


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr: float = 0.1):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] * parameter.grad.sign()
        return loss


class HalvingScheduler(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        super().__init__(optimizer)

    def get_lr(self):
        return [lr / 2**self.last_epoch for lr in self.base_lrs]


class TinyPaper(BaseModule):
    def __init__(self, width: int = 4, activation: nn.Module | None = None, **kwargs):
        super().__init__(**kwargs)
        self.width, self.activation = width, activation or nn.Identity()

    def create_network(self, class_count, preprocessing):
        return nn.Sequential(self.activation, TinyNet(class_count, 1, self.width))


class WrongShape(BaseModule):
    def create_network(self, class_count, preprocessing):
        return TinyNet(class_count + 1, 1)


class OwnForward(TinyPaper):
    def forward(self, images):
        return super().forward(255 - images)


@mien.register_dataset
def read_by_prefix(root):
    paths = sorted(root.glob("*/*.png"))
    samples = [
        mien.Sample(str(p.relative_to(root)), p.parent.name, p, p.stem.split("_")[0]) for p in paths
    ]
    return mien.SampleTable(root, samples)


class PrefixDataModule(ExpressionDataModule):
    def __init__(self, skipped_subject: str = "", **kwargs):
        super().__init__(**kwargs)
        self.skipped_subject = skipped_subject

    def read_samples(self, root: Path):
        samples = read_by_prefix(root).samples
        return mien.SampleTable(root, [s for s in samples if s.group != self.skipped_subject])
