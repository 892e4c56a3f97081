"""Multi-head self-attention."""

from typing import Any

import torch
from torch import Tensor

import ridgeline


class SelfAttention(torch.nn.Module):
    """`ridgeline.self_attention` on [B, S, E]. It loads the state_dict of a `torch.nn.MultiheadAttention`."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if not 0 < num_kv_heads <= num_heads or num_heads % num_kv_heads:
            raise ValueError(f"SelfAttention: num_heads {num_heads} is no multiple of num_kv_heads {num_kv_heads}")
        if head_dim is None and embed_dim % num_heads:
            raise ValueError(f"SelfAttention: embed_dim {embed_dim} is no multiple of num_heads {num_heads}")
        self.embed_dim, self.num_heads, self.num_kv_heads = embed_dim, num_heads, num_kv_heads
        self.head_dim = embed_dim // num_heads if head_dim is None else head_dim
        self.dropout, self.is_causal, self.scale, self.window, self.softcap = dropout, is_causal, scale, window, softcap

        rows = (num_heads + 2 * num_kv_heads) * self.head_dim
        self.in_proj_weight = torch.nn.Parameter(torch.empty(rows, embed_dim, device=device, dtype=dtype))
        self.in_proj_bias = torch.nn.Parameter(torch.empty(rows, device=device, dtype=dtype)) if bias else None
        self.out_proj = torch.nn.Linear(num_heads * self.head_dim, embed_dim, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `torch.nn.MultiheadAttention` starts."""
        torch.nn.init.xavier_uniform_(self.in_proj_weight)
        if self.in_proj_bias is not None:
            torch.nn.init.zeros_(self.in_proj_bias)
            torch.nn.init.zeros_(self.out_proj.bias)

    def forward(self, input: Tensor, attn_mask: Tensor | None = None, *, key_lengths: Tensor | None = None) -> Any:
        """True in a boolean `attn_mask` allows a key, as in `attention`; in `MultiheadAttention` it hides one."""
        return ridgeline.self_attention(
            input,
            self.in_proj_weight,
            self.out_proj.weight,
            self.num_heads,
            qkv_bias=self.in_proj_bias,
            out_bias=self.out_proj.bias,
            num_kv_heads=self.num_kv_heads,
            attn_mask=attn_mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.is_causal,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            key_lengths=key_lengths,
        )

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, num_kv_heads={self.num_kv_heads}, is_causal={self.is_causal}"
