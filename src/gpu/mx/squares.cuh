// MX quantization of transposed matrices. A thread reads a square of 8 x 8 elements by columns, and writes its codes
// by rows. A block of threads takes a tile of whole MX blocks, whose maxima meet in shared memory.
#pragma once

#include "gpu/mx/codes.cuh"
#include "gpu/team.cuh"
#include "ops/mx_strides.h"

namespace rl::gpu {

constexpr int kSide = 8;
constexpr int kSquareThreads = 256;

// A thread's square is z * blockDim.x + x down its tile, and y across it.
struct SquaresJob {
  mx::Codec codec;
  mx::Blocks blocks;
  bool downward;  // MX blocks run down the columns, and not along the rows
  bool aligned_floats;
  bool aligned_codes;
  int64_t rows, columns;  // of a matrix
  int64_t row_step, column_step;
  int64_t tiles_down, tiles_across;
  Divisor by_tiles_down, by_tiles_across;
  Divisor by_squares;  // of an MX block
  int blocks_log2;     // of a tile, end to end
  int abreast_log2;    // its squares side by side

  // A pack of maxima from each thread, with one of padding against bank conflicts, and a multiplier for each block.
  RL_ANYWHERE int pitch() const { return (1 << abreast_log2) + 1; }
  RL_ANYWHERE int packs() const { return pitch() * (blocks.size / kSide << blocks_log2); }
  int shared_bytes(int element_size) const {
    return kSide * (packs() * element_size + (4 << blocks_log2 << abreast_log2));
  }
};

template <class T>
using Square = Several<Pack<T, kSide>, kSide>;

template <class T>
RL_FN Square<T> transposed(const Square<T>& packs) {
  Square<T> result;
  repeat<kSide>([&](int k) {
    repeat<Pack<T, kSide>::kWords>([&](int i) {
      if constexpr (sizeof(T) == 4)
        result[k].word[i] = packs[i].word[k];
      else
        result[k].word[i] =
            __byte_perm(packs[2 * i].word[k / 2], packs[2 * i + 1].word[k / 2], k % 2 ? 0x7632 : 0x5410);
    });
  });
  return result;
}

RL_FN Several<Codes<kSide>, kSide> transposed(const Several<Codes<kSide>, kSide>& codes) {
  Several<Codes<kSide>, kSide> result;
  repeat<kSide>([&](int k) {
    const auto two = [&](int first) {
      return __byte_perm(codes[first].word[k / 4], codes[first + 1].word[k / 4], k % 4 < 2 ? 0x5140 : 0x7362);
    };
    repeat<2>([&](int i) { result[k].word[i] = __byte_perm(two(4 * i), two(4 * i + 2), k % 2 ? 0x7632 : 0x5410); });
  });
  return result;
}

// Where a block of threads is: element (top, left) of a matrix.
struct SquareTile {
  unsigned matrix;
  int64_t top, left;

  RL_FN explicit SquareTile(const SquaresJob& job) {
    const unsigned band = job.by_tiles_across.divide(blockIdx.x);
    matrix = job.by_tiles_down.divide(band);
    top = uint64_t{band - matrix * static_cast<unsigned>(job.tiles_down)} * (blockDim.x * blockDim.z * kSide);
    left = uint64_t{blockIdx.x - band * static_cast<unsigned>(job.tiles_across)} * (blockDim.y * kSide);
  }
};

// A thread takes two MX blocks that lie side by side, in the order of plain scales.
template <class T>
RL_FN void find_tile_scales(const SquaresJob& job, const SquareTile& tile, const Pack<T, 2>* maxima,
                            float* multipliers) {
  const int squares = job.blocks.size / kSide;
  const int pairs_log2 = job.abreast_log2 + 2;
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
#pragma unroll 1
  for (int task = thread; task < 1 << pairs_log2 << job.blocks_log2; task += blockDim.x * blockDim.y * blockDim.z) {
    const int block = job.downward ? task >> pairs_log2 : task & ((1 << job.blocks_log2) - 1);
    const int pair = job.downward ? task & ((1 << pairs_log2) - 1) : task >> job.blocks_log2;
    Pack<T, 2> largest{};
#pragma unroll 2
    for (int square = block * squares; square < (block + 1) * squares; ++square) {
      const Pack<T, 2> next = maxima[square * job.pitch() * 4 + pair];
      repeat<Pack<T, 2>::kWords>(
          [&](int i) { largest.word[i] = larger_magnitudes(largest.word[i], next.word[i], T{}); });
    }
    const int64_t index = job.by_squares.divide((job.downward ? tile.top : tile.left) >> 3) + block;
    const int64_t line = (job.downward ? tile.left : tile.top) + 2 * pair;
    repeat<2>([&](int i) {
      const auto scale = job.codec.scale(mx::bits_of(largest.lanes()[i]) & mx::kMagnitude);
      multipliers[((block << pairs_log2) + pair) * 2 + i] = scale.value;
      if (index >= job.blocks.count || line + i >= (job.downward ? job.columns : job.rows)) return;
      job.blocks.scale(job.downward ? tile.matrix : tile.matrix * job.rows + line + i, index,
                       job.downward ? line + i : 0) = scale.code;
    });
  }
}

template <class T>
__global__ __launch_bounds__(kSquareThreads,
                             8 / sizeof(T)) void quantize_squares(const __grid_constant__ SquaresJob job,
                                                                  const __grid_constant__ mx::Strided<const T> input) {
  using P = Pack<T, kSide>;
  struct alignas(16) Maxima : P {};
  struct alignas(16) Multipliers : Lanes<kSide> {};
  const SquareTile tile(job);
  const unsigned down = threadIdx.z * blockDim.x + threadIdx.x;
  const int64_t row = tile.top + down * kSide;
  const int64_t column = tile.left + threadIdx.y * kSide;
  const int rows = ::min(job.rows - row, int64_t{kSide});
  const int columns = rows > 0 ? ::min(job.columns - column, int64_t{kSide}) : 0;
  const T* from =
      input.start(tile.matrix * (job.downward ? 1 : job.rows)) + row * job.row_step + column * job.column_step;

  Square<T> packs;
  follow_previous_kernel();
  if (job.aligned_floats) {
    repeat<kSide>([&](int k) { packs[k] = P::read(from + k * job.column_step, k < columns); });
  } else {
    repeat<kSide>([&](int k) {
      const auto* first = reinterpret_cast<const std::byte*>(from + k * job.column_step);
      packs[k] = P::gather(first, job.row_step * int64_t{sizeof(T)}, k < columns ? rows : 0);
    });
  }
  // From here on, element i of every pack belongs to the same MX block.
  if (job.downward) packs = transposed(packs);

  const unsigned along = job.downward ? down : threadIdx.y;
  const unsigned beside = job.downward ? threadIdx.y : down;
  auto* maxima = reinterpret_cast<Maxima*>(dynamic_shared());
  auto* shared_multipliers = reinterpret_cast<Multipliers*>(maxima + job.packs());
  Maxima largest{packs[0]};
  repeat<(kSide - 1) * P::kWords>([&](int i) {
    uint32_t& word = largest.word[i % P::kWords];
    word = larger_magnitudes(word, packs[1 + i / P::kWords].word[i % P::kWords], T{});
  });
  maxima[along * job.pitch() + beside] = largest;
  __syncthreads();
  find_tile_scales(job, tile, reinterpret_cast<Pack<T, 2>*>(maxima), reinterpret_cast<float*>(shared_multipliers));
  __syncthreads();
  if (columns <= 0) return;

  const Multipliers multipliers = shared_multipliers[(job.by_squares.divide(along) << job.abreast_log2) + beside];
  float least = multipliers[0];
  repeat<kSide>([&](int i) { least = fminf(least, multipliers[i]); });
  auto codes = encode(job.codec, packs, least == 0, [&](int, int i) { return multipliers[i]; });
  if (!job.downward) codes = transposed(codes);

  const int64_t first = (tile.matrix * job.rows + row) * job.columns + column;
  const bool nibbles = job.codec.element.nibbles();
  if (job.aligned_codes && rows == kSide) {
    const auto write = [&](auto nibbles) {
      uint8_t* to = job.blocks.data + (first >> nibbles);
      repeat<kSide>([&](int k) { codes[k].write(to + k * (job.columns >> nibbles), 0, nibbles); });
    };
    return nibbles ? write(std::true_type{}) : write(std::false_type{});
  }
  repeat<kSide>([&](int k) {
    if (k < rows) codes[k].scatter(job.blocks.data, first + k * job.columns, nibbles, columns);
  });
}

}  // namespace rl::gpu
