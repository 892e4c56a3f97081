"""The norms that subtract a mean: LayerNorm and GroupNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor

import ridgeline
from ridgeline.bench.case import WITH_LIGER, operator
from ridgeline.bench.peers import liger
from ridgeline.bench.workload import Workload

EPS = 1e-5


@operator(
    h100={"8 4096": 1.5, "65536 768": 69, "16384 4096": 91, "16384 4096 train": 245},
    cpu={"512 768 dtype=float32": 1.0, "2048 4096": 1.6, "2048 4096 train": 2.5},
    quick=["2048 4096 train"],
    peers=WITH_LIGER,
)
def layer_norm(rows: int, width: int, *, dtype: torch.dtype = torch.bfloat16) -> Workload:
    x, shape = torch.randn(rows, width, dtype=dtype), (width,)
    return Workload(
        inputs=(x, torch.randn(width, dtype=dtype), torch.randn(width, dtype=dtype)),
        ours=lambda x, weight, bias: ridgeline.layer_norm(x, shape, weight, bias, EPS),
        eager=lambda x, weight, bias: F.layer_norm(x, shape, weight, bias, EPS),
        peers={"liger": lambda x, weight, bias: liger().liger_layer_norm(x, weight, bias, EPS)},
        forward_bytes=2 * x.nbytes,
        backward_bytes=3 * x.nbytes,
    )


@operator(
    h100={"2 320 64": 7, "32 256 64": 48, "1 128 512": 56, "32 256 64 channels_last": 56, "32 256 64 train": 128},
    cpu={"2 320 64 dtype=float32": 1.0, "2 320 64 channels_last": 1.2},
    peers=WITH_LIGER,
)
def group_norm(
    batch: int,
    channels: int,
    side: int,
    *,
    groups: int = 32,
    channels_last: bool = False,
    silu: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> Workload:
    def activate(y: Tensor) -> Tensor:
        return F.silu(y) if silu else y

    x = torch.randn(batch, channels, side, side, dtype=dtype)
    x += torch.randn(batch, channels, 1, 1, dtype=dtype)  # or every group has the same statistics, and a mix-up passes
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    activation = "silu" if silu else None
    return Workload(
        inputs=(x, torch.randn(channels, dtype=dtype), torch.randn(channels, dtype=dtype)),
        ours=lambda x, weight, bias: ridgeline.group_norm(x, groups, weight, bias, EPS, activation=activation),
        eager=lambda x, weight, bias: activate(F.group_norm(x, groups, weight, bias, EPS)),
        peers={"liger": lambda *tensors: activate(liger().liger_group_norm(*tensors, channels, groups, EPS))},
        forward_bytes=2 * x.nbytes,
        backward_bytes=3 * x.nbytes,
    )
