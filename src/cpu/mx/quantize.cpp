// A thread takes a tile that fits its cache, finds the scales, and then encodes it in whole vectors. Where a slab's
// rows are short, a vector spans several of them, and the scales are rotated to match.
#include "cpu/mx/quantize.h"

#include <array>
#include <mutex>

#include "cpu/ints.h"

namespace rl::cpu {
namespace {

constexpr int64_t kTileElements = 4096;  // of a tile of several slabs
constexpr int kMostColumns = 512;        // wider slabs are cut; also bounds the scales of a tile
constexpr int kColumnGrain = 32;         // of those cuts

// Consecutive slabs of one outer index, or some columns of one slab.
struct Tile {
  int64_t p, block, column;
  int slabs, columns;
  int64_t rows;  // of all its slabs; the last one may be short

  int scale_count() const { return slabs * columns; }
  int64_t offset(const mx::Blocks& blocks) const { return block * blocks.size * blocks.inner + column; }
};

class Tiling {
 public:
  explicit Tiling(const mx::Blocks& blocks)
      : blocks_(blocks),
        slabs_(std::max<int64_t>(kTileElements / (blocks.size * blocks.inner), 1)),
        bands_(ceil_div(blocks.count, slabs_)),
        pieces_(blocks.inner <= kMostColumns ? 1 : ceil_div(blocks.inner, kMostColumns - 2 * kColumnGrain)) {}

  // Calls body(tile) for every tile, on the device's threads.
  void run(Device& device, auto body) const {
    const int64_t tiles = blocks_.outer * bands_ * pieces_;
    device.log("mx, ", tiles, " tiles of ", slabs_, " slabs, ", device.threads_for(blocks_.elements()), " threads");
    device.parallel_for(tiles, blocks_.elements(), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index)
        body(tile(index / pieces_ / bands_, index / pieces_ % bands_, index % pieces_));
    });
  }

 private:
  Tile tile(int64_t p, int64_t band, int64_t piece) const {
    const int64_t block = band * slabs_;
    const int64_t slabs = std::min(slabs_, blocks_.count - block);
    const int64_t rows = std::min(slabs * blocks_.size, blocks_.length - block * blocks_.size);
    return {p, block, cut(piece), static_cast<int>(slabs), static_cast<int>(cut(piece + 1) - cut(piece)), rows};
  }

  // The pieces are nearly equal, so that none is narrower than a vector.
  int64_t cut(int64_t piece) const {
    if (piece == 0 || piece == pieces_) return piece == 0 ? 0 : blocks_.inner;
    const int64_t grains = blocks_.inner / kColumnGrain;
    return (grains / pieces_ * piece + std::min(piece, grains % pieces_)) * kColumnGrain;
  }

  const mx::Blocks& blocks_;
  int64_t slabs_, bands_, pieces_;
};

// Entry i of row n is i % n.
constexpr auto kRemainders = [] {
  std::array<std::array<int32_t, size_t{2} * kLanes>, kLanes> table{};
  for (int n = 1; n < kLanes; ++n)
    for (int i = 0; i < 2 * kLanes; ++i) table[n][i] = i % n;
  return table;
}();

Lanes permuted(Lanes x, const int32_t* lanes) { return hn::TableLookupLanes(x.v, hn::SetTableIndices(kF32, lanes)); }

// Compared as integers, so that a NaN is the largest.
Ints magnitude(Lanes x) { return bits_of(abs(x)); }

// For slabs narrower than a vector, which then takes several rows at a time. `readable` bounds whole-vector loads.
template <class T>
void find_narrow_amax(const T* from, int64_t readable, const Tile& tile, int block_size, int first, float* amax) {
  const int columns = tile.columns;
  const int stride = static_cast<int>(std::bit_floor(static_cast<unsigned>(kLanes / columns))) * columns;
  const int64_t slab_size = int64_t{block_size} * columns;
  const int64_t end = tile.rows * columns;
  const Ints lanes = hn::Iota(kI32, 0);
  for (int slab = first; slab < tile.slabs; ++slab) {
    int64_t at = slab * slab_size;
    Ints largest = 0;
    if (const int64_t stop = at + slab_size; stop <= end && stop - stride + kLanes <= readable) {
      for (; at < stop; at += stride) largest = max(largest, magnitude(read(from + at, Whole{})));
    } else {
      for (; at < std::min(stop, end); at += stride)
        largest = max(largest, magnitude(read(from + at, static_cast<int>(std::min<int64_t>(stride, end - at)))));
    }
    for (int half = stride / 2; half >= columns; half /= 2) {
      const auto partners = hn::IndicesFromVec(kI32, ((lanes + half) & (kLanes - 1)).v);
      largest = max(largest, hn::TableLookupLanes(largest.v, partners));
    }
    write(float_of(largest), amax + slab * columns, Whole{});
  }
}

// Whole blocks of the last axis, kCount of them, with kLanes / kCount lanes each. Neighbouring lanes merge as two
// vectors become one, which takes far fewer shuffles than reducing each block alone.
template <int kCount, class T>
Ints amax_of_runs(const T* from, int block_size) {
  if constexpr (kCount == 1) {
    Ints largest = magnitude(read(from, Whole{}));
    for (int at = kLanes; at < block_size; at += kLanes) largest = max(largest, magnitude(read(from + at, Whole{})));
    return largest;
  } else {
    const Ints low = amax_of_runs<kCount / 2>(from, block_size);
    const Ints high = amax_of_runs<kCount / 2>(from + kCount / 2 * block_size, block_size);
    return max(Ints(hn::ConcatEven(kI32, high.v, low.v)), hn::ConcatOdd(kI32, high.v, low.v));
  }
}

template <class T>
void find_wide_amax(const T* from, int64_t inner, const Tile& tile, int block_size, float* amax) {
  for (int slab = 0; slab < tile.slabs; ++slab) {
    const int64_t top = int64_t{slab} * block_size;
    const int64_t bottom = std::min(top + block_size, tile.rows);
    for (int next = 0; next < tile.columns; next += kLanes) {
      const int column = std::min(next, tile.columns - kLanes);
      Ints largest = 0;
      for (int64_t row = top; row < bottom; ++row)
        largest = max(largest, magnitude(read(from + row * inner + column, Whole{})));
      write(float_of(largest), amax + slab * tile.columns + column, Whole{});
    }
  }
}

// Calls body(offset, count, factor) over a tile's elements, each lane with the entry of `factors` for its block.
void each_scaled(const mx::Blocks& blocks, const Tile& tile, const float* factors, auto body) {
  const int columns = tile.columns;
  if (const int64_t inner = blocks.inner; columns != inner) {
    for (int64_t row = 0; row < tile.rows; ++row)
      each_vector(0, columns,
                  [&](int64_t at, auto count) { body(row * inner + at, count, read(factors + at, Whole{})); });
    return;
  }
  const int64_t slab_size = int64_t{blocks.size} * columns;
  const int64_t end = tile.rows * columns;
  if (columns == 1 && end % kLanes == 0) {
    for (int64_t at = 0, left = slab_size; at < end; at += kLanes) {
      body(at, Whole{}, Lanes(*factors));
      left -= kLanes;
      if (left == 0) left = slab_size, ++factors;
    }
    return;
  }
  const int advance = kLanes % columns;
  for (int64_t begin = 0; begin < end; begin += slab_size, factors += columns) {
    const auto walk = [&](auto factor_from) {
      int phase = 0;
      each_vector(begin, std::min(begin + slab_size, end), [&](int64_t at, auto count) {
        body(at, count, factor_from(phase));
        phase += phase + advance < columns ? advance : advance - columns;
      });
    };
    if (columns < kLanes) {
      const Lanes own = read(factors, Whole{});
      walk([&](int phase) { return permuted(own, &kRemainders[columns][phase]); });
    } else {
      float wrapped[kMostColumns + kLanes];
      std::copy_n(factors, columns, wrapped);
      std::copy_n(factors, kLanes, wrapped + columns);
      walk([&](int phase) { return read(wrapped + phase, Whole{}); });
    }
  }
}

// Calls body(stored scale, index in the tile).
void each_scale(const mx::Blocks blocks, const Tile tile, auto body) {
  if (blocks.layout == RL_MX_PLAIN) {
    uint8_t* first = &blocks.scale(tile.p, tile.block, tile.column);
    for (int i = 0; i < tile.scale_count(); ++i) body(first[i], i);
    return;
  }
  for (int column = 0; column < tile.columns; ++column)
    for (int slab = 0; slab < tile.slabs; ++slab)
      body(blocks.scale(tile.p, tile.block + slab, tile.column + column), slab * tile.columns + column);
}

uint8_t* codes_of(const mx::Codec& codec, const mx::Blocks& blocks, const Tile& tile) {
  return blocks.data +
         (tile.p * blocks.length * blocks.inner + tile.offset(blocks)) / (codec.element.nibbles() ? 2 : 1);
}

// `from` is the tile's first element. The codec is a copy, which the stores of bytes cannot alias.
template <class T>
[[gnu::flatten]] void quantize_tile(const mx::Codec codec, const mx::Blocks& blocks, const Tile tile, const T* from) {
  float factors[kMostColumns + kLanes];
  uint8_t bytes[kMostColumns + kLanes];
  const int runs = tile.columns == 1 ? static_cast<int>(tile.rows / blocks.size) / kLanes * kLanes : 0;
  for (int slab = 0; slab < runs; slab += kLanes)
    write(float_of(amax_of_runs<kLanes>(from + slab * blocks.size, blocks.size)), factors + slab, Whole{});
  if (tile.columns < kLanes)
    find_narrow_amax(from, blocks.length * blocks.inner - tile.offset(blocks), tile, blocks.size, runs, factors);
  else
    find_wide_amax(from, blocks.inner, tile, blocks.size, factors);
  write(0.f, factors + tile.scale_count(), Whole{});
  for (int at = 0; at < tile.scale_count(); at += kLanes) {
    const auto scale = codec.scale(bits_of(read(factors + at, Whole{})));
    write_bytes(scale.code, bytes + at, Whole{});
    write(scale.value, factors + at, Whole{});
  }
  each_scale(blocks, tile, [&](uint8_t& stored, int i) { stored = bytes[i]; });

  uint8_t* to = codes_of(codec, blocks, tile);
  const int64_t next_tile = tile.columns == blocks.inner ? tile.rows * tile.columns : tile.columns;
  const auto encode = [&](auto rounding, auto store) {
    each_scaled(blocks, tile, factors, [&](int64_t at, auto count, Lanes multiplier) {
      hwy::Prefetch(from + at + next_tile);
      const Lanes x = select_less(0.f, multiplier, read(from + at, count), 0.f);
      store(codec.element.with_signs(codec.element.round(x, multiplier, rounding).code, bits_of(x) >> 31), at, count);
    });
  };
  const auto as_bytes = [to](Ints codes, int64_t at, auto count) { write_bytes(codes, to + at, count); };
  const auto as_nibbles = [to](Ints codes, int64_t at, auto count) { write_nibbles(codes, to + (at >> 1), count); };
  const auto with_rounding = [&](auto rounding) {
    codec.element.nibbles() ? encode(rounding, as_nibbles) : encode(rounding, as_bytes);
  };
  if (codec.rounding == RL_MX_NEAREST_EVEN) return with_rounding(std::integral_constant<int, RL_MX_NEAREST_EVEN>{});
  with_rounding(codec.rounding);
}

template <class T>
[[gnu::flatten]] void dequantize_tile(const mx::Codec codec, const mx::Blocks& blocks, const Tile tile, T* output) {
  float factors[kMostColumns + kLanes];
  uint8_t bytes[kMostColumns + kLanes] = {};
  each_scale(blocks, tile, [&](uint8_t stored, int i) { bytes[i] = stored; });
  write(0.f, factors + tile.scale_count(), Whole{});
  for (int at = 0; at < tile.scale_count(); at += kLanes)
    write(codec.factor(read_bytes(bytes + at, Whole{})), factors + at, Whole{});

  const uint8_t* from = codes_of(codec, blocks, tile);
  T* to = output + tile.offset(blocks);
  each_scaled(blocks, tile, factors, [&](int64_t at, auto count, Lanes factor) {
    const Ints codes = codec.element.nibbles() ? read_nibbles(from + (at >> 1), count) : read_bytes(from + at, count);
    write(codec.element.decode(codes) * factor, to + at, count);
  });
}

}  // namespace

template <class T>
void quantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks, mx::Slabs<const T> input) {
  Tiling(blocks).run(device, [&](const Tile& tile) {
    quantize_tile(codec, blocks, tile, input.data + tile.p * input.pitch + tile.offset(blocks));
  });
}

template <class T>
void quantize_piece(const mx::Sink& sink, int64_t counter, std::span<const T> piece) {
  const int64_t row = counter >> sink.row_shift;
  const int64_t first = counter - (row << sink.row_shift);
  const int64_t length = std::ssize(piece);
  for (int64_t at = 0; at < length; at += kTileElements) {
    const int64_t count = std::min(kTileElements, length - at);
    const auto slabs = static_cast<int>(ceil_div(count, sink.blocks.size));
    quantize_tile(sink.codec, sink.blocks, {row, (first + at) >> sink.size_log2, 0, slabs, 1, count}, &piece[at]);
  }
}

template <class T>
void dequantize_blocks(Device& device, const mx::Codec& codec, const mx::Blocks& blocks, T* output) {
  Tiling(blocks).run(device, [&](const Tile& tile) {
    dequantize_tile(codec, blocks, tile, output + tile.p * blocks.length * blocks.inner);
  });
}

template <class T>
void find_tensor_scale(Device& device, const T* input, int64_t count, float* tensor_scale) {
  int32_t amax = 0;
  std::mutex mutex;
  device.parallel_for(count, count, [&](int64_t begin, int64_t end) {
    Ints largest = 0;
    each_vector(begin, end,
                [&](int64_t at, auto lanes) { largest = max(largest, magnitude(read(input + at, lanes))); });
    const std::lock_guard lock(mutex);
    amax = std::max(amax, hn::GetLane(hn::MaxOfLanes(kI32, largest.v)));
  });
  *tensor_scale = mx::tensor_scale_of(amax);
}

#define RL_INSTANTIATE(T)                                                                               \
  template void quantize_blocks(Device&, const mx::Codec&, const mx::Blocks&, mx::Slabs<const T>);      \
  template void dequantize_blocks(Device&, const mx::Codec&, const mx::Blocks&, std::add_pointer_t<T>); \
  template void quantize_piece(const mx::Sink&, int64_t, std::span<const T>);                           \
  template void find_tensor_scale(Device&, const T*, int64_t, float*)
RL_INSTANTIATE(float);
RL_INSTANTIATE(f16);
RL_INSTANTIATE(bf16);
#undef RL_INSTANTIATE

}  // namespace rl::cpu
