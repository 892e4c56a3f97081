/* Sums that indices direct: scatter-add, and the product of a sparse matrix with a dense one.
 *
 * Indices are int64 or int32. On the CPU, one that is out of range fails with RL_ERROR_INDEX before anything is
 * written. On a GPU it is an assertion, or sets the context's error flag and leaves the outputs' values unspecified. */
#ifndef RIDGELINE_SPARSE_H
#define RIDGELINE_SPARSE_H

#include "ridgeline/core.h"

/* out = input, and then out[i][index[i][j][k]][k] += src[i][j][k], here for a `dim` of 1. `index` has the rank of the
 * others and is no larger than `src` nor, except along `dim`, than `input`. The data are floats, int32 or int64.
 * Unless `deterministic`, a GPU may add floats in a different order each time. */
RL_API rl_status rl_scatter_add(const rl_context* context, const rl_tensor* input, const rl_tensor* index,
                                const rl_tensor* src, int32_t dim, bool deterministic, const rl_tensor* out);

/* `src_grad` has the shape of `index`. The gradient of `input` is `grad` itself. */
RL_API rl_status rl_scatter_add_backward(const rl_context* context, const rl_tensor* grad, const rl_tensor* index,
                                         int32_t dim, const rl_tensor* src_grad);

/* out = input, and then out[i][index[j]][k] += alpha * source[i][j][k]. For integer data, `alpha` is a whole number. */
RL_API rl_status rl_index_add(const rl_context* context, const rl_tensor* input, const rl_tensor* index,
                              const rl_tensor* source, int32_t dim, double alpha, bool deterministic,
                              const rl_tensor* out);

RL_API rl_status rl_index_add_backward(const rl_context* context, const rl_tensor* grad, const rl_tensor* index,
                                       int32_t dim, double alpha, const rl_tensor* source_grad);

/* `out` [M, N] or [M] is a CSR matrix times `dense` [K, N] or [K]. Row i has the entries from crow_indices[i] up to
 * crow_indices[i + 1], whose columns may repeat and come in any order. `crow_indices` [M + 1] starts at 0, never falls
 * and ends at the length of `col_indices` and `values`. `values` has any float dtype, and `out` that of
 * `dense`. No output here or below may be one of the inputs. */
RL_API rl_status rl_spmm(const rl_context* context, const rl_tensor* crow_indices, const rl_tensor* col_indices,
                         const rl_tensor* values, const rl_tensor* dense, const rl_tensor* out);

/* Either gradient may be null. */
RL_API rl_status rl_spmm_backward(const rl_context* context, const rl_tensor* grad, const rl_tensor* crow_indices,
                                  const rl_tensor* col_indices, const rl_tensor* values, const rl_tensor* dense,
                                  const rl_tensor* values_grad, const rl_tensor* dense_grad);

#endif
