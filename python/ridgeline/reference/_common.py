"""The first and the last step of every definition."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that arithmetic runs in."""
    if not tensor.is_floating_point():
        raise ValueError(f"expected a floating-point tensor, got {tensor.dtype}")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which products of widened tensors stay wide."""
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def common_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    """The dtype of their sum or product."""
    return first.dtype if first.dtype == second.dtype else torch.result_type(first, second)


def finish(result: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """Rounds the result, into `out` if there is one."""
    if out is None:
        return result.to(dtype)
    if out.shape != result.shape or out.dtype != dtype:
        raise ValueError(f"out must be {dtype} {list(result.shape)}, got {out.dtype} {list(out.shape)}")
    return out.copy_(result)


def require_shape(operator: str, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Refuses an operand that would otherwise be broadcast silently."""
    if tensor.shape != shape:
        raise ValueError(f"{operator}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")
