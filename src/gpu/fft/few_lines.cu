// Complex transforms so small that their latency is all their time: a block for each line, a thread for each butterfly,
// and nothing to read but the data.
#include <bit>

#include "gpu/fft/points.cuh"
#include "gpu/fft/transform.cuh"

namespace rl::gpu {
namespace {

constexpr int kRadix = 4;
constexpr int kFewestBits = 4;
constexpr int kMostBits = 11;

struct FewLines {
  const std::byte* in;
  std::byte* out;
  int64_t in_stride;
  int64_t out_stride;
  int in_length;
  float sign;  // the inverse is the conjugate of the conjugate's transform
  float scale;
};

RL_FN Point root_of(float half_turns) {
  Point root;
  sincospif(-half_turns, &root.im, &root.re);
  return root;
}

// Stockham's order: each pass reads points a quarter of the line apart. With an odd kBits, the first has radix 2.
template <int kBits>
__global__ void __launch_bounds__((1 << kBits) / kRadix) few_lines_kernel(const FewLines job) {
  constexpr int kThreads = (1 << kBits) / kRadix;
  constexpr int kFirstRadix = kBits % 2 == 0 ? kRadix : 2;
  constexpr int kLaterPasses = (kBits - 1) / 2;
  __shared__ Point buffers[2][1 << kBits];
  const int thread = threadIdx.x;
  fourier::Twiddles<kRadix, false> twiddles[kLaterPasses];
  RL_UNROLL
  for (int pass = 0; pass < kLaterPasses; ++pass) {
    const int done = kFirstRadix << 2 * pass;
    const float half_turns = static_cast<float>(thread % done) * (2.f / static_cast<float>(kRadix * done));
    const Point first = root_of(half_turns);
    const Point second = root_of(2 * half_turns);
    twiddles[pass] = {{first, second, first * second}};
  }
  follow_previous_kernel();

  const auto* in = reinterpret_cast<const Point*>(job.in + blockIdx.x * job.in_stride) + thread;
  Point x[kRadix];
  RL_UNROLL
  for (int r = 0; r < kRadix; ++r)
    x[r] = read_word(reinterpret_cast<const std::byte*>(in + r * kThreads), thread + r * kThreads < job.in_length);
  RL_UNROLL
  for (Point& point : x) point.im *= job.sign;
  if constexpr (kFirstRadix == 2) {
    RL_UNROLL
    for (int r = 0; r < 2; ++r) {
      buffers[0][2 * (thread + r * kThreads)] = x[r] + x[r + 2];
      buffers[0][2 * (thread + r * kThreads) + 1] = x[r] - x[r + 2];
    }
  } else {
    butterfly(x);
    RL_UNROLL
    for (int r = 0; r < kRadix; ++r) buffers[0][kRadix * thread + r] = x[r];
  }

  auto* out = reinterpret_cast<Point*>(job.out + blockIdx.x * job.out_stride) + thread;
  RL_UNROLL
  for (int pass = 0; pass < kLaterPasses; ++pass) {
    const int done = kFirstRadix << 2 * pass;
    __syncthreads();
    RL_UNROLL
    for (int r = 0; r < kRadix; ++r) x[r] = buffers[pass % 2][thread + r * kThreads];
    twiddles[pass].apply(x);
    butterfly(x);
    RL_UNROLL
    for (int r = 0; r < kRadix; ++r) {
      if (pass + 1 < kLaterPasses)
        buffers[(pass + 1) % 2][(thread / done * kRadix + r) * done + thread % done] = x[r];
      else
        out[r * kThreads] = {x[r].re * job.scale, x[r].im * (job.scale * job.sign)};
    }
  }
}

template <int kBits = kFewestBits>
auto kernel_of(int bits) {
  if constexpr (kBits < kMostBits)
    if (bits > kBits) return kernel_of<kBits + 1>(bits);
  return &few_lines_kernel<kBits>;
}

}  // namespace

bool transform_few_lines(Device& device, const fourier::Lines& lines) {
  constexpr int kMostForEachProcessor = 8;  // fft 1024 512
  const auto n = static_cast<uint64_t>(lines.n);
  const int bits = std::countr_zero(n);
  if (!std::has_single_bit(n) || bits < kFewestBits || bits > kMostBits || !is_dense_and_complex(lines)) return false;
  if (lines.layout.rank > 2 || lines.layout.rows > kMostForEachProcessor * device.properties().processors) return false;
  device.log("a block for each line");
  device.launch(kernel_of(bits), {lines.layout.rows, dim3(n / kRadix)},
                {lines.in.data, lines.out.data, lines.in.strides[1], lines.out.strides[1],
                 static_cast<int>(lines.in.length), lines.inverse ? -1.f : 1.f, lines.scale});
  return true;
}

}  // namespace rl::gpu
