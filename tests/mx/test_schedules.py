"""Axes, tails, block sizes, layouts and strides."""

import itertools
import math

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
        lambda x: x.transpose(0, 1),
        lambda x: x.permute(2, 0, 1),
        lambda x: x.permute(1, 2, 0),
        lambda x: x.mT,
        lambda x: x[::2, ::3, ::5].mT,
        lambda x: x[:, :1].expand(-1, 40, -1).mT,
    ]
    for view, axis in thinned(itertools.product(views, range(3)), backend):
        check(draw(4, 70, 80), backend.device, format, view=view, axis=axis)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp4_e2m1", "nvfp4"])
def test_transposed_matrices(backend, format):
    shapes = [(8, 8), (6, 40), (136, 264), (2, 70, 33), (3, 64, 72), (10, 1100), (1096, 24), (600, 130)]
    cases = itertools.product(shapes, (-1, -2), [None] if format == "nvfp4" else [32, 96, 1024])
    for index, ((shape, axis, size), (rounding, layout, _)) in thinned(enumerate(mixed(cases)), backend):
        x = draw(*shape, dtype=DTYPES[index % 7 % 3])
        options = {"axis": axis, "block_size": size, "scale_layout": layout, "rounding": rounding}
        if index % 2:
            x.view(-1)[[3, -50]] = torch.tensor([math.nan, -math.inf], dtype=x.dtype)
            options["tensor_scale"] = 0.01 if format == "nvfp4" else None
        check(x, backend.device, format, view=lambda x: x.mT, **options)


def test_strides_that_do_not_merge(backend):
    x = draw(3, 2, 3, 4, 2, 35, 3, 6)
    for order in [(7, 6, 5, 4, 3, 2, 1, 0), (1, 0, 3, 2, 5, 4, 7, 6), (4, 2, 0, 6, 3, 1, 7, 5)]:
        for axis in (0, order.index(5), 7):
            check(x, backend.device, "int8", view=lambda x, order=order: x.permute(order), axis=axis)
    for view in (lambda x: x[:, :-1].T, lambda x: x[1:, 1:].T, lambda x: x[:, ::2], lambda x: x[:, :64]):
        for axis in range(2):
            check(draw(600, 1040), backend.device, "fp8_e4m3", view=view, axis=axis)


@pytest.mark.cuda
def test_no_view_takes_a_temporary():
    x = draw(1024, 2048).cuda()
    for view in (x.T, x[:, ::2], x[:, :1000], x.view(32, 32, -1).transpose(0, 1)):
        for call in (
            lambda x: ridgeline.mx_quantize(x, "nvfp4"),
            lambda x: ridgeline.mx_quantize(x, "fp4_e2m1", axis=0),
            lambda x: ridgeline.rms_norm_mx(x, None, 1e-6, "fp4_e2m1"),
            lambda x: ridgeline.swiglu_mx(x, x, "fp4_e2m1"),
        ):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            call(view)
            assert torch.cuda.max_memory_allocated() - before < view.numel()


@pytest.mark.parametrize("format", ["fp8_e4m3", "nvfp4"])
def test_tensors_of_many_tiles(backend, format):
    for shape, axis in [((37, 4128), 1), ((5, 4128, 6), 1), ((100, 2056), 0), ((1500, 32, 2), 1)]:
        for layout in ("plain", "swizzled"):
            check(draw(*shape), backend.device, format, axis=axis, scale_layout=layout)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_enough_rows_for_larger_blocks_of_threads(dtype):
    x = torch.randn(8195, 4112, device="cuda", dtype=dtype)
    halves = [ridgeline.mx_quantize(half, "fp4_e2m1").state_dict() for half in x.tensor_split(2)]
    whole = ridgeline.mx_quantize(x, "fp4_e2m1").state_dict()
    for part in ("data", "scales"):
        assert_equal(whole[part], torch.cat([half[part] for half in halves]), part)


@pytest.mark.parametrize("place", [0, 6, 40001, 79995, 79997])
def test_the_tensor_scale_sees_every_element(backend, place):
    x = torch.ones(79999, dtype=torch.bfloat16, device=backend.device)[1:]
    x[place] = -2688 * 4
    assert ridgeline.mx_quantize(x, "nvfp4").tensor_scale == 4
    padded = torch.nn.functional.pad(x.view(-1, 398), (0, 2), value=math.inf)[:, :-2]
    stepped = torch.stack([x, x * math.inf], 1)[:, 0]
    for view in (padded, stepped):
        assert ridgeline.mx_quantize(view, "nvfp4").tensor_scale == 4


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
    for shape, (_, layout, dtype) in mixed([(40, 136), (2, 34, 9)]):
        for view, axis in itertools.product([lambda x: x.mT, lambda x: x[..., ::2, :].mT[..., :4]], (-1, -2)):
            check(draw(*shape, dtype=dtype), "cuda", format, view=view, axis=axis, scale_layout=layout)
