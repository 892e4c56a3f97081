import functools

import torch.nn.functional as F

from conformance import schedules
from conformance.entry import Operator, Refusal

ACTIVATIONS = {
    None: lambda values: values,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
UNKNOWN_APPROXIMATION = Refusal(lambda a: {"approximate": "cubic"}, ("approximate", "cubic"))


def plain(**options):
    return lambda draw, rows, width: {"input": draw.data(rows, width, scale=2), **options}


def rank_four(draw, rows, width):
    return {"input": draw.data(rows, 1, 2, width, scale=2)}


def gated(**options):
    return lambda draw, rows, width: {"gate": draw.data(rows, width, scale=2), "up": draw.data(rows, width), **options}


def halves(**options):
    return lambda draw, rows, width: {"gate": draw.data(rows, 2 * width, scale=2), **options}


def broadcasting(draw, rows, width):
    return {"gate": draw.data(rows, 1, width, scale=2), "up": draw.data(2, width)}


def pytorch_gated(activation):
    def call(gate, up=None, **options):
        gate, up = gate.tensor_split(2, -1) if up is None else (gate, up)
        return activation(gate, **options) * up

    return call


def biased(activation):
    def form(draw, rows, width):
        return {"input": draw.data(rows, width), "bias": draw.bias(width), "activation": activation}

    return form


def biased_channels(activation):
    def form(draw, rows, width):
        return {"input": draw.data(rows, 3, width), "bias": draw.bias(3), "dim": 1, "activation": activation}

    return form


def pytorch_bias_add(input, bias, dim=-1, activation=None):
    return ACTIVATIONS[activation]((input.movedim(dim, -1) + bias).movedim(-1, dim))


UNARY = {"sizes": schedules.MAP, "differentiable": ("input",), "batched": ("input",), "in_place": (("input",),)}
GATED = {
    "sizes": schedules.MAP,
    "differentiable": ("gate", "up"),
    "batched": ("gate", "up"),
    "in_place": (("gate",), ("up",)),
}
GATED_REFUSALS = {
    "shapes that do not broadcast": Refusal(lambda a: {"up": a["up"][:, :15]}, ("up", "15")),
    "odd width to halve": Refusal(lambda a: {"gate": a["gate"][:, :15], "up": None}, ("gate", "15")),
}

ENTRIES = [
    Operator("silu", {"plain": plain(), "rank 4": rank_four}, refusals={}, pytorch=F.silu, **UNARY),
    Operator(
        "gelu",
        {"erf": plain(), "tanh": plain(approximate="tanh"), "rank 4": rank_four},
        refusals={"unknown approximation": UNKNOWN_APPROXIMATION},
        pytorch=F.gelu,
        **UNARY,
    ),
    Operator(
        "swiglu",
        {"pair": gated(), "halves": halves(), "broadcasting": broadcasting},
        refusals=GATED_REFUSALS,
        pytorch=pytorch_gated(F.silu),
        **GATED,
    ),
    Operator(
        "geglu",
        {
            "erf": gated(),
            "tanh": gated(approximate="tanh"),
            "tanh halves": halves(approximate="tanh"),
            "broadcasting": broadcasting,
        },
        refusals=GATED_REFUSALS | {"unknown approximation": UNKNOWN_APPROXIMATION},
        pytorch=pytorch_gated(F.gelu),
        **GATED,
    ),
    Operator(
        "bias_add",
        {
            "gelu": biased("gelu"),
            "plain": biased(None),
            "gelu_tanh": biased("gelu_tanh"),
            "silu channels": biased_channels("silu"),
            "plain channels": biased_channels(None),
        },
        sizes=schedules.MAP,
        refusals={
            "short bias": Refusal(lambda a: {"bias": a["bias"][:15]}, ("bias", "15")),
            "dim out of range": Refusal(lambda a: {"dim": 7}, ("dim", "7"), IndexError),
            "unknown activation": Refusal(lambda a: {"activation": "relu"}, ("activation", "relu")),
        },
        differentiable=("input", "bias"),
        weights=("bias",),
        batched=("input",),
        in_place=(("input",),),
        pytorch=pytorch_bias_add,
    ),
]
