"""Winograd convolution, which fp32 training uses on a CPU."""

import pytest
import torch
from torch.nn.functional import conv2d
from torch.utils.flop_counter import FlopCounterMode

from mien.models.winograd import WinogradConv2d, convolve_winograd


@pytest.mark.parametrize("size", range(1, 33))
def test_outputs_and_gradients_match_float64_conv2d(size):
    torch.manual_seed(size)
    batch_size, in_channels, out_channels = torch.randint(1, 6, (3,)).tolist()
    maps = torch.randn(batch_size, in_channels, size, size, requires_grad=True)
    filters = torch.randn(out_channels, in_channels, 3, 3, requires_grad=True)
    winograd_output = convolve_winograd(maps, filters)
    reference_output = conv2d(maps.double(), filters.double(), padding=1)
    output_gradient = torch.randn(reference_output.shape)
    actual_tensors, expected_tensors = (
        [output.float(), *torch.autograd.grad((output * output_gradient).sum(), (maps, filters))]
        for output in (winograd_output, reference_output)
    )
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        tolerance = 5e-5 * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def count_multiply_adds(layer, maps):
    with FlopCounterMode(display=False) as counter:
        layer(maps)
    return counter.get_total_flops() / 2


def test_only_fp32_training_uses_winograd():
    layer, maps = WinogradConv2d(128, 128), torch.rand(64, 128, 6, 6)
    direct_count = 64 * 36 * 9 * 128**2
    assert count_multiply_adds(layer, maps) < direct_count / 3
    with torch.autocast("cpu"):  # bf16 has too little precision for the Winograd transforms
        assert count_multiply_adds(layer, maps) == direct_count
    assert count_multiply_adds(layer.eval(), maps) == direct_count


@pytest.mark.parametrize(
    ("stride", "shape"), [(1, (7, 7)), (2, (8, 8)), (1, (6, 9)), (1, (40, 40))]
)
def test_training_and_evaluation_outputs_match(stride, shape):
    layer, maps = WinogradConv2d(32, 40, stride), torch.randn(2, 32, *shape)
    torch.testing.assert_close(layer(maps), layer.eval()(maps), atol=1e-4, rtol=0)
