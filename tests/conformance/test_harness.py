"""The suite itself: it passes a right operator and catches each kind of wrong one."""

from dataclasses import replace

import pytest
import torch

from conformance.cases import Case
from conformance.operators import OPERATORS
from conformance.trial import check
from ridgeline import reference

CASE = Case("weighted", torch.bfloat16, 33, 264)


def entry_with(fault, **changes):
    """RMSNorm as defined, passed through `fault(result, input, out)`."""

    def function(input, normalized_shape, weight, eps, out=None):
        return fault(reference.rms_norm(input, normalized_shape, weight, eps, out=out), input, out)

    return replace(OPERATORS["rms_norm"], function=function, **changes)


def one_past(tensor):
    return tensor.detach().as_strided((1,), (1,), tensor.storage_offset() + tensor.numel())


def zeroes_everything(result, input, out):
    return result.mul_(0)


def is_three_steps_off(result, input, out):
    return result.mul_(1 + 3 * torch.finfo(result.dtype).eps)


def has_one_wrong_element(result, input, out):
    result.detach()[-1, -1] += 0.75
    return result


def leaves_an_element_unwritten(result, input, out):
    result.detach()[-1, -1] = torch.empty((), dtype=result.dtype)
    return result


def reads_past_the_input(result, input, out):
    return result.add_(0 * one_past(input))


def writes_past_out(result, input, out):
    if out is not None:
        one_past(out).zero_()
    return result


def writes_the_input(result, input, out):
    if out is not None:
        input[0, 0] = 0
    return result


def doubles_the_gradient(result, input, out):
    if result.requires_grad:
        result.register_hook(lambda gradient: 2 * gradient)
    return result


def writes_the_incoming_gradient(result, input, out):
    if result.requires_grad:
        result.register_hook(lambda gradient: (gradient.clone(), gradient.zero_())[0])
    return result


def ignores_out(result, input, out):
    return result.clone()


def test_a_right_operator_passes():
    check(entry_with(lambda result, input, out: result), CASE, "cpu")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (zeroes_everything, "output 0 has error 1 in"),
        (is_three_steps_off, "output 0 has error .* 2-norm"),
        (has_one_wrong_element, r"inf-norm.* element \[32, 263\]"),
        (leaves_an_element_unwritten, "wrong NaN or infinity in 1 places"),
        (reads_past_the_input, "wrong NaN"),
        (writes_past_out, "memory around out"),
        (writes_the_input, "input or the memory around it was written"),
        (doubles_the_gradient, "gradient of input has error"),
        (writes_the_incoming_gradient, "the gradient of output 0 or the memory around it was written"),
        (ignores_out, "did not return its out"),
    ],
)
def test_a_wrong_operator_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        check(entry_with(fault), CASE, "cpu")


def test_an_operator_that_assumes_packed_rows_fails():
    def function(input, **arguments):
        return reference.rms_norm(input.as_strided(input.shape, (input.size(1), 1)), **arguments)

    operator = replace(OPERATORS["rms_norm"], function=function)
    check(operator, CASE, "cpu")
    for layout in ("padded", "stepped", "transposed"):
        with pytest.raises(AssertionError, match="output 0 has"):
            check(operator, CASE.laid_out(input=layout), "cpu")


def test_an_entry_may_bring_its_own_comparison():
    def compare(results, expected, arguments):
        assert torch.equal(results["output 0"].sign().double(), expected["output 0"].sign()), "other signs"

    for own in ({"error_bound": lambda name, dtype: 0.05}, {"compare": compare}):
        check(entry_with(is_three_steps_off, **own), CASE, "cpu")
        with pytest.raises(AssertionError, match=r"has error|other signs"):
            check(entry_with(zeroes_everything, **own), CASE, "cpu")
    check(entry_with(lambda result, input, out: result, exact=True), CASE, "cpu")
    with pytest.raises(AssertionError, match="differs from the definition"):
        check(entry_with(has_one_wrong_element, exact=True), CASE, "cpu")
