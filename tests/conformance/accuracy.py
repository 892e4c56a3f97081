"""The contract's measure of error."""

import math

import torch

# One wrong element hides in the norm of a large half-precision result, so the worst element is bounded too.
WORST_ELEMENT_SLACK = 8
# However wrong PyTorch is, an all-zero result fails.
MOST_RELATIVE_ERROR = 0.25


def same_bits(left, right):
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    as_bytes = [side.detach().reshape(-1).clone(memory_format=torch.contiguous_format) for side in (left, right)]
    return torch.equal(*(side.view(torch.uint8) for side in as_bytes))


def in_float64(tensor):
    """A complex number becomes a pair."""
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def shortfall(ours, truth, pytorch=None, *, error_bound=None, signal=None):
    """Says how `ours` misses the contract, or returns None.

    The contract allows ‖ours - truth‖ / ‖truth‖ to be twice PyTorch's plus the dtype's epsilon, or `error_bound`.
    `pytorch` is a function, called only if the epsilon alone does not cover the error. A `signal` stands for the
    truth's size where the truth is a difference of equal terms.
    """
    if ours.shape != truth.shape:
        return f"has shape {list(ours.shape)}, not {list(truth.shape)}"
    if ours.numel() == 0:
        return None
    ours, dtype, truth = in_float64(ours), ours.dtype.to_real(), in_float64(truth)
    error = ours - truth
    finite = None
    if not math.isfinite(error.sum()):
        rounded = truth.to(dtype).double()
        finite = rounded.isfinite()
        wrong = torch.where(finite, ~ours.isfinite(), (ours != rounded) & ~(ours.isnan() & rounded.isnan()))
        if wrong.any():
            return f"has the wrong NaN or infinity in {int(wrong.sum())} places; {_element(ours, truth, wrong.byte())}"

    def size(values, order):
        values = values if finite is None else values.where(finite, 0.0)
        return float(torch.linalg.vector_norm(values) if order == 2 else values.abs().max())

    pytorch_error = None
    for order, slack in ((2, 1), (math.inf, WORST_ELEMENT_SLACK)):
        ours_size = size(error, order)
        scale = max(size(truth, order), 0.0 if signal is None else size(in_float64(signal), order))
        allowed = slack * (error_bound or torch.finfo(dtype).eps) * scale
        if ours_size > allowed and error_bound is None and pytorch is not None:
            if pytorch_error is None:
                # An overflow in PyTorch earns no allowance.
                pytorch_error = (in_float64(pytorch()) - truth).nan_to_num(0.0, 0.0, 0.0)
            allowed = min(allowed + slack * 2 * size(pytorch_error, order), MOST_RELATIVE_ERROR * scale)
        if ours_size > allowed:
            where = _element(ours, truth, error.abs().nan_to_num(0.0))
            scale = scale or 1.0
            return f"has error {ours_size / scale:.3g} in the {order}-norm, over {allowed / scale:.3g}; {where}"
    return None


def assert_accurate(ours, truth, pytorch=None):
    """The contract's measure for tensors on any device. Without PyTorch's result, only the epsilon is allowed."""
    theirs = None if pytorch is None else pytorch.detach().cpu
    problem = shortfall(ours.detach().cpu(), truth.detach().cpu(), theirs)
    assert problem is None, f"the result {problem}"


def _element(ours, truth, badness):
    flat = int(badness.reshape(-1).argmax())
    index = [flat // math.prod(ours.shape[dim + 1 :]) % size for dim, size in enumerate(ours.shape)]
    return f"element {index} is {ours[tuple(index)].item():.9g}, not {truth[tuple(index)].item():.9g}"
