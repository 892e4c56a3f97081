"""What only the CPU's engines do."""

import math
import mmap
import re
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import ridgeline
from conformance.accuracy import assert_accurate, same_bits
from conformance.backends import CPUS
from ridgeline._library import native

pytestmark = pytest.mark.cpu
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")


on_each_backend = pytest.mark.parametrize("backend", CPUS, ids=lambda backend: backend.name)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def with_gradient(function, x, grad):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), *torch.autograd.grad(y, x, grad)


def all_same(first, second):
    return all(same_bits(a, b) for a, b in zip(first, second, strict=True))


ABREAST_WIDTHS = (1, 2, 3, 7, 16, 21, 63, 64, 65, 150, 256, 512, 2047, 2048, 2049, 4200, 8192, 8193)


@on_each_backend
@pytest.mark.parametrize("function", [ridgeline.softmax, ridgeline.log_softmax])
def test_rows_abreast_have_the_bits_of_rows_alone(function, backend):
    with backend.selected():
        for width in ABREAST_WIDTHS:
            x, grad = torch.randn(2, width, 85)
            abreast = with_gradient(partial(function, dim=0), x, grad)
            alone = with_gradient(partial(function, dim=1), x.T.contiguous(), grad.T.contiguous())
            assert all_same(abreast, (result.T for result in alone)), f"width {width}"


@on_each_backend
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 3.0}], ids=["plain", "general"])
def test_pixels_abreast_have_the_losses_of_rows_alone(options, backend):
    with backend.selected():
        for classes in ABREAST_WIDTHS:
            x, grad, labels = torch.randn(1, classes, 85), torch.randn(85), torch.randint(-1, classes, (85,))
            loss = partial(ridgeline.cross_entropy, weight=torch.rand(classes), ignore_index=-1, reduction="none")
            losses, x_grad = with_gradient(partial(loss, target=labels[None], **options), x, grad[None])
            alone = with_gradient(partial(loss, target=labels, **options), x[0].T.contiguous(), grad)
            assert all_same((losses[0], x_grad[0].T), alone), f"{classes} classes"


ROW_FUNCTIONS = {
    "softmax": ridgeline.softmax,
    "log_softmax": ridgeline.log_softmax,
    "rms_norm": lambda x, **out: ridgeline.rms_norm(x, x.size(-1), **out),
    "layer_norm": lambda x, **out: ridgeline.layer_norm(x, x.size(-1), **out),
    "add_rms_norm": lambda x, out=None: ridgeline.add_rms_norm(x, x, out=None if out is None else (out, None))[0],
}


@on_each_backend
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_row_that_threads_share_has_the_bits_of_one_threads(name, backend):
    function = ROW_FUNCTIONS[name]
    for shape in ((1, 65536), (2, 100003), (1, 2**18 + 1)):
        x, grad = torch.randn(2, *shape) * torch.linspace(1, 9, shape[1])
        with backend.selected():
            with threads(1):
                alone = with_gradient(function, x, grad)
            with threads(5):
                assert all_same(with_gradient(function, x, grad), alone)
                assert same_bits(function(x, out=x), alone[0])


@on_each_backend
def test_a_sample_that_threads_share_in_bands_has_the_bits_of_one_threads(backend):
    x, grad = (torch.randn(1, 9, 9, 1312).permute(0, 3, 1, 2) for _ in range(2))
    function = partial(ridgeline.group_norm, num_groups=32, weight=torch.randn(1312), activation="silu")
    with backend.selected():
        with threads(1):
            alone = with_gradient(function, x, grad)
        with threads(5):
            assert all_same(with_gradient(function, x, grad), alone)


def gated_gradient(x, out):
    native.swiglu_backward(x, x, x, torch.zeros_like(x), out)


def norm_gradient(x, out):
    native.layer_norm_backward(x, x, None, 1, 1e-5, out, torch.empty(x.size(-1)), None)


@on_each_backend
@pytest.mark.parametrize(
    ("function", "dtype", "width"),
    [
        (ridgeline.softmax, torch.float32, 50257),
        (ridgeline.softmax, torch.bfloat16, 4099),
        (ROW_FUNCTIONS["rms_norm"], torch.float16, 128),
        (ridgeline.silu, torch.bfloat16, 1001),
        (gated_gradient, torch.float32, 1024),
        (norm_gradient, torch.float32, 1031),
    ],
)
def test_writing_past_the_cache_changes_no_bit(function, dtype, width, backend):
    cache = int(CACHE_SIZE.read_text().strip().removesuffix("K")) << 10 if CACHE_SIZE.exists() else 64 << 20
    block = torch.randn(2**18 // width, width, dtype=dtype)
    x = block.repeat(cache // 2 // block.nbytes + 1, 1)
    expected, buffer = torch.empty_like(block), torch.zeros(x.numel() + 128, dtype=dtype)
    with backend.selected(), threads(1):
        function(block, out=expected)
        for offset in (64, 8):
            out = buffer.zero_()[offset : offset + x.numel()]
            function(x, out=out.view_as(x))
            assert all(torch.equal(piece, expected) for piece in out.view(-1, *block.shape))
            assert not buffer[:offset].any() and not buffer[offset + x.numel() :].any()


@on_each_backend
def test_bfloat16_results_round_to_even_down_to_subnormals(backend):
    x = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    half_step = (x.view(torch.int16).int() << 16 | 0x8000).view(torch.float32) - x.float()
    with backend.selected():
        assert same_bits(ridgeline.bias_add(x, half_step), (x.float() + half_step).bfloat16())


def asks_for_huge_pages(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))
    return "hg" in flags.split()


@pytest.mark.skipif(not HUGE_PAGES.exists(), reason="this kernel has no transparent huge pages")
def test_only_a_fresh_dense_output_asks_for_huge_pages():
    def fresh(*shape):
        return torch.frombuffer(mmap.mmap(-1, 4 * math.prod(shape), mmap.MAP_PRIVATE), dtype=torch.float32).view(shape)

    x = torch.zeros(()).expand(2048, 4096)
    assert asks_for_huge_pages(ridgeline.silu(x, out=fresh(2048, 4096)))
    assert not asks_for_huge_pages(ridgeline.silu(x, out=fresh(2048, 4096).fill_(1)))
    assert not asks_for_huge_pages(ridgeline.silu(x, out=fresh(2048, 4100)[:, :4096]))


def test_a_column_sum_of_nearly_equal_terms():
    """A classifier's bias gets this gradient while its logits are uniform."""
    labels = torch.randint(1000, (2048,), generator=torch.Generator().manual_seed(0))
    incoming = (1 / 1000 - torch.nn.functional.one_hot(labels, 1000)) / 2048
    bias = torch.zeros(1000, requires_grad=True)
    (ours,) = torch.autograd.grad(ridgeline.bias_add(torch.zeros_like(incoming), bias), bias, incoming)
    assert_accurate(ours, incoming.double().sum(0), incoming.sum(0))
