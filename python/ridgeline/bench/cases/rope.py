"""Rotary embedding of Q and K, laid out as an attention layer's projections leave them."""

import torch
from torch import Tensor

import ridgeline
from ridgeline.bench.case import WITH_LIGER, operator
from ridgeline.bench.peers import liger
from ridgeline.bench.workload import Workload

QUERY_HEADS, KEY_HEADS, HEAD_SIZE = 32, 8, 128


def _eager(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)

    def turn(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    return turn(q), turn(k)


@operator(h100={"8 1": 1.25, "4 4096": 115}, cpu={"1 1024": 2.8}, quick=["1 1024"], peers=WITH_LIGER)
def rope(batch: int, length: int, *, dtype: torch.dtype = torch.bfloat16) -> Workload:
    q, k = (torch.randn(batch, length, n, HEAD_SIZE, dtype=dtype).transpose(1, 2) for n in (QUERY_HEADS, KEY_HEADS))
    angles = (torch.rand(1, length, HEAD_SIZE // 2) * 2 * torch.pi).repeat(1, 1, 2)
    moved = 2 * (q.nbytes + k.nbytes)
    return Workload(
        inputs=(q, k, angles.cos().to(dtype), angles.sin().to(dtype)),
        constants=(2, 3),
        ours=lambda q, k, cos, sin: ridgeline.rope(q, k, cos, sin),
        eager=_eager,
        peers={"liger": lambda q, k, cos, sin: liger().liger_rope(q, k, cos, sin)},
        forward_bytes=moved,
        backward_bytes=moved,
    )
