"""Dropout. Each implementation draws its own mask, so the check reads the mask off the output."""

import math

import torch
import torch.nn.functional as F

import ridgeline
from ridgeline.bench.case import operator
from ridgeline.bench.checking import Verdict, compare, tolerance, worst
from ridgeline.bench.workload import Sample, Tensors, Workload

P = 0.1


def _check(sample: Sample, results: Tensors) -> Verdict:
    kept = results[0] != 0
    dropped = 1 - int(kept.count_nonzero()) / kept.numel()
    if abs(dropped - P) > 6 * math.sqrt(P * (1 - P) / kept.numel()):
        return Verdict(None, f"dropped {dropped:.2%} of the elements, expected {P:.0%}")
    return worst(
        compare(result, source.detach().double() * kept / (1 - P), tolerance(source.dtype))
        for result, source in zip(results, sample.inputs + sample.upstream, strict=True)
    )


@operator(h100={"16384 4096": 94, "16384 4096 train": 188}, cpu={"2048 2048 dtype=float32": 8.0})
def dropout(rows: int, width: int, *, dtype: torch.dtype = torch.bfloat16) -> Workload:
    x = torch.rand(rows, width, dtype=dtype) + 1  # no zeros, which would look dropped
    return Workload(
        inputs=(x,),
        ours=lambda x: ridgeline.dropout(x, P),
        eager=lambda x: F.dropout(x, P),
        check=_check,
        forward_bytes=2 * x.nbytes,
        backward_bytes=2 * x.nbytes,
    )
