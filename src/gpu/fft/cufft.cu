// Transforms by cuFFT, which is loaded when first needed, and the copies that give it what it can take.
#include <cufft.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>

#include "gpu/fft/plans.cuh"
#include "gpu/fft/points.cuh"
#include "gpu/fft/transform.cuh"

namespace rl::gpu {
namespace {

using fourier::Kind;
using fourier::Lines;
using fourier::Side;

// Beyond it cuFFT uses Bluestein's algorithm.
constexpr int kLargestCufftRadix = 127;
// cuFFT scatters longer lines more slowly than a copy does: fft 2048 16384 dim=0.
constexpr int kLongestScattered = 4096;

class Library {
  void* handle_ = open();

  static void* open() {
    const std::string name = text("libcufft.so.", CUFFT_VER_MAJOR);
    void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail(RL_ERROR_UNSUPPORTED, "this length needs cuFFT: ", dlerror());
    return handle;
  }

  void* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (symbol == nullptr) fail(RL_ERROR_UNSUPPORTED, "cuFFT has no ", name);
    return symbol;
  }

 public:
#define RL_CUFFT_FUNCTION(name) \
  decltype(&cufft##name) name = reinterpret_cast<decltype(&cufft##name)>(find("cufft" #name))
  RL_CUFFT_FUNCTION(Create);
  RL_CUFFT_FUNCTION(Destroy);
  RL_CUFFT_FUNCTION(SetAutoAllocation);
  RL_CUFFT_FUNCTION(MakePlanMany64);
  RL_CUFFT_FUNCTION(SetStream);
  RL_CUFFT_FUNCTION(SetWorkArea);
  RL_CUFFT_FUNCTION(ExecC2C);
  RL_CUFFT_FUNCTION(ExecR2C);
  RL_CUFFT_FUNCTION(ExecC2R);
#undef RL_CUFFT_FUNCTION
};

const Library& cufft() {
  static const Library library;
  return library;
}

void check_cufft(cufftResult result) {
  if (result == CUFFT_SUCCESS) return;
  fail(result == CUFFT_ALLOC_FAILED ? RL_ERROR_MEMORY : RL_ERROR_DEVICE, "cuFFT error ", static_cast<int>(result));
}

// Distances are in elements.
struct Batch {
  Kind kind;
  long long n, lines, in_step, in_stride, out_step, out_stride;

  auto key() const { return std::tuple(kind, n, lines, in_step, in_stride, out_step, out_stride); }
};

class LibraryPlan {
 public:
  LibraryPlan(Batch batch, cudaStream_t stream) : batch_(batch) {
    // Making such a plan waits for the GPU, which would spoil the capture.
    cudaStreamCaptureStatus capture;
    check(cudaStreamIsCapturing(stream, &capture));
    if (capture != cudaStreamCaptureStatusNone && fourier::largest_factor(batch.n) > kLargestCufftRadix)
      fail(RL_ERROR_UNSUPPORTED, "cuFFT cannot plan the length ", batch.n,
           " during a capture; make the call once before");
    constexpr cufftType kTypes[] = {CUFFT_C2C, CUFFT_R2C, CUFFT_C2R};
    const fourier::Transform sizes{batch.kind, false, batch.n};
    long long inputs = sizes.inputs();
    long long outputs = sizes.outputs();
    const bool packed =
        batch.in_step == 1 && batch.in_stride == inputs && batch.out_step == 1 && batch.out_stride == outputs;
    check_cufft(cufft().SetAutoAllocation(handle_.value, 0));
    check_cufft(cufft().MakePlanMany64(handle_.value, 1, &batch.n, packed ? nullptr : &inputs, batch.in_step,
                                       batch.in_stride, packed ? nullptr : &outputs, batch.out_step, batch.out_stride,
                                       kTypes[static_cast<int>(batch.kind)], batch.lines, &work_bytes_));
  }

  // cuFFT does not tell what its tables take.
  size_t bytes() const { return batch_.n * sizeof(Point); }

  // The stream and the work area are the plan's only while it launches.
  void run(Device& device, void* in, void* out, bool inverse) {
    void* work = device.allocate(work_bytes_);
    const std::lock_guard lock(mutex_);
    const cufftHandle plan = handle_.value;
    check_cufft(cufft().SetStream(plan, device.stream()));
    if (work != nullptr) check_cufft(cufft().SetWorkArea(plan, work));
    auto* complex_in = static_cast<cufftComplex*>(in);
    auto* complex_out = static_cast<cufftComplex*>(out);
    if (batch_.kind == Kind::kToHalf) return check_cufft(cufft().ExecR2C(plan, static_cast<float*>(in), complex_out));
    if (batch_.kind == Kind::kFromHalf) return check_cufft(cufft().ExecC2R(plan, complex_in, static_cast<float*>(out)));
    check_cufft(cufft().ExecC2C(plan, complex_in, complex_out, inverse ? CUFFT_INVERSE : CUFFT_FORWARD));
  }

 private:
  struct Handle {
    cufftHandle value;
    Handle() { check_cufft(cufft().Create(&value)); }
    ~Handle() { cufft().Destroy(value); }
  };

  Batch batch_;
  Handle handle_;
  size_t work_bytes_ = 0;
  std::mutex mutex_;
};

// A copy from lines.in to lines.out that pads, converts and scales.
struct Move {
  Lines lines;
  bool has_edges = false;  // it moves a half spectrum
  bool mirrors = false;    // from a half spectrum to a whole one
  int line_bits = 0;       // a block takes 2^line_bits lines
  int64_t pieces = 1;      // of a line
  Divisor by_pieces;
  Divisor by_groups_in_run;
};

constexpr int kMoveThreads = 256;
constexpr int kMoveDepth = 4;
constexpr int kMovePoints = kMoveThreads * kMoveDepth;

__global__ void __launch_bounds__(kMoveThreads) move_kernel(const __grid_constant__ Move move) {
  const Lines& lines = move.lines;
  const int64_t group = move.by_pieces.divide(int64_t{blockIdx.x});
  const int64_t run = move.by_groups_in_run.divide(group);
  const int64_t groups_in_run = (lines.run() + (1 << move.line_bits) - 1) >> move.line_bits;
  const int64_t line = ((group - run * groups_in_run) << move.line_bits) + threadIdx.x % (1U << move.line_bits);
  const int64_t first =
      (blockIdx.x - group * move.pieces) * (kMovePoints >> move.line_bits) + (threadIdx.x >> move.line_bits);
  const int step = kMoveThreads >> move.line_bits;
  const Lines::Offsets offsets = lines.offsets_of(run * lines.run() + line);
  follow_previous_kernel();
  if (line >= lines.run()) return;

  const auto source_of = [&](int64_t i) { return move.mirrors && 2 * i > lines.n ? lines.n - i : i; };
  const auto address_of = [&](int64_t i) { return lines.in.data + offsets.in + source_of(i) * lines.in.strides[0]; };
  const auto is_read = [&](int64_t i) { return i < lines.out.length && source_of(i) < lines.in.length; };
  Point points[kMoveDepth];
  if (lines.in.dtype == RL_COMPLEX64) {
    RL_UNROLL
    for (int d = 0; d < kMoveDepth; ++d) points[d] = read_word(address_of(first + d * step), is_read(first + d * step));
  } else {
    RL_UNROLL
    for (int d = 0; d < kMoveDepth; ++d)
      points[d] = {read_part(address_of(first + d * step), lines.in.dtype, is_read(first + d * step)), 0};
  }
  RL_UNROLL
  for (int d = 0; d < kMoveDepth; ++d) {
    const int64_t i = first + d * step;
    if (i >= lines.out.length) return;
    Point point = points[d] * lines.scale;
    if (move.has_edges && (i == 0 || 2 * i == lines.n)) point = as_edge(point, lines.edge);
    if (move.mirrors && (2 * i > lines.n) != lines.inverse) point = conjugate(point);
    std::byte* to = lines.out.data + offsets.out + i * lines.out.strides[0];
    lines.out.dtype == RL_COMPLEX64 ? write_word(point, to) : write_part(point.re, to, lines.out.dtype, true);
  }
}

void run_move(const Device& device, Move move, const Side& from, const Side& to, float scale) {
  constexpr int64_t kAcrossLines = 8;
  Lines& lines = move.lines;
  lines.in = from;
  lines.out = to;
  lines.scale = scale;
  const int64_t filling = std::clamp<int64_t>(kMovePoints / ceil_pow2(to.length), 1, kMoveThreads);
  const int64_t together = std::max(filling, from.across() || to.across() ? kAcrossLines : 1);
  move.line_bits = std::countr_zero<uint64_t>(std::min(together, ceil_pow2(lines.run())));
  move.pieces = ceil_div(to.length, kMovePoints >> move.line_bits);
  move.by_pieces = Divisor(move.pieces);
  const int64_t groups_in_run = ceil_div(lines.run(), 1 << move.line_bits);
  move.by_groups_in_run = Divisor(groups_in_run);
  device.launch(move_kernel, {lines.layout.rows / lines.run() * groups_in_run * move.pieces, kMoveThreads}, move);
}

Side packed_side(Device& device, const Layout& layout, rl_dtype dtype, int64_t length) {
  Side side{device.allocate<std::byte>(layout.rows * length * size_of(dtype)), dtype, length, {size_of(dtype)}};
  for (int dim = 1; dim < layout.rank; ++dim)
    side.strides[dim] = side.strides[dim - 1] * (dim == 1 ? length : layout.sizes[dim - 1]);
  return side;
}

// Whether cuFFT can use a side where it lies. It may overwrite a real input that is not dense.
bool suits(const Side& side, const Layout& layout, rl_dtype dtype, int64_t length) {
  if (side.dtype != dtype || side.length != length || reinterpret_cast<uintptr_t>(side.data) % sizeof(Point) != 0)
    return false;
  if (dtype == RL_FLOAT32 ? side.strides[0] != sizeof(float) : side.strides[0] <= 0) return false;
  for (int dim = 2; dim < layout.rank; ++dim)
    if (side.strides[dim] != side.strides[dim - 1] * layout.sizes[dim - 1]) return false;
  return layout.rows == 1 || side.strides[1] >= length * side.strides[0] ||
         (side.strides[1] > 0 && side.strides[0] >= layout.rows * side.strides[1]);
}

// What cuFFT computes, and the copies around it.
struct Route {
  explicit Route(const Lines& lines)
      : mirrors(lines.kind == Kind::kComplex && lines.in.dtype != RL_COMPLEX64),
        inner{mirrors ? Kind::kToHalf : lines.kind, lines.inverse, lines.n},
        in_dtype(inner.kind == Kind::kToHalf ? RL_FLOAT32 : RL_COMPLEX64),
        out_dtype(inner.kind == Kind::kFromHalf ? RL_FLOAT32 : RL_COMPLEX64),
        copies_in(!suits(lines.in, lines.layout, in_dtype, inner.inputs())),
        copies_out(mirrors || !suits(lines.out, lines.layout, out_dtype, inner.outputs()) ||
                   (lines.out.across() && lines.n > kLongestScattered)) {}

  bool mirrors;  // half of a real signal's spectrum is the mirror image of the other
  fourier::Transform inner;
  rl_dtype in_dtype;
  rl_dtype out_dtype;
  bool copies_in;
  bool copies_out;
};

}  // namespace

bool cufft_needs_copies(const Lines& lines) {
  const Route route(lines);
  return route.copies_in || route.copies_out;
}

void clear_lines(const Device& device, const Lines& lines) { run_move(device, {lines}, lines.in, lines.out, 0); }

void transform_with_cufft(Device& device, const Lines& lines) {
  const auto [mirrors, inner, in_dtype, out_dtype, in_unsuited, copies_out] = Route(lines);
  const bool from_half = inner.kind == Kind::kFromHalf;
  const bool copies_in = in_unsuited || from_half;  // cuFFT overwrites a half spectrum
  const Side in = copies_in ? packed_side(device, lines.layout, in_dtype, inner.inputs()) : lines.in;
  const Side out = copies_out ? packed_side(device, lines.layout, out_dtype, inner.outputs()) : lines.out;

  const auto step_of = [](const Side& side) { return side.strides[0] / size_of(side.dtype); };
  const auto stride_of = [&](const Side& side) {
    return lines.layout.rows == 1 ? side.length * step_of(side) : side.strides[1] / size_of(side.dtype);
  };
  const Batch batch{inner.kind, lines.n, lines.layout.rows, step_of(in), stride_of(in), step_of(out), stride_of(out)};
  const auto plan = cached_plan<LibraryPlan>(device, batch.key(), batch, device.stream());
  device.log("cuFFT", copies_in ? ", from a copy" : "", copies_out ? ", to a copy" : "");
  if (copies_in) run_move(device, {lines, from_half}, lines.in, in, lines.scale);
  plan->run(device, in.data, out.data, lines.inverse);
  const float scale = copies_in ? 1 : lines.scale;
  const bool to_half = lines.kind == Kind::kToHalf;
  if (copies_out || scale != 1 || (to_half && lines.edge != 1))
    run_move(device, {lines, to_half, mirrors}, out, lines.out, scale);
}

}  // namespace rl::gpu
