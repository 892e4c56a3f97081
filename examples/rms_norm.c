/* RMSNorm of two rows, from C. */
#include <ridgeline/ridgeline.h>
#include <stdio.h>

int main(void) {
  float x[2][4] = {{1, 1, 1, 1}, {0, 6, 0, 8}};
  float w[4] = {1, 2, 3, 4};
  float y[2][4];
  const rl_tensor input = {.data = x, .dtype = RL_FLOAT32, .rank = 2, .shape = {2, 4}, .strides = {4, 1}};
  const rl_tensor weight = {.data = w, .dtype = RL_FLOAT32, .rank = 1, .shape = {4}, .strides = {1}};
  const rl_tensor output = {.data = y, .dtype = RL_FLOAT32, .rank = 2, .shape = {2, 4}, .strides = {4, 1}};

  if (rl_rms_norm(NULL, &input, &weight, /*normalized_rank=*/1, /*eps=*/1e-6f, /*weight_offset=*/0,
                  /*round_before_weight=*/false, &output) != RL_OK) {
    fprintf(stderr, "%s\n", rl_last_error());
    return 1;
  }
  for (int row = 0; row < 2; ++row) printf("%.2f %.2f %.2f %.2f\n", y[row][0], y[row][1], y[row][2], y[row][3]);
  return 0;
}
