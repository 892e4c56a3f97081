"""A bad call raises an error that names the operator, the argument and its value, and writes nothing."""

import re

import pytest
import torch

from conformance.accuracy import same_bits
from conformance.cases import draw_arguments, needing_gradients, on_device, outputs_of, tensors_in, usual_case
from conformance.operators import OPERATORS, each_operator
from conformance.trial import check

with_out = each_operator(lambda operator: operator.in_place)


def good_arguments(operator, device):
    return on_device(draw_arguments(operator, usual_case(operator)), device)


def good_outs(operator, arguments):
    return [torch.full_like(output, 7) for output in outputs_of(operator.ours(**arguments)).values()]


def assert_refused(operator, arguments, outs=(), mentions=(), error=ValueError):
    watched = [tensor for tensor in (*tensors_in(arguments).values(), *outs) if tensor.layout == torch.strided]
    before = [tensor.clone() for tensor in watched]
    out = {"out": outs[0] if operator.outputs == 1 else tuple(outs)} if outs else {}
    with pytest.raises(error) as raised:
        operator.ours(**arguments, **out)
    for word in (operator.name, *mentions):
        assert re.search(rf"(?<![a-z0-9]){re.escape(word)}(?![0-9])", str(raised.value)), f"no {word!r} in the message"
    assert all(map(same_bits, watched, before)), "a refused call wrote something"


@pytest.mark.parametrize(
    ("operator", "refusal"),
    [pytest.param(op, r, id=f"{op}-{name}") for op in OPERATORS.values() for name, r in op.refusals.items()],
)
def test_bad_argument(operator, refusal, device):
    if device not in refusal.devices:
        pytest.skip("a device assertion, which ends the process")
    good = draw_arguments(operator, usual_case(operator))
    bad = on_device(good | refusal.change(good), device)
    assert_refused(operator, bad, (), refusal.mentions, refusal.error)
    trained = [name for name, t in tensors_in(bad).items() if name in operator.differentiable and t.is_floating_point()]
    assert_refused(operator, needing_gradients(bad, trained), (), refusal.mentions, refusal.error)
    if operator.takes_out:
        assert_refused(operator, bad, good_outs(operator, on_device(good, device)), (), refusal.error)
    check(operator, usual_case(operator), device)


@each_operator(lambda operator: torch.int32 not in operator.dtypes and not operator.promotes_integers)
def test_integer_input(operator, device):
    arguments = good_arguments(operator, device)
    integers = {name: t.to(torch.int32) for name, t in tensors_in(arguments).items() if name not in operator.weights}
    assert_refused(operator, arguments | integers, mentions=("int32",))


@with_out
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda out: out[:-1], id="too small"),
        pytest.param(lambda out: torch.cat((out, out)), id="too large"),
        pytest.param(lambda out: out.to(torch.bfloat16), id="other dtype"),
        pytest.param(lambda out: out[:1].expand(out.shape), id="broadcast"),
        pytest.param(lambda out: out.as_strided(out.shape, [1] * out.dim()), id="overlapping itself"),
    ],
)
def test_bad_out(operator, spoil, device):
    arguments = good_arguments(operator, device)
    if operator.name == "cumsum":
        arguments["dtype"] = arguments["input"].dtype  # else it is taken from out
    for index in range(operator.outputs):
        outs = good_outs(operator, arguments)
        outs[index] = spoil(outs[index])
        assert_refused(operator, arguments, outs)


@with_out
@pytest.mark.parametrize("overlap", ["shifted by an element", "shifted by a row", "other strides"])
def test_out_that_partly_overlaps_an_input(operator, overlap, device):
    for names in operator.in_place:
        for index, name in enumerate(names):
            arguments = good_arguments(operator, device)
            outs = good_outs(operator, arguments)
            shape, count = outs[index].shape, outs[index].numel()
            shared = arguments[name].flatten().repeat(2)
            arguments[name] = shared[:count].view(shape)
            if overlap == "other strides":
                outs[index] = shared[::2].view(shape)
            else:
                shift = 1 if overlap == "shifted by an element" else count // shape[0]
                outs[index] = shared[shift : shift + count].view(shape)
            assert_refused(operator, arguments, outs, ("overlap",))


@each_operator(lambda operator: operator.in_place and operator.differentiable)
def test_out_cannot_carry_a_gradient(operator, device):
    """As in PyTorch. Accepting it would cut the graph without a word."""
    arguments = good_arguments(operator, device)
    trained = needing_gradients(arguments, operator.differentiable[:1])
    assert_refused(operator, trained, good_outs(operator, arguments), error=RuntimeError)


@pytest.mark.cuda
@each_operator()
def test_operands_on_two_devices(operator):
    arguments = good_arguments(operator, "cuda")
    for name, tensor in list(tensors_in(arguments).items())[1:]:
        assert_refused(operator, arguments | {name: tensor.cpu()}, mentions=("cpu",), error=RuntimeError)
    if operator.takes_out:
        assert_refused(operator, arguments, [out.cpu() for out in good_outs(operator, arguments)], error=RuntimeError)
    check(operator, usual_case(operator), "cuda")
