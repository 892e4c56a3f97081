"""More than 2^32 elements: a small batch is repeated, and every repeat must give that batch's results."""

import gc

import pytest
import torch

from conformance.accuracy import assert_accurate, shortfall
from conformance.cases import differentiate, draw_arguments, on_device, usual_case
from conformance.operators import each_operator
from ridgeline import dropout, reference

# One worker runs them all, one after another.
pytestmark = [pytest.mark.huge, pytest.mark.xdist_group("huge"), pytest.mark.usefixtures("room")]

ELEMENTS = 2**32
NEEDED_BYTES = 60 * 10**9
# Does not divide 2^31, so an offset that wraps lands on other values.
PERIOD_ROWS = 251


@pytest.fixture
def room(device):
    if device == "cuda" and torch.cuda.get_device_properties(device).total_memory < NEEDED_BYTES:
        pytest.skip("too little GPU memory")
    yield
    if device == "cuda":
        torch.cuda.empty_cache()


def themselves(outputs):
    """The outputs serve as their own gradients, which takes no more memory."""
    return {name: output.detach() for name, output in outputs.items() if output.requires_grad}


@each_operator(lambda operator: operator.batched)
def test_over_four_billion_elements(operator, device):
    gc.collect()  # the traceback of a failure holds that case's tensors
    dtype = torch.bfloat16 if torch.bfloat16 in operator.dtypes else operator.dtypes[0]
    small = on_device(draw_arguments(operator, usual_case(operator, PERIOD_ROWS, 256, dtype=dtype)), device)
    repeats = ELEMENTS // small[operator.batched[0]].numel() + 2
    huge = small | {name: small[name].expand(repeats, *small[name].shape).flatten(0, 1) for name in operator.batched}
    names = [name for name in operator.differentiable if small.get(name) is not None]

    expected, results = (differentiate(operator.ours, arguments, names, themselves) for arguments in (small, huge))
    del huge
    for name, alone in expected.items():
        if results[name].shape == alone.shape:  # the gradient of a parameter sums over the repeats
            bound = operator.error_bound and operator.error_bound(name, alone.dtype)
            complaint = shortfall(results[name].cpu(), repeats * alone.double().cpu(), error_bound=bound)
            assert complaint is None, f"{name} {complaint}"
            continue
        periods = results.pop(name).unflatten(0, (repeats, -1))
        if alone.itemsize == 1:  # PyTorch cannot order its 8-bit floats
            periods, alone = periods.view(torch.uint8), alone.view(torch.uint8)
        # The extremes over all repeats bound each of them, and need no copy.
        for extreme in (periods.amin(0), periods.amax(0)):
            if alone.is_floating_point():
                assert_accurate(extreme, alone)
            else:
                assert torch.equal(extreme, alone)


def test_dropout_numbers_elements_beyond_four_billion(device):
    tail = 4096
    torch.manual_seed(0)
    seed = reference.draw_seed(torch.device(device)).cpu()
    torch.manual_seed(0)
    output = dropout(torch.ones(ELEMENTS + tail, dtype=torch.bfloat16, device=device), 0.5)
    words = reference.random.philox(seed, torch.arange(ELEMENTS // 4, (ELEMENTS + tail) // 4)).flatten()
    assert torch.equal(output[-tail:].cpu(), 2 * (words >> 8 >= 2**23).bfloat16())
