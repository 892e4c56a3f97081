"""Axes, tails, block sizes, layouts and strides."""

import itertools

import pytest
import torch

import ridgeline
from mx.support import DTYPES, FORMATS, LAYOUTS, ROUNDINGS, assert_equal, check, draw, raw, thinned
from ridgeline import MXTensor


def mixed(cases):
    """Pairs each case with a dtype, a layout and a rounding, so that all combinations come up in turn."""
    return zip(cases, itertools.cycle(itertools.product(ROUNDINGS, LAYOUTS, DTYPES)), strict=False)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp4_e2m1", "nvfp4"])
def test_tails(backend, format):
    tails = [*range(1, 20), 24, 31, 32, 33, 64, 66, 127, 128, 255, 256, 258, 512, 513, 514, 520, 1350]
    cases = [(length, tail) for tail in tails if tail % 2 == 0 or "fp8" in format for length in (96, 40, 35)]
    for index, ((length, tail), (rounding, layout, _)) in thinned(enumerate(mixed(cases)), backend):
        x = draw(2, length, tail, dtype=DTYPES[index % 7 % 3])
        check(x, backend.device, format, axis=1, scale_layout=layout, rounding=rounding)


@pytest.mark.parametrize("format", ["int8", "fp4_e1m2"])
def test_block_sizes(backend, format):
    cases = itertools.product([64, 96, 512, 1024], [(), (2,), (6,), (24,), (34,)], [0, 16, 6])
    for (size, tail, extra), (_, layout, dtype) in thinned(mixed(cases), backend):
        x = draw(1 if tail else 3, 2 * size + extra, *tail, dtype=dtype)
        check(x, backend.device, format, axis=1, block_size=size, scale_layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ["fp8_e5m2", "nvfp4"])
def test_every_axis_of_small_and_empty_shapes(backend, format, layout):
    for shape in [(2,), (34,), (130, 48), (3, 33, 1, 70), (0, 32), (32, 0), (4, 0, 2), (1, 1, 2, 1, 3, 1, 2)]:
        for axis in range(len(shape)):
            check(draw(*shape), backend.device, format, axis=axis, scale_layout=layout)
    check(draw(), backend.device, "fp8_e5m2", scale_layout=layout)


@pytest.mark.parametrize("format", ["fp6_e2m3", "nvfp4"])
def test_strides(backend, format):
    views = [
        lambda x: x[..., :64],
        lambda x: x[..., 1:65],
        lambda x: x[:, :64],
        lambda x: x[::2],
        lambda x: x[..., ::2],
        lambda x: x.permute(2, 1, 0),
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x[..., :1].expand(-1, -1, 32),
        lambda x: x.flatten()[1 : 1 + 64 * 64].view(64, 32, 2),
    ]
    for view, axis in thinned(itertools.product(views, range(3)), backend):
        check(draw(4, 70, 80), backend.device, format, view=view, axis=axis)


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_tensors_of_many_tiles(backend, format):
    for shape, axis in [((37, 4128), 1), ((5, 4128, 6), 1), ((100, 2056), 0), ((1500, 32, 2), 1)]:
        for layout in ("plain", "swizzled"):
            check(draw(*shape), backend.device, format, axis=axis, scale_layout=layout)


@pytest.mark.parametrize("place", [0, 6, 40001, 79995, 79997])
def test_the_tensor_scale_sees_every_element(backend, place):
    x = torch.ones(79999, dtype=torch.bfloat16, device=backend.device)[1:]
    x[place] = -2688 * 4
    assert ridgeline.mx_quantize(x, "nvfp4").tensor_scale == 4


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp4_e2m1"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 64), 1), ((3, 38), 1), ((3, 64, 6), 1), ((33, 520), 0)])
@pytest.mark.parametrize("offset", [16, 3])
def test_the_library_writes_all_of_its_outputs_and_nothing_else(backend, format, shape, axis, offset):
    x = draw(*shape).to(backend.device)
    for number, layout in enumerate(LAYOUTS):
        expected = ridgeline.mx_quantize(x, format, axis=axis, scale_layout=layout)
        parts = expected.data, expected.scales
        buffers = [x.new_full((offset + part.numel() + 64,), 0xA5, dtype=torch.uint8) for part in parts]
        views = [buffer[offset:-64].view(part.shape) for buffer, part in zip(buffers, parts, strict=True)]
        blocking = axis, FORMATS.index(format), 32, number
        ridgeline._library.native.mx_quantize(x, None, *blocking, 0, 0, 0, 0, *views)
        for buffer, part in zip(buffers, parts, strict=True):
            assert_equal(buffer, torch.nn.functional.pad(raw(part).flatten(), (offset, 64), value=0xA5), layout)
        values = ridgeline.mx_dequantize(expected)
        assert_equal(ridgeline.mx_dequantize(MXTensor(*views, format, axis, scale_layout=layout)), values, layout)
        transposed = values.new_empty(shape[::-1]).permute(*reversed(range(len(shape))))
        ridgeline._library.native.mx_dequantize(*views, None, *blocking, transposed)
        assert_equal(transposed, values, layout)


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp4_e2m1", "nvfp4"])
def test_each_gpu_schedule(format):
    shapes = [(3, 80), (3, 38), (3, 96, 6), (3, 40, 2), (2, 35, 34), (1, 40, 520), (1, 33, 514), (9, 4128)]
    for shape, (_, layout, dtype) in mixed(shapes):
        for block_size in [None] if format == "nvfp4" else [32, 96]:
            check(draw(*shape, dtype=dtype), "cuda", format, axis=1, scale_layout=layout, block_size=block_size)
