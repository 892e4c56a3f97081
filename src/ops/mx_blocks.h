// Where the blocks of an MX tensor lie, and the checks of the arguments that describe them.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/checks.h"
#include "core/integers.h"
#include "math/mx.h"

namespace rl::mx {

// A tensor as [outer, length, inner], with blocks along `length`. The inner blocks side by side make up a slab.
struct Blocks {
  int64_t outer, length, inner;
  int64_t count;  // along `length`
  int size;
  rl_mx_scale_layout layout;
  uint8_t* data;
  uint8_t* scales;

  RL_ANYWHERE int64_t elements() const { return outer * length * inner; }

  RL_ANYWHERE uint8_t& scale(int64_t p, int64_t block, int64_t q) const {
    if (layout == RL_MX_PLAIN) return scales[(p * count + block) * inner + q];
    if (layout == RL_MX_PAIRED) return scales[((p * ((count + 1) >> 1) + (block >> 1)) * inner + q) * 2 + (block & 1)];
    const int64_t row = p * inner + q;
    const int within = static_cast<int>((row & 31) * 16 + (row >> 5 & 3) * 4 + (block & 3));
    return scales[((row >> 7) * ((count + 3) >> 2) + (block >> 2)) * 512 + within];
  }

  int64_t scale_bytes() const {
    if (layout == RL_MX_SWIZZLED) return round_up(outer * inner, 128) * round_up(count, 4);
    return outer * inner * round_up(count, layout == RL_MX_PAIRED ? 2 : 1);
  }
  bool padded() const { return scale_bytes() != outer * inner * count; }

  // Makes one run of all slabs, where that moves no byte.
  void join_outer() {
    if (layout == RL_MX_SWIZZLED || padded() || length % size != 0) return;
    length *= outer;
    count *= outer;
    outer = 1;
  }
};

// Where a program's rows go when they are quantized along their length. Its Counter is `row << row_shift | column`.
// Each back end has store_mx<T>(row, sink, counter, f, values...), which rounds f's results to T and quantizes them,
// and runs such programs with run_rows_into_sink or run_map_into_sink.
struct Sink {
  Codec codec;
  Blocks blocks;
  int row_shift;
  int size_log2;

  static constexpr int kLargestBlock = 128;  // what a warp holds of a row of floats at a time
  static bool takes(int block_size) { return block_size <= kLargestBlock && std::has_single_bit<unsigned>(block_size); }

  Sink(const Codec& codec, const Blocks& blocks)
      : codec(codec),
        blocks(blocks),
        row_shift(std::countr_zero<uint64_t>(ceil_pow2(blocks.length))),
        size_log2(std::countr_zero<unsigned>(blocks.size)) {}

  Tensor counter(const Tensor& rows) const {
    size_t padded[RL_MAX_RANK];
    std::copy_n(rows.shape, rows.rank, padded);
    padded[rows.rank - 1] = size_t{1} << row_shift;
    return Tensor::packed(nullptr, RL_UINT8, rows.device, Shape(padded, rows.rank)).narrow(-1, 0, blocks.length);
  }
};

inline void check_choice(const char* argument, int32_t value, int32_t last, const char* allowed) {
  require(value >= 0 && value <= last, argument, " is ", value, ", but must be one of ", allowed);
}

inline bool is_packed(const Tensor& tensor) {
  if (tensor.numel() <= 1) return true;
  const std::optional<Tensor> flat = tensor.flatten_last(tensor.rank);
  return flat && flat->stride(0) == 1;
}

inline void check_stored(const Tensor& tensor, Shape shape) {
  check_dtype(tensor, RL_UINT8);
  check_shape(tensor, shape);
  require(is_packed(tensor), tensor.name, " must be packed in row-major order");
}

inline void check_tensor_scale(const Tensor& tensor_scale) {
  check_dtype(tensor_scale, RL_FLOAT32);
  require(!tensor_scale || tensor_scale.numel() == 1, "tensor_scale has shape ", tensor_scale.sizes(),
          ", but must have one element");
}

inline Codec check_format(rl_mx_format format, const Tensor& tensor_scale) {
  check_choice("format", format, RL_MX_NVFP4,
               "0 to 7: fp8_e4m3, fp8_e5m2, fp6_e3m2, fp6_e2m3, fp4_e2m1, fp4_e1m2, int8, nvfp4");
  require(tensor_scale.present == (format == RL_MX_NVFP4), "nvfp4 needs a tensor_scale, and no other format takes one");
  check_tensor_scale(tensor_scale);
  return {format, element_of(format), static_cast<const float*>(tensor_scale.data)};
}

inline Codec check_options(Codec codec, rl_mx_scale_rule rule, rl_mx_rounding rounding, float target_max,
                           float min_amax) {
  check_choice("scale_rule", rule, RL_MX_EVEN, "0 to 3: floor, rceil, ceil, even");
  check_choice("rounding", rounding, RL_MX_DOWN, "0 to 2: nearest_even, nearest_away, down");
  require(codec.format != RL_MX_NVFP4 || rule == RL_MX_FLOOR, "nvfp4 has its own rule, so scale_rule must be floor");
  require(rule == RL_MX_RCEIL || (target_max == 0 && min_amax == 0), "target_max and min_amax need scale_rule rceil");
  require(target_max == 0 || (target_max > 0 && std::isnormal(target_max)), "target_max is ", target_max,
          ", but must be positive and finite");
  require(min_amax >= 0 && std::isfinite(min_amax), "min_amax is ", min_amax, ", but must be finite and not negative");
  codec.rounding = rounding;
  codec.rceil = rule == RL_MX_RCEIL;
  if (rule == RL_MX_CEIL) codec.carry = 0x7fffff;
  if (rule == RL_MX_EVEN) codec.carry = 1 << (codec.element.dropped_bits - 1);
  codec.inverse_target = 1 / (target_max == 0 ? codec.element.largest : target_max);
  codec.min_amax = min_amax;
  return codec;
}

// `floats` is the tensor that `data` and `scales` stand for, and `axis` one of its dimensions, counted from the front.
inline Blocks check_blocks(const Tensor& floats, const Tensor& data, const Tensor& scales, int axis, const Codec& codec,
                           int32_t block_size, rl_mx_scale_layout layout) {
  check_float(floats);
  check_choice("scale_layout", layout, RL_MX_SWIZZLED, "0 to 2: plain, paired, swizzled");
  const bool nvfp4 = codec.format == RL_MX_NVFP4;
  require(nvfp4 ? block_size == 16 : block_size >= 32 && block_size <= 1024 && block_size % 32 == 0, "block_size is ",
          block_size, ", but must be ", nvfp4 ? "16 for nvfp4" : "a multiple of 32 from 32 to 1024");
  size_t rank = floats.rank;
  size_t shape[RL_MAX_RANK + 1] = {};
  std::copy_n(floats.shape, rank, shape);
  if (codec.element.nibbles()) {
    require(rank > 0 && shape[rank - 1] % 2 == 0,
            "4-bit formats pack pairs along the last axis, which must be even, but ", floats.name, " has shape ",
            floats.sizes());
    shape[rank - 1] /= 2;
  }
  check_stored(data, {shape, rank});

  Blocks blocks{1, 1, 1, 0, block_size, layout, static_cast<uint8_t*>(data.data), static_cast<uint8_t*>(scales.data)};
  for (int dim = 0; dim < floats.rank; ++dim)
    (dim < axis ? blocks.outer : (dim == axis ? blocks.length : blocks.inner)) *= floats.size(dim);
  blocks.count = ceil_div(blocks.length, block_size);
  std::copy_n(floats.shape, rank, shape);
  shape[axis] = ceil_div(blocks.count, layout == RL_MX_PAIRED ? 2 : 1);
  if (layout == RL_MX_PAIRED) shape[rank++] = 2;
  if (layout == RL_MX_SWIZZLED) {
    shape[0] = blocks.scale_bytes();
    rank = 1;
  }
  check_stored(scales, {shape, rank});
  return blocks;
}

}  // namespace rl::mx
