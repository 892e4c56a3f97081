"""Scatter-add, and the product of a sparse matrix with a dense one."""

import torch
from torch import Tensor

from ridgeline.reference._common import finish, widen


def _summable(tensor: Tensor) -> Tensor:
    return widen(tensor) if tensor.is_floating_point() else tensor


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    index = index.long() if index.dtype == torch.int32 else index
    if src.dim() == index.dim() and src.shape != index.shape:
        src = src[tuple(map(slice, index.shape))]  # PyTorch has no gradient for a larger one
    return finish(_summable(input).scatter_add(dim, index, _summable(src)), input.dtype, out)


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    return finish(_summable(input).index_add(dim, index, _summable(source) * alpha), input.dtype, out)


def spmm(matrix: Tensor | tuple[Tensor, Tensor, Tensor], dense: Tensor) -> Tensor:
    if isinstance(matrix, Tensor):
        matrix = (matrix.crow_indices(), matrix.col_indices(), matrix.values())
    crow_indices, col_indices, values = matrix
    rows = torch.repeat_interleave(crow_indices.diff().long(), output_size=col_indices.shape[0])
    terms = widen(values).view(-1, *[1] * (dense.dim() - 1)) * widen(dense).index_select(0, col_indices)
    zeros = terms.new_zeros((crow_indices.shape[0] - 1, *dense.shape[1:]))
    return finish(zeros.index_add(0, rows, terms), dense.dtype)
