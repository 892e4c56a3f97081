// RMSNorm and SwiGLU with MX quantization as their sink.
#pragma once

#include "math/activations.h"
#include "ops/mx.h"
#include "ops/rms_norm.h"

namespace rl {

struct RmsNormMx {
  RmsNorm norm;
  mx::Sink sink;

  template <class T>
  RL_FN void operator()(auto& row, Ref<In<T>> input, auto weight, auto counter) const {
    const auto x = row.load(input);
    const auto w = row.load(weight, 1.f);
    store_mx<T>(row, sink, counter, norm.formula<T>(row, x), x, w);
  }

  template <class T>
  RL_FN void operator()(auto& row, Ref<In<T>> input, auto residual, auto weight, auto sum, auto counter) const {
    const auto x = row.load(input);
    const auto r = row.load(residual);
    const auto w = row.load(weight, 1.f);
    const auto add = [](auto x, auto r) { return x + r; };
    const auto total = row.store(sum, add, x, r);
    store_mx<T>(row, sink, counter, norm.formula<T>(row, total), total, w);
  }
};

struct SwigluMx {
  mx::Sink sink;

  template <class T>
  RL_FN void operator()(auto& row, Ref<In<T>> gate, auto up, auto counter) const {
    const auto formula = [](auto x, auto u) { return activate(RL_SILU, x) * u; };
    store_mx<T>(row, sink, counter, formula, row.load(gate), row.load(up));
  }
};

namespace mx {

inline Sink check_sink(const Tensor& floats, const Tensor& data, const Tensor& scales, const Codec& codec,
                       int32_t block_size, rl_mx_scale_layout layout) {
  require(floats.rank > 0, floats.name, " must have at least one dimension");
  const Blocks blocks = check_blocks(floats, data, scales, floats.rank - 1, codec, block_size, layout);
  require(Sink::takes(block_size), "block_size is ", block_size, ", but a fused form takes 32, 64 or 128");
  require(reinterpret_cast<uintptr_t>(data.data) % 8 == 0, "data is at ", data.data,
          ", but a fused form needs it 8-byte aligned");
  return {codec, blocks};
}

}  // namespace mx

void rms_norm_mx(auto& device, Tensor input, Tensor residual, Tensor weight, Tensor tensor_scale, float eps,
                 float weight_offset, bool round_before_weight, rl_mx_format format, int32_t block_size,
                 rl_mx_scale_layout scale_layout, rl_mx_scale_rule scale_rule, rl_mx_rounding rounding,
                 float target_max, float min_amax, Tensor data, Tensor scales, Tensor sum) {
  check_tensors({input.required("input"), residual.optional("residual"), weight.optional("weight"),
                 tensor_scale.optional("tensor_scale")},
                {data.required("data"), scales.required("scales"), sum.optional("sum")});
  require(residual.present == sum.present, "residual and sum must both be given, or neither");
  check_norm(input, 1, {&residual, &sum}, {&weight});
  check_disjoint(sum, weight);
  check_disjoint(sum, tensor_scale);
  const mx::Codec codec =
      mx::check_options(mx::check_format(format, tensor_scale), scale_rule, rounding, target_max, min_amax);
  const RmsNormMx program{{eps, offset_of(weight, weight_offset), round_before_weight},
                          mx::check_sink(input, data, scales, codec, block_size, scale_layout)};
  if (input.empty()) return;
  const Tensor counter = program.sink.counter(input);
  mx::clear_padding(device, program.sink.blocks);
  with_float_type(input.dtype, [&]<class T>() {
    if (!residual) return run_rows_into_sink(device, program, along(-1, In<T>{input}, AnyIn{weight}, Counter{counter}));
    run_rows_into_sink(device, program,
                       along(-1, In<T>{input}, In<T>{residual}, AnyIn{weight}, Out<T>{sum}, Counter{counter}));
  });
}

void swiglu_mx(auto& device, Tensor gate, Tensor up, Tensor tensor_scale, rl_mx_format format, int32_t block_size,
               rl_mx_scale_layout scale_layout, rl_mx_scale_rule scale_rule, rl_mx_rounding rounding, float target_max,
               float min_amax, Tensor data, Tensor scales) {
  check_tensors({gate.required("gate"), up.required("up"), tensor_scale.optional("tensor_scale")},
                {data.required("data"), scales.required("scales")});
  check_like(up, gate);
  const mx::Codec codec =
      mx::check_options(mx::check_format(format, tensor_scale), scale_rule, rounding, target_max, min_amax);
  const SwigluMx program{mx::check_sink(gate, data, scales, codec, block_size, scale_layout)};
  if (gate.empty()) return;
  const Tensor counter = program.sink.counter(gate);
  mx::clear_padding(device, program.sink.blocks);
  with_float_type(gate.dtype, [&]<class T>() {
    run_map_into_sink(device, program, along(-1, In<T>{gate}, In<T>{up}, Counter{counter}));
  });
}

}  // namespace rl
