"""The bytes of torchao, wherever it has the mode."""

import pytest
import torch

import ridgeline
from mx.support import RULES, assert_equal, draw, every_value, raw

pytest.importorskip("torchao")
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

ELEMENTS = {
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp6_e3m2": "fp6_e3m2",
    "fp6_e2m3": "fp6_e2m3",
    "fp4_e2m1": torch.float4_e2m1fn_x2,
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("format", ELEMENTS)
def test_mx_formats(device, format, rule):
    for x in (every_value(torch.bfloat16).view(-1, 32), draw(256, 32), draw(256, 32, dtype=torch.float32)):
        scales, data = to_mx(x, ELEMENTS[format], 32, ScaleCalculationMode(rule))
        ours = ridgeline.mx_quantize(x.to(device), format, scale_rule=rule)
        finite = x.isfinite().all(1)
        assert_equal(raw(ours.scales)[finite], raw(scales)[finite], "scales")
        # Under the scale 2^-127, torchao divides by 2^-126 or by 1.
        rows = finite & (raw(scales)[:, 0] > 0)
        assert_equal(raw(ours.data)[rows], raw(data)[rows], "data")
        values = to_dtype(data, scales, ELEMENTS[format], 32, torch.float32)
        assert_equal(ridgeline.mx_dequantize(ours).cpu()[rows], values[rows], "values")


def test_swizzled_scales(device):
    x = draw(200, 7 * 64)
    scales, _ = to_mx(x, torch.float8_e4m3fn, 32, is_swizzled_scales=True)
    ours = ridgeline.mx_quantize(x.to(device), "fp8_e4m3", scale_layout="swizzled")
    assert_equal(raw(ours.scales), raw(scales).flatten(), "scales")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nvfp4(device, dtype):
    x = draw(256, 512, dtype=dtype)
    tensor_scale = per_tensor_amax_to_scale(x.abs().max())
    scales, data = nvfp4_quantize(x, 16, tensor_scale)
    ours = ridgeline.mx_quantize(x.to(device), "nvfp4")
    assert_equal(ours.tensor_scale, tensor_scale, "tensor scale")
    assert_equal(raw(ours.scales), raw(scales), "scales")
    assert_equal(raw(ours.data), raw(data), "data")
