"""The fast operations against their PyTorch equivalents."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from squall.trainers.models import resize_maps
from squall.trainers.models.ops.dilated import DilatedDepthwise
from squall.trainers.models.ops.patches import convolve_patches
from squall.trainers.models.ops.upsampling import upsample_maps
from squall.trainers.models.ops.winograd import WinogradConv


def assert_matches_conv2d(layer, inputs, gradient_tolerance, forward=None):
    outputs = (forward or layer)(inputs), torch.nn.Conv2d.forward(layer, inputs)
    assert_close(*outputs)
    gradient = torch.randn_like(outputs[0])
    gradients = (
        torch.autograd.grad(output, (inputs, layer.weight), gradient) for output in outputs
    )
    assert_close(*gradients, atol=gradient_tolerance, rtol=1e-4)


@pytest.mark.parametrize(("size", "dilation"), [((12, 12), 6), ((13, 20), 6), ((5, 40), 18)])
def test_subgrid_convolution_matches_conv2d(size, dilation):
    inputs = torch.randn(2, 4, *size, requires_grad=True)
    assert_matches_conv2d(DilatedDepthwise(4, dilation), inputs, 1e-4)


@pytest.mark.parametrize("size", [(8, 12), (11, 5)])
def test_patch_convolution_matches_conv2d(size):
    layer, inputs = torch.nn.Conv2d(5, 3, 4, 4), torch.randn(2, 5, *size, requires_grad=True)
    assert_matches_conv2d(layer, inputs, 1e-4, partial(convolve_patches, layer))


@pytest.mark.parametrize("size", [(24, 24), (140, 64), (37, 91), (1, 2100), (600, 1)])
def test_winograd_convolution_matches_conv2d(size):
    layer, inputs = WinogradConv(5, 3), torch.randn(2, 5, *size, requires_grad=True)
    assert_matches_conv2d(layer, inputs, 1e-3)
    expected = torch.nn.Conv2d.forward(layer, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(inputs.bfloat16())
    results = [
        (output, *torch.autograd.grad(output.square().sum(), (inputs, layer.weight)))
        for output in (actual, expected)
    ]
    for tensor, expected_tensor in zip(*results, strict=True):
        assert (tensor - expected_tensor).norm() < 0.01 * expected_tensor.norm()


@pytest.mark.parametrize("size", [(4, 5), (16, 20), (13, 7), (3, 1)])
def test_upsampling_gradient_matches_interpolate(size):
    inputs, gradient = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randn(2, 3, *size)
    outputs = upsample_maps(inputs, size), resize_maps(inputs, size)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output, inputs, gradient) for output in outputs))
