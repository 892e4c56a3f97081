"""RMSNorm: plain, over heads of a packed QKV, and after a residual add."""

import torch
import torch.nn.functional as F
from torch import Tensor

import ridgeline
from ridgeline.bench.case import WITH_LIGER, operator
from ridgeline.bench.peers import liger
from ridgeline.bench.workload import Workload

EPS = 1e-6


def _normalise(x: Tensor, weight_dtype: torch.dtype | None) -> Workload:
    shape = (x.shape[-1],)
    return Workload(
        inputs=(x, torch.randn(shape, dtype=weight_dtype or x.dtype)),
        ours=lambda x, weight: ridgeline.rms_norm(x, shape, weight, EPS),
        eager=lambda x, weight: F.rms_norm(x, shape, weight, EPS),
        peers={"liger": lambda x, weight: liger().liger_rms_norm(x, weight, EPS)},
        forward_bytes=2 * x.nbytes,
        backward_bytes=3 * x.nbytes,
    )


@operator(
    h100={
        "1 4096": 1.3,
        "32 7168": 1.65,
        "16384 4096": 91,
        "16384 4096 weight_dtype=float32": 91,
        "1024 131072": 183,
        "16384 4095": 93,
        "16384 4096 train": 236,
    },
    cpu={"1 4096": 6, "2048 4096": 1.6, "2048 2048 dtype=float32": 1.3, "2048 4096 train": 2.5},
    quick=["1 4096", "2048 4096"],
    peers=WITH_LIGER,
)
def rms_norm(
    rows: int, width: int, *, dtype: torch.dtype = torch.bfloat16, weight_dtype: torch.dtype | None = None
) -> Workload:
    return _normalise(torch.randn(rows, width, dtype=dtype), weight_dtype)


@operator(h100={"16384 32 128": 93}, cpu={"1024 32 128": None}, peers=WITH_LIGER)
def qk_norm(
    tokens: int, heads: int, size: int, *, dtype: torch.dtype = torch.bfloat16, weight_dtype: torch.dtype | None = None
) -> Workload:
    return _normalise(torch.randn(tokens, heads + 16, size, dtype=dtype)[:, :heads], weight_dtype)


@operator(h100={"8 4096": 1.5, "16384 4096": 179}, cpu={"2048 4096": 1.4}, peers=WITH_LIGER)
def add_rms_norm(
    rows: int, width: int, *, dtype: torch.dtype = torch.bfloat16, weight_dtype: torch.dtype | None = None
) -> Workload:
    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, (width,), weight, EPS), total

    x = torch.randn(rows, width, dtype=dtype)
    return Workload(
        inputs=(x, torch.randn_like(x), torch.randn(width, dtype=weight_dtype or dtype)),
        ours=lambda x, residual, weight: ridgeline.add_rms_norm(x, residual, weight, EPS),
        eager=eager,
        peers={"liger": lambda x, residual, weight: liger().liger_fused_add_rms_norm(x, residual, weight, EPS)},
        forward_bytes=4 * x.nbytes,
        backward_bytes=4 * x.nbytes,
    )
