"""The residual connection of an mHC model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ridgeline


class HyperConnection(torch.nn.Module):
    """Runs a layer on a learned mix of a [..., streams, hidden_size] residual, and mixes its output back in.

    `connection(residual, layer)` takes the place of `x + layer(x)`. `norm_weight` adds a learned weight to the norm.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        norm_weight: bool = False,
        eps: float = 1e-6,
        mix_eps: float = 1e-6,
        post_mult: float = 2.0,
        sinkhorn_iters: int = 20,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.streams = hidden_size, streams
        self.eps, self.mix_eps, self.post_mult, self.sinkhorn_iters = eps, mix_eps, post_mult, sinkhorn_iters

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, dtype=torch.float32, device=device))

        outputs = streams * (streams + 2)
        self.fn = parameter(outputs, streams * hidden_size)
        self.scale = parameter(3)
        self.base = parameter(outputs)
        self.weight = parameter(streams * hidden_size) if norm_weight else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Starts near even gates; the random `fn` is what lets equal streams drift apart."""
        torch.nn.init.normal_(self.fn, std=self.fn.shape[1] ** -0.5)
        torch.nn.init.constant_(self.scale, 0.01)
        torch.nn.init.zeros_(self.base)
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)

    def pre(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(layer_input, post, comb), for a caller that runs the layer and `ridgeline.mhc_post` itself."""
        return ridgeline.mhc_pre(
            residual,
            self.fn,
            self.scale,
            self.base,
            self.weight,
            eps=self.eps,
            mix_eps=self.mix_eps,
            post_mult=self.post_mult,
            sinkhorn_iters=self.sinkhorn_iters,
        )

    def forward(self, residual: Tensor, layer: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """The next residual. Further arguments go to the layer."""
        layer_input, post, comb = self.pre(residual)
        return ridgeline.mhc_post(layer(layer_input, *args, **kwargs), residual, post, comb)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, streams={self.streams}, sinkhorn_iters={self.sinkhorn_iters}"
