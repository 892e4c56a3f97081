"""Inputs that reach the corners of the formats, and exact comparisons."""

import torch

import ridgeline
from ridgeline import reference

FORMATS = ("fp8_e4m3", "fp8_e5m2", "fp6_e3m2", "fp6_e2m3", "fp4_e2m1", "fp4_e1m2", "int8", "nvfp4")
ROUNDINGS = ("nearest_even", "nearest_away", "down")
RULES = ("floor", "rceil", "ceil", "even")
LAYOUTS = ("plain", "paired", "swizzled")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def draw(*shape, dtype=torch.bfloat16, seed=0):
    """Heavy tails, so that neighbouring blocks have different scales."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * (2 * torch.randn(shape, generator=generator)).exp2()).to(dtype)


def thinned(cases, backend):
    """All for the fastest instruction set and the GPU; the others share their loops."""
    return list(cases)[:: 1 if backend.thorough else 5]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def raw(tensor):
    return tensor.view(torch.uint8).cpu()


def assert_equal(ours, expected, what):
    """Floats have the same bits, except that any NaN is as good as another."""
    ours = ours.to(expected.device)
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype), what
    wrong = ours != expected
    if ours.is_floating_point():
        wrong = (wrong | (ours.signbit() != expected.signbit())) & ~(ours.isnan() & expected.isnan())
    assert not wrong.any(), f"{what}: {ours[wrong][:4]} for {expected[wrong][:4]} at {wrong.nonzero()[:4].tolist()}"


def assert_same_bytes(ours, expected, what=""):
    assert (ours.format, ours.shape, ours.scale_layout) == (expected.format, expected.shape, expected.scale_layout)
    if expected.tensor_scale is not None:
        assert_equal(ours.tensor_scale, expected.tensor_scale, f"tensor scale of {what}")
    assert_equal(ours.scales.view(torch.uint8), expected.scales.view(torch.uint8), f"scales of {what}")
    assert_equal(ours.data.view(torch.uint8), expected.data.view(torch.uint8), f"data of {what}")


def check(x, device, format, *, view=lambda x: x, **options):
    """Both directions against the reference. That always runs on the CPU, so all back ends agree with each other."""
    what = f"{format}, {x.dtype}, {list(view(x).shape)}, strides {view(x).stride()}, {options}"
    ours = ridgeline.mx_quantize(view(x.to(device)), format, **options)
    expected = reference.mx_quantize(view(x), format, **options)
    assert_same_bytes(ours, expected, what)
    assert_equal(ridgeline.mx_dequantize(ours, x.dtype), reference.mx_dequantize(expected, x.dtype), what)
