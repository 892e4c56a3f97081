// Prefix sums. A back end supplies run_scan(device, scan).
#pragma once

#include "core/checks.h"
#include "math/ordered.h"
#include "ridgeline/scan.h"

namespace rl {

void cumsum(auto& device, Tensor input, int32_t dim, bool exclusive, bool reverse, Tensor output) {
  check_tensors({input.required("input")}, {output.required("output")});
  check_orderable(input);
  is_float(input.dtype) ? check_float(output) : check_index_dtype(output);
  check_shape(output, input.sizes());
  dim = check_dim(dim, input);
  if (input.empty()) return;

  const OperandSource sources[] = {{input, Role::kIn, 0}, {output, Role::kOut, 0}};
  Operand operands[2];
  const Layout layout = plan_layout(dim, 1, sources, operands);
  if (reverse) {
    for (Operand& operand : operands) {
      operand.data += (layout.width() - 1) * operand.strides[0];
      operand.strides[0] = -operand.strides[0];
    }
  }
  run_scan(device, Scan{layout, operands[0], operands[1], exclusive});
}

}  // namespace rl
