"""Each format's elements and scales."""

import math

import pytest
import torch

import ridgeline
from mx.support import DTYPES, FORMATS, ROUNDINGS, RULES, assert_equal, check, draw, every_value, raw, thinned
from ridgeline import MXTensor, reference
from ridgeline.reference.mx import magnitudes

IMPLEMENTATIONS = pytest.mark.parametrize("library", [ridgeline, reference], ids=["native", "reference"])


def block_of(*values, dtype=torch.float32, device="cpu"):
    return torch.tensor([*values] + [0] * (32 - len(values)), dtype=dtype, device=device)


def beside(values, leader):
    """Blocks of 16 that each start with `leader`, which then sets the scale."""
    rows = torch.nn.functional.pad(values, (0, -len(values) % 30)).view(-1, 15)
    return torch.cat([torch.full_like(rows[:, :1], leader), rows], 1).view(-1, 32)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_16_bit_value(backend, format, rounding):
    largest = magnitudes(format)[-1]
    options = {"tensor_scale": 2**-8} if format == "nvfp4" else {}
    for dtype in thinned([torch.float16, torch.bfloat16], backend):
        values = every_value(dtype)
        # Among its neighbours, a value is near the top of the format; beside the largest, it is anywhere below.
        x = torch.cat([values.view(-1, 32), beside(values[values.abs() <= largest], largest)])
        check(x, backend.device, format, rounding=rounding, **options)


@pytest.mark.parametrize("format", FORMATS[:-1])
def test_bfloat16_under_extreme_scales(backend, format):
    values = every_value(torch.bfloat16)
    for leader in (2.0**-126, 2.0**-120, 2.0**-110, 3e38):
        check(beside(values[values.abs() <= leader], leader), backend.device, format)
    for target_max in (2.0**-100, 2.0**127):
        check(values.view(-1, 32), backend.device, format, scale_rule="rceil", target_max=target_max)


@pytest.mark.parametrize("format", FORMATS)
def test_floats_one_bit_from_a_boundary(backend, format):
    table = torch.tensor(magnitudes(format))
    edges = torch.cat([table[1:], (table[1:] + table[:-1]) / 2]).view(torch.int32)
    values = torch.cat([edges - 1, edges, edges + 1, torch.tensor([0, 1], dtype=torch.int32)]).view(torch.float32)
    x = beside(torch.cat([values, -values]), table[-1])
    x = torch.cat([x, x * 2.0**-127, x * 2.0**100, beside(torch.tensor([-1e-45, -1e-30, 1e-30, -0.0]), 3e38)])
    for rounding in ROUNDINGS:
        check(x, backend.device, format, rounding=rounding, **({"tensor_scale": 2**-8} if format == "nvfp4" else {}))


@pytest.mark.parametrize("format", FORMATS[:-1])
def test_scale_rules_at_every_exponent(backend, format):
    fractions = [0, 1, 0x7FFFFF] + [(1 << 23) - (1 << bit) + near for bit in range(15, 23) for near in (-1, 0, 1)]
    amax = (torch.arange(256)[:, None] << 23 | torch.tensor(fractions)).int().view(torch.float32).view(-1, 1)
    x = torch.cat([amax * 0.3, -amax], 1)
    for rule in RULES:
        check(x, backend.device, format, scale_rule=rule)
    check(x, backend.device, format, scale_rule="rceil", target_max=7, min_amax=1e-4)
    check(x, backend.device, format, scale_rule="rceil", target_max=0.25)


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_under_every_scale(backend, format):
    codes = torch.arange(256, dtype=torch.uint8).expand(256, 256)
    scales = codes.T[:, : {"nvfp4": 32, "fp4_e2m1": 16, "fp4_e1m2": 16}.get(format, 8)]
    tensor = MXTensor(codes, scales, format, tensor_scale=torch.tensor(0.3) if format == "nvfp4" else None)
    for dtype in DTYPES:
        ours = ridgeline.mx_dequantize(tensor.to(backend.device), dtype)
        assert_equal(ours, reference.mx_dequantize(tensor, dtype), dtype)


@IMPLEMENTATIONS
@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("nearest_even", [0, 1, 1, 2, 2, 4, 4, -0.0, -2]),
        ("nearest_away", [0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -3]),
        ("down", [0, 0.5, 1, 1.5, 2, 3, 4, -0.5, -3]),
    ],
)
def test_the_documented_roundings(device, library, rounding, expected):
    x = block_of(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -2.5, device=device)
    tensor = library.mx_quantize(x, "fp4_e2m1", rounding=rounding)
    assert raw(tensor.scales).tolist() == [127]
    assert_equal(library.mx_dequantize(tensor), block_of(*expected), rounding)


@IMPLEMENTATIONS
def test_the_documented_scales(device, library):
    x = torch.tensor([[448], [460], [500], [448.25], [0], [math.inf], [math.nan]], dtype=torch.float16, device=device)
    found = {rule: raw(library.mx_quantize(x, "fp8_e4m3", scale_rule=rule).scales)[:, 0].tolist() for rule in RULES}
    assert found == {
        "floor": [127, 127, 127, 127, 0, 255, 255],
        "rceil": [127, 128, 128, 128, 0, 255, 255],
        "ceil": [128, 128, 128, 128, 0, 255, 255],
        "even": [127, 127, 128, 127, 0, 255, 255],
    }


@IMPLEMENTATIONS
@pytest.mark.parametrize(
    ("format", "largest", "step", "expected"),
    [
        ("fp8_e4m3", 448, 2**-9, [0x7E, 0x81, 0x80, 0xFE]),
        ("fp8_e5m2", 57344, 2**-16, [0x7B, 0x81, 0x80, 0xFB]),
        ("fp6_e3m2", 28, 2**-4, [0x1F, 0x21, 0x20, 0x3F]),
        ("fp6_e2m3", 7.5, 2**-3, [0x1F, 0x21, 0x20, 0x3F]),
        ("fp4_e2m1", 6, 0.5, [0x97, 0xF8, 0, 0]),
        ("fp4_e1m2", 1.75, 0.25, [0x97, 0xF8, 0, 0]),
        ("int8", 127 / 64, 1 / 64, [127, 0xFF, 0, 0x81]),
    ],
)
def test_the_documented_formats(device, library, format, largest, step, expected):
    tensor = library.mx_quantize(block_of(largest, -step, -0.0, -largest * 1.007, device=device), format)
    assert (raw(tensor.scales).tolist(), raw(tensor.data)[:4].tolist()) == ([127], expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tail", [1, 3, 40])
def test_a_nan_or_an_infinity_spoils_only_its_block(backend, format, tail):
    x = draw(128, tail, 2 - (tail == 1)).squeeze(-1).squeeze(-1)
    x.view(128, -1)[3, 0], x.view(128, -1)[70, -1] = math.nan, -math.inf
    options = {"axis": 0, "tensor_scale": 1.0 if format == "nvfp4" else None}
    check(x, backend.device, format, **options)
    spoiled = ridgeline.mx_fake_quantize(x.to(backend.device), format, **options).isnan()
    assert spoiled.sum() == 2 * (16 if format == "nvfp4" else 32)


@pytest.mark.parametrize(("amax", "expected"), [(5376, 2), (0, 1), (1e-40, 2**-121), (math.inf, math.nan)])
def test_the_tensor_scale_of_nvfp4(backend, amax, expected):
    x = block_of(0, -amax)
    check(x, backend.device, "nvfp4")
    found = ridgeline.mx_quantize(x.to(backend.device), "nvfp4").tensor_scale
    assert_equal(found, torch.tensor(expected, dtype=torch.float32), amax)


@pytest.mark.parametrize("scale", [0.0, -1.0, math.inf, math.nan])
def test_an_unusable_tensor_scale_gives_nan(device, scale):
    x = draw(64).to(device)
    assert ridgeline.mx_fake_quantize(x, "nvfp4", tensor_scale=torch.tensor(scale, device=device)).isnan().all()
