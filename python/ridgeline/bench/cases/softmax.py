"""Softmax, its logarithm, and cross-entropy."""

from typing import Any

import torch
import torch.nn.functional as F

import ridgeline
from ridgeline.bench.case import WITH_LIGER, Shape, operator
from ridgeline.bench.peers import liger
from ridgeline.bench.workload import Workload


@operator(
    h100={
        "1x151936 dtype=float32": 4.2,
        "16384x4096": 91,
        "1024x128256": 178,
        "2048x50257": 146,
        "1048576x64": 91,
        "64x1024x1024 dim=1": 100,
    },
    cpu={"1x151936 dtype=float32": 2, "4096x1024 dtype=float32": 1.7, "2048x4096": 2},
    quick=["2048x4096"],
    peers=WITH_LIGER,
)
def softmax(shape: Shape, *, dim: int = -1, dtype: torch.dtype = torch.bfloat16) -> Workload:
    x = torch.randn(shape, dtype=dtype)
    return Workload(
        inputs=(x,),
        ours=lambda x: ridgeline.softmax(x, dim),
        eager=lambda x: torch.softmax(x, dim),
        peers={"liger": lambda x: liger().liger_softmax(x)} if dim in (-1, len(shape) - 1) else {},
        forward_bytes=2 * x.nbytes,
        backward_bytes=3 * x.nbytes,
    )


@operator(h100={"1024x128256": None, "16384x4096 train": None}, cpu={"128x50257 dtype=float32": None})
def log_softmax(shape: Shape, *, dim: int = -1, dtype: torch.dtype = torch.bfloat16) -> Workload:
    x = torch.randn(shape, dtype=dtype)
    return Workload(
        inputs=(x,),
        ours=lambda x: ridgeline.log_softmax(x, dim),
        eager=lambda x: torch.log_softmax(x, dim),
        forward_bytes=2 * x.nbytes,
        backward_bytes=3 * x.nbytes,
    )


@operator(
    h100={
        "4096 128256": 345,
        "4096 128256 train": 740,
        "8192 50257 train": 600,
        "4096 128256 train smoothing": None,
        "2048 256000 train softcap=30": None,
    },
    cpu={"128 50257 dtype=float32": 3.2, "128 50257 dtype=float32 train": 4.0},
    quick=["128 50257 dtype=float32 train"],
    peers=WITH_LIGER,
)
def cross_entropy(
    rows: int, classes: int, *, smoothing: bool = False, softcap: int | None = None, dtype: torch.dtype = torch.bfloat16
) -> Workload:
    logits, labels = torch.randn(rows, classes, dtype=dtype), torch.randint(classes, (rows,))
    logits[torch.arange(rows), labels] += 4  # or any other labels would give nearly the same mean loss
    options: dict[str, Any] = {"label_smoothing": 0.1 if smoothing else 0.0}

    def capped(logits: torch.Tensor) -> torch.Tensor:
        return softcap * torch.tanh(logits / softcap) if softcap else logits

    return Workload(
        inputs=(logits, labels),
        ours=lambda logits, labels: ridgeline.cross_entropy(logits, labels, softcap=softcap, **options),
        eager=lambda logits, labels: F.cross_entropy(capped(logits), labels, **options),
        peers={"liger": lambda logits, labels: liger().liger_cross_entropy(logits, labels, softcap=softcap, **options)},
        forward_bytes=logits.nbytes,
        backward_bytes=logits.nbytes,
    )
