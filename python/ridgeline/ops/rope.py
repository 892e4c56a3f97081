"""Rotary position embedding."""

from typing import Any

from torch import Tensor

from ridgeline._dispatch import Grads, Native, Needs, kernel, needs_grad
from ridgeline.ops._common import empty_like, vjp

__all__ = ["rope"]


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    heads_dim: int = 1,
    out: tuple[Tensor | None, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Turns `q` and `k` in one launch and returns them; `k` may be None.

    They are [B, H, S, D] with `heads_dim=1` or [..., S, H, D] with `heads_dim=-2`. `cos` and `sin` are [S, R] or
    [B or 1, S, R], or [max_position, R] with `positions`. The first R elements of a head turn in pairs, (i, i + R/2)
    or with `interleaved` (2i, 2i + 1), and the rest are copied.
    """
    if (cos.requires_grad or sin.requires_grad) and out is None and needs_grad(cos, sin):
        return _rope.run_reference(q, k, cos, sin, positions, heads_dim, interleaved)
    return _rope.run(q, k, cos, sin, positions, heads_dim, interleaved, out=out)


@kernel(
    lambda reference, q, k, cos, sin, positions, heads_dim, interleaved: reference.rope(
        q, k, cos, sin, interleaved=interleaved, positions=positions, heads_dim=heads_dim
    )
)
def _rope(
    native: Native,
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    heads_dim: int,
    interleaved: bool,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    q_out = empty_like(q) if q_out is None else q_out
    k_out = empty_like(k) if k_out is None and k is not None else k_out
    native.rope(q, k, cos, sin, positions, heads_dim, interleaved, q_out, k_out)
    return q_out, k_out


def _rope_backward_reference(reference: Any, q_out_grad: Tensor, k_out_grad: Tensor | None, *rotation: Any) -> Grads:
    def turn(heads: Tensor) -> Tensor:
        return _rope.reference(reference, heads, None, *rotation)[0]

    # The map is linear, so its derivative is the same at any point.
    return tuple(None if grad is None else vjp(turn, grad, grad.detach())[0] for grad in (q_out_grad, k_out_grad))


@kernel(_rope_backward_reference)
def _rope_backward(
    native: Native,
    q_out_grad: Tensor,
    k_out_grad: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    heads_dim: int,
    interleaved: bool,
) -> tuple[Tensor, Tensor | None]:
    q_grad = empty_like(q_out_grad)
    k_grad = None if k_out_grad is None else empty_like(k_out_grad)
    native.rope_backward(q_out_grad, k_out_grad, cos, sin, positions, heads_dim, interleaved, q_grad, k_grad)
    return q_grad, k_grad


@_rope.backward(lambda _, q, k, cos, sin, positions, *options: ((cos, sin, positions), options))
def _rope_gradients(needs: Needs, q_out_grad: Tensor | None, k_out_grad: Tensor | None, *rotation: Any) -> Grads:
    if q_out_grad is not None:
        return _rope_backward.run(q_out_grad, k_out_grad, *rotation)
    return None, None if k_out_grad is None else _rope_backward.run(k_out_grad, None, *rotation)[0]
