"""Losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ridgeline.reference._common import finish, widen


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """PyTorch's cross-entropy of softcap * tanh(input / softcap), against class indices or probabilities."""
    if target.is_floating_point():
        input = input.to(torch.promote_types(input.dtype, target.dtype))
    logits = widen(input)
    if softcap is not None:
        if not softcap > 0:
            raise ValueError(f"cross_entropy: softcap must be positive, got {softcap}")
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(
        logits,
        target.to(logits.dtype if target.is_floating_point() else torch.int64),
        None if weight is None else weight.to(logits.dtype),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return finish(loss, input.dtype)
