"""Gradients beyond the plain backward pass that every case checks."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

from conformance.accuracy import same_bits, shortfall
from conformance.cases import (
    Case,
    Draw,
    Problem,
    is_inexact,
    needing_gradients,
    on_device,
    outputs_of,
    seed_generator,
    usual_case,
    widened,
)
from conformance.operators import each_operator
from conformance.trial import check

differentiable = each_operator(lambda operator: operator.differentiable)

# Far above the rounding of float32 through several passes, and far below any lost term.
HIGHER_ORDER_ERROR = 2e-5


@each_operator(lambda operator: len(operator.differentiable) > 1)
def test_only_some_gradients_are_needed(operator, device):
    names = operator.differentiable
    subsets = itertools.chain(*(itertools.combinations(names, count) for count in range(1, len(names))))
    for frozen, form in itertools.product(subsets, operator.forms):
        check(operator, Case(form, operator.dtypes[-1], 9, 70, frozen=frozen), device)


@each_operator(lambda operator: operator.differentiable and operator.outputs > 1)
def test_an_output_is_not_used(operator, device):
    for index in range(operator.outputs):
        check(operator, usual_case(operator, 9, 70, unused_output=index), device)


@differentiable
def test_backward_twice(operator, device):
    """Each pass gives what it gives alone, and leaves the gradients of earlier passes as they were."""
    for form in operator.forms:
        problem = Problem(operator, usual_case(operator, 9, 70, form=form, unit_gradient=True), device)
        arguments = needing_gradients(on_device(problem.arguments, device), problem.differentiated)
        operands = [arguments[name] for name in problem.differentiated]
        outputs = outputs_of(operator.ours(**arguments))
        incoming = problem.packed_incoming(outputs)
        used = [outputs[name] for name in incoming]
        passes = [
            torch.autograd.grad(used, operands, [sent * scale for sent in incoming.values()], retain_graph=True)
            for scale in (1, 4, 1)
        ]
        for first, scaled, again in zip(*passes, strict=True):
            assert shortfall(scaled.to_dense().cpu(), 4 * first.to_dense().cpu(), error_bound=1e-6) is None, form
            assert shortfall(again.to_dense().cpu(), first.to_dense().cpu(), error_bound=1e-6) is None, form


@differentiable
def test_changing_an_operand_before_backward_is_harmless_or_refused(operator, device):
    problem = Problem(operator, usual_case(operator), device)
    expected = problem.run(operator.ours, device)
    arguments = needing_gradients(on_device(problem.arguments, device), problem.differentiated)
    seed_generator(device, problem.case.seed)
    outputs = outputs_of(operator.ours(**arguments))
    name = problem.differentiated[0]
    with torch.no_grad():
        arguments[name].mul_(3)
    incoming = problem.packed_incoming(outputs)
    try:
        (gradient,) = torch.autograd.grad([outputs[n] for n in incoming], arguments[name], list(incoming.values()))
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert same_bits(gradient.to_dense().cpu(), expected[f"gradient of {name}"].cpu())


def noise_like(tensors):
    draw = Draw(torch.float32, None, 1)
    return tuple(draw.normal(*tensor.shape).to(tensor.device, tensor.dtype) for tensor in tensors)


def scalar_of(outputs):
    """Not linear, so that the incoming gradient has a derivative too."""
    return sum((out * noise + out.square()).sum().real for out, noise in zip(outputs, noise_like(outputs), strict=True))


def double_backward(function, operands):
    operands = [operand.requires_grad_() for operand in operands]
    loss = scalar_of(function(*operands))
    penalty = scalar_of(torch.autograd.grad(loss, operands, create_graph=True))
    return torch.autograd.grad(loss + penalty, operands)


def forward_mode(function, operands):
    with forward_ad.dual_level():
        outputs = function(*map(forward_ad.make_dual, operands, noise_like(operands)))
        return [forward_ad.unpack_dual(output).tangent for output in outputs]


def func_jvp(function, operands):
    return torch.func.jvp(function, tuple(operands), noise_like(operands))[1]


def func_vjp(function, operands):
    outputs, pull_back = torch.func.vjp(function, *operands)
    return pull_back(noise_like(outputs))


def func_vmap(function, operands):
    return torch.func.vmap(function, randomness="same")(*(torch.stack((operand, -operand)) for operand in operands))


@differentiable
@pytest.mark.parametrize("transform", [double_backward, forward_mode, func_jvp, func_vjp, func_vmap])
def test_transform_is_right_or_raises(operator, transform, device):
    for form in operator.forms:
        problem = Problem(operator, usual_case(operator, form=form), device)

        def transformed(function, arguments, names=problem.differentiated):
            def of_operands(*operands):
                outputs = outputs_of(function(**arguments | dict(zip(names, operands, strict=True))))
                return tuple(output for output in outputs.values() if is_inexact(output))

            return transform(of_operands, [arguments[name].clone() for name in names])

        seed_generator(device, problem.case.seed)
        try:
            results = transformed(operator.ours, on_device(problem.arguments, device))
        except RuntimeError as error:
            pytest.skip(f"raises, as the contract allows: {error}")
        for result, truth in zip(results, transformed(problem.reference, widened(problem.arguments)), strict=True):
            assert result is not None, f"{form}: a tangent was dropped"
            complaint = shortfall(result.detach().cpu(), truth.detach(), error_bound=HIGHER_ORDER_ERROR)
            assert complaint is None, f"{form}: a derivative {complaint}"
