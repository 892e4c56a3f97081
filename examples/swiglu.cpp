// SwiGLU straight from the halves of a packed gate/up projection, from C++.
#include <cstdio>
#include <ridgeline/ridgeline.hpp>

int main() {
  const float packed[2][4] = {{0, 1, 10, 10}, {2, -1, 10, 10}};
  float y[2][2];
  try {
    const ridgeline::Tensor gate(&packed[0][0], {2, 2}, {4, 1});
    const ridgeline::Tensor up(&packed[0][2], {2, 2}, {4, 1});
    ridgeline::swiglu(gate, up, ridgeline::Tensor(&y[0][0], {2, 2}));
  } catch (const ridgeline::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  for (const auto& row : y) std::printf("%.2f %.2f\n", row[0], row[1]);
}
