import torch

from conformance import schedules
from conformance.entry import Operator, Refusal


def last_axis(**options):
    return lambda draw, rows, width: {"input": draw.data(rows, width, scale=1.5), "dim": -1, **options}


def inner_axis(draw, rows, width):
    return {"input": draw.data(2, width, rows, scale=1.5), "dim": 1}


ENTRIES = [
    Operator(
        name,
        {"last axis": last_axis(), "inner axis": inner_axis, "to float32": last_axis(dtype=torch.float32)},
        sizes=schedules.ROWS,
        refusals={
            "dim too large": Refusal(lambda a: {"dim": 2}, ("dim", "2"), IndexError),
            "dim too small": Refusal(lambda a: {"dim": -3}, ("dim", "-3"), IndexError),
        },
        differentiable=("input",),
        batched=("input",),
        batch_invariant=True,
        in_place=(("input",),),
        pytorch=getattr(torch, name),
        autocasts_like_pytorch=True,
    )
    for name in ("softmax", "log_softmax")
]
