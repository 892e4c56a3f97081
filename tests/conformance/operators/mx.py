from conformance import schedules
from conformance.entry import Operator, Refusal
from mx.support import assert_equal


def same_but_for_nan_payloads(results, expected, arguments):
    for name, result in results.items():
        assert_equal(result, expected[name], name)


# It runs both mx_quantize and mx_dequantize. tests/mx/ compares the bytes between them.
ENTRIES = [
    Operator(
        "mx_fake_quantize",
        {
            "last axis": lambda draw, rows, width: {"input": draw.data(rows, width), "format": "fp8_e4m3"},
            "inner axis": lambda draw, rows, width: {
                "input": draw.data(rows, width, 2),
                "format": "fp4_e2m1",
                "axis": 1,
            },
        },
        sizes=schedules.MAP,
        refusals={
            "unknown format": Refusal(lambda a: {"format": "fp5"}, ("format", "fp5", "fp8_e4m3", "nvfp4")),
            "bad block size": Refusal(lambda a: {"block_size": 48}, ("block_size", "48", "multiple of 32")),
            "axis too large": Refusal(lambda a: {"axis": 2}, ("axis", "2"), IndexError),
        },
        differentiable=("input",),
        batched=("input",),
        batch_invariant=True,
        exact=True,
        compare=same_but_for_nan_payloads,
    )
]
