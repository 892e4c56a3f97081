"""cumsum and topk. Their sizes follow src/{cpu,gpu}/scan/ and src/{cpu,gpu}/topk/."""

import math

import torch

from conformance.entry import FLOATS, Operator, Refusal
from conformance.schedules import Sizes, around, with_rows

DTYPES = (torch.float32, torch.int32, torch.int64, *FLOATS[1:])
BAD_DIMS = {
    "dim too large": Refusal(lambda a: {"dim": 2}, ("dim", "2"), IndexError),
    "dim too small": Refusal(lambda a: {"dim": -3}, ("dim", "-3"), IndexError),
}


def skewed(draw, *shape):
    """Nearly all values are equal or adjacent, and a few are far larger."""
    return (1 + torch.exp(4 * draw.normal(*shape) - 12)).clamp(max=100).to(draw.dtype)


def filled(value):
    """Integers have no NaN, and take their largest value."""

    def data(draw, *shape):
        representable = draw.dtype.is_floating_point or math.isfinite(value)
        return torch.full(shape, value if representable else torch.iinfo(draw.dtype).max, dtype=draw.dtype)

    return data


DATA = {
    "random": lambda draw, *shape: draw.data(*shape),
    "sorted": lambda draw, *shape: draw.data(*shape).sort().values,
    "reversed": lambda draw, *shape: draw.data(*shape).sort(descending=True).values,
    "constant": filled(1.1),
    "all NaN": filled(math.nan),
    "skewed": skewed,
}


def summing(data="random", **options):
    return lambda draw, rows, width: {"input": DATA[data](draw, rows, width), "dim": -1, **options}


def summing_in_own_dtype(draw, rows, width):
    return summing(dtype=None if draw.dtype.is_floating_point else draw.dtype)(draw, rows, width)


def summing_inner_axis(**options):
    return lambda draw, rows, width: {"input": draw.data(2, width, rows), "dim": 1, **options}


def summing_to_other_dtype(draw, rows, width):
    dtype = torch.float32 if draw.dtype.is_floating_point else torch.int32
    return {"input": draw.data(rows, width), "dim": 1, "dtype": dtype, "exclusive": True}


def scan_schedules(device, pack):
    if device == "cpu":
        return [(9, 24), (70, 7), (3, 16384 + 5), (2, 3 * 16384 + 6), (1030, 40)]
    return [(9, 24), (70, 8), (5, 1028), (2, 2 * 8192 + 4), (1, 8 * 8192 + 4), (40, 1100)]


def scan_thresholds(device, pack):
    if device == "cpu":
        edges = with_rows([1, 2, *around([4, 8, 12, 16, 64, 128, 256]), 100])
        return [*edges, *[(1, width) for width in around([16384, 32768])], (4, 9000), (5, 9000), (1025, 35)]
    edges = with_rows([1, 2, *around([4, 16, 32, 128, 256, 1024, 4096, 8192]), 100])
    return [*edges, (1, 8 * 8192), (1, 8 * 8192 + 1), (1, 33 * 8192 + 4), (36, 4100), (2053, 67), (264, 520)]


def selecting(count, data="random", **options):
    """`count(width)` is k, as far as the row allows."""
    return lambda draw, rows, width: {
        "input": DATA[data](draw, rows, width),
        "k": min(count(width), width),
        "dim": -1,
        **options,
    }


def selecting_inner_axis(draw, rows, width):
    return {"input": draw.data(2, width, rows), "k": min(5, width), "dim": 1}


def selection_schedules(device, pack):
    if device == "cpu":
        return [(9, 24), (5, 300), (3, 2 * 8192 + 5), (1, 70000)]
    return [(9, 24), (5, 300), (2, 1100)]


def selection_thresholds(device, pack):
    if device == "cpu":
        return [*with_rows([1, 2, *around([16, 32, 64, 256]), 100, 1000, *around([8192])]), (1, 65537), (67, 1025)]
    return [*with_rows([1, 2, *around([32, 128, 256, 1024, 2048, 16384]), 100]), (2, 9000), (1, 151936), (300, 2100)]


def same_selection(results, expected, arguments):
    """Nothing is rounded. The bits are not compared, because PyTorch's gather changes those of a bfloat16 NaN."""
    for name, truth in expected.items():
        ours = results[name].to(truth.dtype)
        torch.testing.assert_close(ours, truth, rtol=0, atol=0, equal_nan=True, msg=f"{name} differs")


ENTRIES = [
    Operator(
        "cumsum",
        {
            "last axis": summing_in_own_dtype,
            "inner axis": summing_inner_axis(),
            "backwards": summing(reverse=True),
            "exclusive, backwards, inner axis": summing_inner_axis(exclusive=True, reverse=True),
            "exclusive, to another dtype": summing_to_other_dtype,
            **{data: summing(data) for data in list(DATA)[1:]},
        },
        sizes=Sizes(scan_thresholds, scan_schedules),
        refusals=BAD_DIMS,
        dtypes=DTYPES,
        differentiable=("input",),
        batched=("input",),
        in_place=(("input",),),
        pytorch=torch.cumsum,
        autocasts_like_pytorch=True,
        error_bound=lambda name, dtype: max(1e-6, torch.finfo(dtype).eps),
    ),
    Operator(
        "topk",
        {
            "a few": selecting(lambda width: 8),
            "inner axis": selecting_inner_axis,
            "the smallest third": selecting(lambda width: width // 3, largest=False),
            "unsorted": selecting(lambda width: 70, sorted=False),
            "all": selecting(lambda width: width),
            **{data: selecting(lambda width: max(width // 20, 3), data) for data in list(DATA)[1:]},
        },
        sizes=Sizes(selection_thresholds, selection_schedules),
        refusals={
            **BAD_DIMS,
            "k too large": Refusal(lambda a: {"k": 17}, ("k", "17", "16")),
            "negative k": Refusal(lambda a: {"k": -1}, ("k", "-1")),
        },
        dtypes=DTYPES,
        differentiable=("input",),
        batched=("input",),
        outputs=2,
        compare=same_selection,
    ),
]
