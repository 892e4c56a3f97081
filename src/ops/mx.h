// MX quantization. Each back end supplies quantize_blocks, dequantize_blocks, find_tensor_scale and clear_bytes.
#pragma once

#include "ops/copy.h"
#include "ops/mx_blocks.h"

namespace rl {
namespace mx {

Tensor packed_copy(auto& device, const Tensor& input) {
  const Tensor packed = device.temporary(input.dtype, input.sizes());
  copy(device, input, packed);
  return packed;
}

// Calls body(slabs) on the input, or on a packed copy if it has other strides.
void read_slabs(auto& device, const Tensor& input, int axis, auto body) {
  const std::optional<int64_t> pitch = pitch_of(input, axis);
  if (!pitch) return read_slabs(device, packed_copy(device, input), axis, body);
  with_float_type(input.dtype, [&]<class T>() { body(Slabs<const T>{static_cast<const T*>(input.data), *pitch}); });
}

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
  mx::read_slabs(device, input, axis, [&](auto slabs) {
    mx::clear_padding(device, blocks);
    if (slabs.pitch == blocks.length * blocks.inner) blocks.join_outer();
    quantize_blocks(device, codec, blocks, slabs);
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
  const bool direct = mx::is_packed(output);
  const Tensor packed = direct ? output : device.temporary(output.dtype, output.sizes());
  blocks.join_outer();
  with_float_type(output.dtype,
                  [&]<class T>() { dequantize_blocks(device, codec, blocks, static_cast<T*>(packed.data)); });
  if (!direct) copy(device, packed, output);
}

void mx_tensor_scale(auto& device, Tensor input, Tensor tensor_scale) {
  check_tensors({input.required("input")}, {tensor_scale.required("tensor_scale")});
  check_float(input);
  mx::check_tensor_scale(tensor_scale);
  mx::read_slabs(device, input, 0, [&](auto slabs) {
    find_tensor_scale(device, slabs.data, input.numel(), static_cast<float*>(tensor_scale.data));
  });
}

}  // namespace rl
