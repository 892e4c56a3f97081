import math

import torch

from conformance import schedules
from conformance.entry import Operator, Refusal

# The bound of norm_fn, and so of every float32 result that follows from it.
PROJECTION_ERROR = 2e-5


def projection_bound(name, dtype):
    return PROJECTION_ERROR if dtype == torch.float32 else None


def residual_of(draw, rows, width, streams, inner):
    return draw.data(rows, *inner, streams, width)


def projection(streams, outputs, *, weighted=True, inner=(), **attributes):
    def form(draw, rows, width):
        return {
            "residual": residual_of(draw, rows, width, streams, inner),
            "fn": draw.normal(outputs, streams * width) / math.sqrt(streams * width),
            "weight": draw.weight(streams * width) if weighted else None,
            **attributes,
        }

    return form


def gated(streams, outputs, scale_shape, **options):
    def form(draw, rows, width):
        arguments = projection(streams, outputs, **options)(draw, rows, width)
        return arguments | {"scale": draw.uniform(*scale_shape, low=0.3, high=1), "base": draw.normal(outputs) / 2}

    return form


def pre(streams, **options):
    return gated(streams, streams * (streams + 2), (3,), **options)


def post(streams, inner=()):
    def form(draw, rows, width):
        return {
            "residual": residual_of(draw, rows, width, streams, inner),
            "layer_output": draw.data(rows, *inner, width).to(draw.weight_dtype),
            "post": draw.uniform(rows, *inner, streams, high=2),
            "comb": draw.uniform(rows, *inner, streams, streams),
        }

    return form


def thresholds(device, pack):
    if device == "cpu":  # vectors, backward panels and forward slices; then tiles and parts of tokens
        widths = (*schedules.around([16, 256]), 64, 1536, 1537, 2049)
        return [*((7, width) for width in widths), *((rows, 24) for rows in (1, 2, 3, 6, 24, 25, 481))]
    # Packs, steps, backward blocks, more warps to a slice, pieces of a token, and more slices than a cluster has.
    widths = (*schedules.around([8, 32, 256]), 264, 1024, 1032, 1792, 1800, 2056, 4096, 4104, 7168, 8192, 8200)
    tokens = (1, *schedules.around([16, 32, 64]), schedules.GPU_MANY_ROWS)
    large = [(6001, 40), (531, 1280), (131, 2056), (401, 4104), (40, 8200)]
    return [*((5, width) for width in widths), *((rows, 72) for rows in tokens), *large]


def one_per_schedule(device, pack):
    # On the GPU, test_hyper_connections.py has the schedules of the projection that only large cases reach.
    return [(9, 24), (5, 67), (50, 264), (2, 2056)] if device == "cpu" else [(5, 264), (67, 24)]


SIZES = schedules.Sizes(thresholds, one_per_schedule)

PROJECTION_REFUSALS = {
    "fn of another width": Refusal(lambda a: {"fn": a["fn"][:, :63]}, ("fn", "63")),
    "fn without rows": Refusal(lambda a: {"fn": a["fn"][0]}, ("fn", "64")),
    "short weight": Refusal(lambda a: {"weight": a["weight"][:16]}, ("weight", "16")),
    "nine streams": Refusal(lambda a: {"residual": a["residual"][:, :1].repeat(1, 9, 1)}, ("residual", "9")),
    "no streams": Refusal(lambda a: {"residual": a["residual"][0, 0]}, ("residual", "16")),
}
GATE_REFUSALS = PROJECTION_REFUSALS | {
    "fn of other rows": Refusal(lambda a: {"fn": a["fn"][:3]}, ("fn", "3")),
    "short base": Refusal(lambda a: {"base": a["base"][:3]}, ("base", "3")),
    "two scales": Refusal(lambda a: {"scale": torch.ones(2)}, ("scale", "2")),
}
PROJECTING = {
    "sizes": SIZES,
    "min_width": 4,
    "weights": ("weight",),
    "batched": ("residual",),
    "batch_invariant": True,
    "error_bound": projection_bound,
}
GATE_OPERANDS = ("residual", "fn", "scale", "base", "weight")

ENTRIES = [
    Operator(
        "norm_fn",
        {
            "usual": projection(4, 24),
            "no weight": projection(4, 24, weighted=False, eps=0.25),
            "one stream": projection(1, 3),
            "three streams in sequences": projection(3, 15, inner=(2,)),
            "most outputs": projection(8, 80, weighted=False),
            "odd outputs": projection(5, 35),
        },
        refusals=PROJECTION_REFUSALS
        | {"too many outputs": Refusal(lambda a: {"fn": torch.ones(81, 64)}, ("fn", "81"))},
        differentiable=("residual", "fn", "weight"),
        **PROJECTING,
    ),
    Operator(
        "mhc_pre",
        {
            "usual": pre(4),
            "other attributes": pre(4, weighted=False, eps=0.25, mix_eps=0.05, post_mult=1.5, sinkhorn_iters=1),
            "three streams in sequences": pre(3, inner=(2,), sinkhorn_iters=3),
            "seven streams": pre(7, weighted=False, sinkhorn_iters=2),
        },
        refusals=GATE_REFUSALS | {"no iterations": Refusal(lambda a: {"sinkhorn_iters": 0}, ("sinkhorn_iters", "0"))},
        outputs=3,
        differentiable=GATE_OPERANDS,
        **PROJECTING,
    ),
    Operator(
        "mhc_head",
        {
            "usual": gated(4, 4, (1,)),
            "eight streams": gated(8, 8, (), weighted=False, inner=(2,), eps=0.25, mix_eps=0.05),
        },
        refusals=GATE_REFUSALS,
        differentiable=GATE_OPERANDS,
        **PROJECTING,
    ),
    Operator(
        "mhc_post",
        {"usual": post(4), "three streams in sequences": post(3, (2,)), "eight streams": post(8)},
        sizes=SIZES,
        refusals={
            "narrow layer_output": Refusal(
                lambda a: {"layer_output": a["layer_output"][:, :15]}, ("layer_output", "15")
            ),
            "post of other streams": Refusal(lambda a: {"post": a["post"][:, :3]}, ("post", "3")),
            "comb of other tokens": Refusal(lambda a: {"comb": a["comb"][:5]}, ("comb", "5")),
        },
        differentiable=("residual", "layer_output", "post", "comb"),
        weights=("layer_output",),
        batched=("residual", "layer_output", "post", "comb"),
        batch_invariant=True,
    ),
]
