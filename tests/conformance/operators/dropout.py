from conformance import schedules
from conformance.entry import Operator, Refusal
from ridgeline import reference

ENTRIES = [
    Operator(
        "dropout",
        {
            "a tenth": lambda draw, rows, width: {"input": draw.data(rows, width), "p": 0.1},
            "most of rank 3": lambda draw, rows, width: {"input": draw.data(rows, 2, width), "p": 0.7},
        },
        sizes=schedules.MAP,
        refusals={
            "p above one": Refusal(lambda a: {"p": 1.5}, ("p", "1.5")),
            "negative p": Refusal(lambda a: {"p": -0.25}, ("p", "-0.25")),
            "p of NaN": Refusal(lambda a: {"p": float("nan")}, ("p", "nan")),
        },
        differentiable=("input",),
        random=True,
        definition=reference.seeded_dropout,
    )
]
