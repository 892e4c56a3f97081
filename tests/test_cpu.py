"""What only the CPU's engines do."""

import math
import mmap
import re
from pathlib import Path

import pytest
import torch

import ridgeline
from conformance.accuracy import same_bits
from conformance.backends import CPUS

pytestmark = pytest.mark.cpu
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


@pytest.mark.parametrize("backend", CPUS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("function", [ridgeline.softmax, ridgeline.log_softmax])
def test_rows_abreast_have_the_bits_of_rows_alone(function, backend):
    generator = torch.Generator().manual_seed(0)

    def results(x, grad, dim):
        x = x.contiguous().requires_grad_()
        y = function(x, dim)
        return y, *torch.autograd.grad(y, x, grad.contiguous())

    with backend.selected():
        for width in (1, 2, 3, 7, 16, 21, 63, 64, 65, 150, 256, 512, 2047, 2048, 2049):
            x, grad = torch.randn(2, width, 85, generator=generator)
            for abreast, alone in zip(results(x, grad, 0), results(x.T, grad.T, 1), strict=True):
                assert same_bits(abreast, alone.T), f"width {width}"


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
