// Matrix products on the CPU (see math/product.h).
#pragma once

#include "cpu/device.h"
#include "math/product.h"

namespace rl::cpu {

void run_product(Device& device, const Product& product);

}  // namespace rl::cpu
