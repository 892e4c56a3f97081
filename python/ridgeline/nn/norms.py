"""Normalisation layers."""

from typing import Any

import torch
from torch import Tensor

import ridgeline
from ridgeline.ops._common import choose


class RMSNorm(torch.nn.RMSNorm):
    """torch.nn.RMSNorm, with the `weight_offset` and `round_before_weight` of `ridgeline.rms_norm`."""

    def __init__(
        self, *args: Any, weight_offset: float = 0.0, round_before_weight: bool = False, **kwargs: Any
    ) -> None:
        self.weight_offset = weight_offset  # the base class's constructor calls reset_parameters
        self.round_before_weight = round_before_weight
        super().__init__(*args, **kwargs)

    def reset_parameters(self) -> None:
        """Starts with a scale of 1, whatever the offset."""
        if self.elementwise_affine:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        return ridgeline.rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            weight_offset=self.weight_offset,
            round_before_weight=self.round_before_weight,
        )

    def extra_repr(self) -> str:
        options = f"weight_offset={self.weight_offset}, round_before_weight={self.round_before_weight}"
        return f"{super().extra_repr()}, {options}"


class LayerNorm(torch.nn.LayerNorm):
    """torch.nn.LayerNorm."""

    def forward(self, input: Tensor) -> Tensor:
        return ridgeline.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(torch.nn.GroupNorm):
    """torch.nn.GroupNorm, followed in the same pass by SiLU if `activation` is "silu"."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation: str | None = choose("GroupNorm", "activation", activation, {None: None, "silu": "silu"})

    def forward(self, input: Tensor) -> Tensor:
        return ridgeline.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"
