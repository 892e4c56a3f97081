"""Gated multilayer perceptrons."""

import torch
from torch import Tensor

import ridgeline


class SwiGLU(torch.nn.Module):
    """down_proj(silu(gate_proj(x)) * up_proj(x)). It loads the state_dict of a Hugging Face Llama MLP."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.down_proj(ridgeline.swiglu(self.gate_proj(input), self.up_proj(input)))
        return output
