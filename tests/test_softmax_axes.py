"""Softmax along an inner axis, where threads take adjacent rows, against the same rows laid along the last axis."""

import pytest
import torch

import ridgeline
from conformance.entry import FLOATS
from conformance.layouts import Placed

# (outer, length of the axis, inner): a row in part of a block, in a block and in a cluster, each also with a tail.
SMALL = [(3, 5, 34), (2, 64, 64), (1, 77, 130), (1, 300, 32)]
LARGE = [(2, 1024, 96), (3, 701, 66), (1, 2048, 40), (1, 4001, 32), (1, 8200, 32), (300, 16, 36)]


def result_and_gradient(function, x, upstream, dim):
    x = x.detach().requires_grad_()
    y = function(x, dim)
    return y, *torch.autograd.grad(y, x, upstream)


def check_against_last_axis(function, shape, dtype):
    x, upstream = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0, ::2, 0] = -torch.inf
    x[0, -1, 3] = torch.nan
    x[0, :, 4] = -torch.inf
    x, upstream = (Placed(values, "packed", "cuda", guard_bytes=0).view for values in (x, upstream))
    inner = result_and_gradient(function, x, upstream, 1)
    last = result_and_gradient(function, x.mT.contiguous(), upstream.mT.contiguous(), 2)
    for ours, expected in zip(inner, last, strict=True):
        torch.testing.assert_close(ours, expected.mT, rtol=0, atol=0, equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize("function", [ridgeline.softmax, ridgeline.log_softmax])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_inner_axis_gives_the_bits_of_the_last(function, dtype):
    for shape in SMALL + LARGE:
        check_against_last_axis(function, shape, dtype)


@pytest.mark.cuda
@pytest.mark.sanitizer
def test_one_case_per_schedule():
    for shape in SMALL:
        check_against_last_axis(ridgeline.softmax, shape, torch.bfloat16)
