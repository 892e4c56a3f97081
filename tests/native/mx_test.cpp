// MX quantization through the C++ API. tests/mx/ compares the bytes of every mode.
#include "support.h"

namespace {

using Bytes = std::vector<uint8_t>;

TEST(Mx, QuantizesAndDequantizes) {
  const Floats x = {12, -1, 3, 5};
  Bytes data(2, 0xa5);
  Bytes scales(2, 0xa5);
  Floats y(4, NAN);
  const Tensor packed(data.data(), {2});
  const Tensor paired(scales.data(), {1, 2});
  ridgeline::mx_quantize(Tensor(x.data(), {4}), std::nullopt, -1, RL_MX_FP4_E2M1, 32, RL_MX_PAIRED, RL_MX_FLOOR,
                         RL_MX_NEAREST_EVEN, 0, 0, packed, paired);
  EXPECT_EQ(data, (Bytes{0x97, 0x43}));
  EXPECT_EQ(scales, (Bytes{128, 0}));
  ridgeline::mx_dequantize(packed, paired, std::nullopt, -1, RL_MX_FP4_E2M1, 32, RL_MX_PAIRED, Tensor(y.data(), {4}));
  EXPECT_EQ(y, (Floats{12, -1, 3, 4}));
}

TEST(Mx, FindsTheTensorScale) {
  const Floats x = {1, -5376, 3};
  float scale = NAN;
  ridgeline::mx_tensor_scale(Tensor(x.data(), {3}), Tensor(&scale, {}));
  EXPECT_EQ(scale, 2);
}

}  // namespace
