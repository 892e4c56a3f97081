import torch.nn.functional as F

from conformance import schedules
from conformance.entry import Operator, Refusal

EPS = 1e-5


def rms(*, weighted=True, **options):
    def form(draw, rows, width):
        weight = draw.weight(width) if weighted else None
        return {"input": draw.data(rows, width), "normalized_shape": (width,), "weight": weight, "eps": EPS, **options}

    return form


def added(**options):
    def form(draw, rows, width):
        arguments = rms(**options)(draw, rows, width) | {"residual": draw.data(rows, width)}
        del arguments["normalized_shape"]
        return arguments

    return form


def layer(*, weighted=True, biased=True):
    def form(draw, rows, width):
        return rms(weighted=weighted)(draw, rows, width) | {"bias": draw.bias(width) if biased else None}

    return form


def heads(form):
    """The same call with rows numbered by two dimensions, and an epsilon large enough to matter."""

    def reshaped(draw, rows, width):
        pairs = (rows + 1) // 2
        arguments = form(draw, 2 * pairs, width) | {"eps": 0.1}
        return arguments | {n: arguments[n].unflatten(0, (pairs, 2)) for n in ("input", "residual") if n in arguments}

    return reshaped


def two_axes(form):
    """The same call normalised over two dimensions."""

    def reshaped(draw, rows, width):
        outer = next((factor for factor in (2, 3, 5, 7) if width % factor == 0), 1)
        shape = (outer, width // outer)
        arguments = form(draw, rows, width) | {"normalized_shape": shape}
        return arguments | {n: arguments[n].unflatten(-1, shape) for n in ("input", "weight", "bias") if n in arguments}

    return reshaped


def pytorch_rms_norm(input, normalized_shape, weight, eps, weight_offset=0.0, round_before_weight=False):
    if weight is None or not (weight_offset or round_before_weight):
        return F.rms_norm(input, normalized_shape, weight, eps)
    if round_before_weight:
        return F.rms_norm(input, normalized_shape, None, eps) * (weight + weight_offset)
    return F.rms_norm(input.float(), normalized_shape, weight.float() + weight_offset, eps).to(input.dtype)


def pytorch_add_rms_norm(input, residual, **options):
    total = input + residual
    return pytorch_rms_norm(total, total.shape[-1:], **options), total


def grouped(groups, channels_each, *, affine=True, images=False, activation=None):
    """About `rows` groups in all, of about `width` elements each."""

    def form(draw, rows, width):
        channels = groups * channels_each
        positions = -(-width // channels_each)
        spatial = (2, (positions + 1) // 2) if images else (positions,)
        return {
            "input": draw.data(-(-rows // groups), channels, *spatial),
            "num_groups": groups,
            "weight": draw.weight(channels) if affine else None,
            "bias": draw.bias(channels) if affine else None,
            "activation": activation,
        }

    return form


def pytorch_group_norm(input, num_groups, weight, bias, activation):
    result = F.group_norm(input, num_groups, weight, bias)
    return F.silu(result) if activation else result


NORM = {"sizes": schedules.ROWS, "min_width": 3, "batch_invariant": True}
SHORT_WEIGHT = {"short weight": Refusal(lambda a: {"weight": a["weight"][:7]}, ("weight", "7"))}
SHORT_BIAS = {"short bias": Refusal(lambda a: {"bias": a["bias"][:7]}, ("bias", "7"))}
WRONG_SHAPE = {"wrong shape": Refusal(lambda a: {"normalized_shape": (15,)}, ("normalized_shape", "15"))}

ENTRIES = [
    Operator(
        "rms_norm",
        {
            "weighted": rms(),
            "bare": rms(weighted=False),
            "gemma heads": heads(rms(weight_offset=1.0)),
            "llama": rms(round_before_weight=True),
            "two axes": two_axes(rms()),
        },
        refusals=SHORT_WEIGHT | WRONG_SHAPE,
        differentiable=("input", "weight"),
        weights=("weight",),
        batched=("input",),
        in_place=(("input",),),
        pytorch=pytorch_rms_norm,
        autocasts_like_pytorch=True,
        **NORM,
    ),
    Operator(
        "add_rms_norm",
        {
            "weighted": added(),
            "bare": added(weighted=False),
            "gemma heads": heads(added(weight_offset=1.0)),
            "llama": added(round_before_weight=True),
        },
        refusals=SHORT_WEIGHT
        | {"short residual": Refusal(lambda a: {"residual": a["residual"][:5]}, ("residual", "5"))},
        outputs=2,
        differentiable=("input", "residual", "weight"),
        weights=("weight",),
        batched=("input", "residual"),
        in_place=(("input", "residual"), ("residual", "input")),
        pytorch=pytorch_add_rms_norm,
        **NORM,
    ),
    Operator(
        "layer_norm",
        {
            "affine": layer(),
            "bare": layer(weighted=False, biased=False),
            "weighted heads": heads(layer(biased=False)),
            "biased": layer(weighted=False),
            "two axes": two_axes(layer()),
        },
        refusals=SHORT_WEIGHT | SHORT_BIAS | WRONG_SHAPE,
        differentiable=("input", "weight", "bias"),
        weights=("weight", "bias"),
        batched=("input",),
        in_place=(("input",),),
        pytorch=F.layer_norm,
        autocasts_like_pytorch=True,
        **NORM,
    ),
    Operator(
        "group_norm",
        {
            "silu images": grouped(2, 4, images=True, activation="silu"),
            "three channels a group": grouped(4, 3),
            "one channel a group": grouped(3, 1, activation="silu"),
            "one bare group": grouped(1, 8, affine=False),
            "ten channels a group": grouped(4, 10, images=True),
        },
        refusals=SHORT_WEIGHT
        | SHORT_BIAS
        | {
            "groups that do not divide": Refusal(lambda a: {"num_groups": 3}, ("num_groups", "3")),
            "no groups": Refusal(lambda a: {"num_groups": 0}, ("num_groups", "0")),
            "unknown activation": Refusal(lambda a: {"activation": "relu"}, ("activation", "relu")),
        },
        differentiable=("input", "weight", "bias"),
        weights=("weight", "bias"),
        batched=("input",),
        main_layouts=("channels_last",),
        pytorch=pytorch_group_norm,
        autocasts_like_pytorch=True,
        **NORM,
    ),
]
