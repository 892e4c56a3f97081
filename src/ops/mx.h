// MX quantization. Each back end supplies quantize_blocks, dequantize_blocks, find_tensor_scale and clear_bytes.
#pragma once

#include "math/program.h"
#include "ops/mx_strides.h"

namespace rl {
namespace mx {

void clear_padding(auto& device, const Blocks& blocks) {
  if (blocks.padded()) clear_bytes(device, blocks.scales, blocks.scale_bytes());
}

}  // namespace mx

void mx_quantize(auto& device, Tensor input, Tensor tensor_scale, int32_t axis, rl_mx_format format, int32_t block_size,
                 rl_mx_scale_layout scale_layout, rl_mx_scale_rule scale_rule, rl_mx_rounding rounding,
                 float target_max, float min_amax, Tensor data, Tensor scales) {
  check_tensors({input.required("input"), tensor_scale.optional("tensor_scale")},
                {data.required("data"), scales.required("scales")});
  axis = check_dim(axis, input, "axis");
  const mx::Codec codec =
      mx::check_options(mx::check_format(format, tensor_scale), scale_rule, rounding, target_max, min_amax);
  mx::Blocks blocks = mx::check_blocks(input, data, scales, axis, codec, block_size, scale_layout);
  if (input.empty()) return;
  mx::clear_padding(device, blocks);
  with_float_type(input.dtype, [&]<class T>() {
    const mx::Strided<const T> floats(input, axis, blocks);
    quantize_blocks(device, codec, blocks, floats);
  });
}

void mx_dequantize(auto& device, Tensor data, Tensor scales, Tensor tensor_scale, int32_t axis, rl_mx_format format,
                   int32_t block_size, rl_mx_scale_layout scale_layout, Tensor output) {
  check_tensors({data.required("data"), scales.required("scales"), tensor_scale.optional("tensor_scale")},
                {output.required("output")});
  check_disjoint(output, tensor_scale);
  axis = check_dim(axis, output, "axis");
  const mx::Codec codec = mx::check_format(format, tensor_scale);
  mx::Blocks blocks = mx::check_blocks(output, data, scales, axis, codec, block_size, scale_layout);
  if (output.empty()) return;
  with_float_type(output.dtype, [&]<class T>() {
    const mx::Strided<T> floats(output, axis, blocks);
    dequantize_blocks(device, codec, blocks, floats);
  });
}

void mx_tensor_scale(auto& device, Tensor input, Tensor tensor_scale) {
  check_tensors({input.required("input")}, {tensor_scale.required("tensor_scale")});
  check_float(input);
  mx::check_tensor_scale(tensor_scale);
  with_float_type(input.dtype, [&]<class T>() {
    find_tensor_scale(device, elementwise(In<T>{input}), static_cast<float*>(tensor_scale.data));
  });
}

}  // namespace rl
