"""An fp32 training step of `fast/best`'s network, with Winograd and with torch convolution."""

import time
from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from mien.io.images import Preprocessing
from mien.lightning_modules import Fast
from mien.models.winograd import WinogradConv2d
from mien.runtime.hardware import tune_process

_STEP_COUNT = 6


def measure_throughput(batch_size: int) -> float:
    """Return images per second, from the median step time."""
    module = Fast(layout="fine")
    network = module.create_network(7, Preprocessing(48, grey=True)).to_channels_last()
    module.network = network
    optimizer, durations = module.configure_optimizers(), []
    for _ in range(_STEP_COUNT):
        images, labels = torch.rand(batch_size, 1, 48, 48), torch.randint(7, (batch_size,))
        start_time = time.perf_counter()
        optimizer.zero_grad()
        cross_entropy(network(images, torch.empty(0)), labels).backward()
        optimizer.step()
        durations.append(time.perf_counter() - start_time)
    return batch_size / median(durations)


def main() -> None:
    tune_process()
    for batch_size in (256, 32):
        for name, context in (
            ("Winograd", nullcontext()),
            ("torch", patch.object(WinogradConv2d, "forward", nn.Conv2d.forward)),
        ):
            with context:
                throughput = measure_throughput(batch_size)
            print(f"batch size {batch_size}, {name}: {throughput:.0f} images/s")


if __name__ == "__main__":
    main()
