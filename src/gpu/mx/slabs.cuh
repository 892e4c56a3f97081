// MX along any axis. Eight rows of W columns are W packs of eight elements, wherever the rows end, so packs that lie
// W apart hold the same columns. A thread keeps four such packs in registers, and finds the scale of one column.
//
// A block of threads is (x, y, z): W columns, y slabs, and the z groups of 32 rows that make up a slab. Blocks of 16
// are taken two at a time: kScales is then 2, and a slab here is two slabs of them.
#pragma once

#include "gpu/mx/codes.cuh"
#include "gpu/team.cuh"
#include "ops/mx_strides.h"

namespace rl::gpu {

constexpr int kSlabPack = 8;
constexpr int kSlabPacks = 4;
constexpr int kGroupRows = kSlabPacks * kSlabPack;
constexpr int kMostSlabThreads = 512;

struct SlabsJob {
  mx::Codec codec;
  mx::Blocks blocks;
  int64_t slabs;   // of one outer index
  int64_t pieces;  // of a slab; with several, W is a power of two
  Divisor by_slabs;
  Divisor by_pieces;
  uint32_t inverse_columns;  // 2^22 / W, rounded up
  bool staged;               // codes leave through shared memory, because a thread's own would fill no sector
};

// A thread's packs and its column.
template <int kScales>
class SlabPlace {
 public:
  RL_FN explicit SlabPlace(const SlabsJob& job) : blocks_(job.blocks) {
    const int columns = blockDim.x;
    const unsigned band = job.pieces > 1 ? job.by_pieces.divide(int64_t{blockIdx.x}) : blockIdx.x;
    const int64_t left = uint64_t{blockIdx.x - band * static_cast<unsigned>(job.pieces)} * blockDim.x;
    slab_ = uint64_t{band} * blockDim.y + threadIdx.y;
    if (blocks_.outer > 1) {
      p = job.by_slabs.divide(slab_);
      slab_ -= p * job.slabs;
    }
    q_ = left + threadIdx.x;
    const int64_t top = (slab_ * blockDim.z + threadIdx.z) * kGroupRows;
    const int rows = p < blocks_.outer ? ::max(::min(blocks_.length - top, int64_t{kGroupRows}), int64_t{0}) : 0;
    const int width = ::min(blocks_.inner - left, int64_t{columns});
    rows_of_column_ = threadIdx.x < width ? rows : 0;

    const int row = threadIdx.x * kSlabPack * job.inverse_columns >> 22;
    column_ = threadIdx.x * kSlabPack - row * columns;
    row_ = top + row;
    offset_ = (top + row) * blocks_.inner + left + column_;
    remaining_ = rows * columns - threadIdx.x * kSlabPack;
    most_ = job.pieces > 1 ? ::min(width - column_, kSlabPack) : kSlabPack;
  }

  // Of pack k: its distance from element (p, 0, 0), its index in the tensor, and how many of its elements exist.
  RL_FN int64_t offset(int k) const { return offset_ + k * kSlabPack * blocks_.inner; }
  RL_FN int64_t index(int k) const { return p * blocks_.length * blocks_.inner + offset(k); }
  RL_FN int count(int k) const { return ::min(remaining_ - k * kSlabPack * static_cast<int>(blockDim.x), most_); }

  // For any strides: calls body(k, i, the address of element i of pack k, whether it exists).
  template <class T>
  RL_FN void each_element(const mx::Strided<T>& floats, auto body) const {
    T* row = floats.start(p) + row_ * floats.step;
    int column = column_;
    repeat<kSlabPack>([&](int i) {
      T* first = row + floats.inner.offset(q_ - threadIdx.x + column);
      repeat<kSlabPacks>([&](int k) { body(k, i, first + k * kSlabPack * floats.step, i < count(k)); });
      if (++column == blockDim.x) column = 0, row += floats.step;
    });
  }

  // Which of a column's scales pack k has.
  RL_FN static int scale_of(int k) { return k * kScales / kSlabPacks; }
  RL_FN bool has_scale(int s) const { return rows_of_column_ > s * kGroupRows / kScales; }
  RL_FN uint8_t& scale(int s) const { return blocks_.scale(p, slab_ * kScales + s, q_); }

  // Each thread gives the values of its column, and gets those of its packs' elements.
  RL_FN Several<Lanes<kSlabPack>, kScales> spread(Several<float, kScales> values) const {
    struct alignas(4 * kScales) Column {
      Several<float, kScales> values;
    };
    struct alignas(16) Columns {
      Column items[kSlabPack];
    };
    const int columns = blockDim.x;
    Column* shared = reinterpret_cast<Column*>(dynamic_shared()) + (threadIdx.y + blockDim.y * threadIdx.z) * columns;
    shared[threadIdx.x] = {values};
    __syncthreads();
    const Column* next = shared + column_;
    Columns found;
    if (columns % kSlabPack == 0) {
      found = *reinterpret_cast<const Columns*>(next);
    } else {
      repeat<kSlabPack>([&](int i) {
        found.items[i] = *next++;
        if (next == shared + columns) next = shared;
      });
    }
    Several<Lanes<kSlabPack>, kScales> lanes;
    repeat<kScales>([&](int s) { lanes[s] = Lanes<kSlabPack>::of([&](int i) { return found.items[i].values[s]; }); });
    return lanes;
  }

  int64_t p = 0;

 private:
  const mx::Blocks& blocks_;
  int64_t slab_, q_, row_, offset_;
  int rows_of_column_, column_, remaining_, most_;
};

// The shared memory of a block: two words a thread for spread(), of which large blocks use the second for their
// groups' maxima, and then a buffer for partial maxima, and later for codes.
struct SlabMemory {
  int threads;  // rounded up to keep the alignment

  RL_ANYWHERE explicit SlabMemory(dim3 block) : threads((block.x * block.y * block.z + 3) & ~3) {}

  // An odd number of packs to a group spreads the groups over the banks.
  RL_ANYWHERE static int group_packs(dim3 block) { return block.x | 1; }
  int bytes(dim3 block, int partial_bytes) const {
    return 8 * threads + std::max(partial_bytes, kGroupRows) * group_packs(block) * block.y * block.z;
  }

  RL_FN int32_t* maxima() const { return reinterpret_cast<int32_t*>(dynamic_shared()) + threads; }
  RL_FN uint8_t* buffer() const { return reinterpret_cast<uint8_t*>(dynamic_shared()) + 8 * threads; }
};

// The largest magnitudes of the blocks in this thread's column.
template <int kScales, class T>
RL_FN Several<int32_t, kScales> column_amax(const Several<Pack<T, kSlabPack>, kSlabPacks>& packs, SlabMemory memory) {
  using P = Pack<T, kSlabPack>;
  constexpr int kEach = kSlabPacks / kScales;
  // Two halves' maxima share a word, and are then reduced together.
  constexpr bool kPaired = kScales == 2 && sizeof(T) == 2;
  using Entry = std::conditional_t<sizeof(T) * kScales == 2, uint16_t, uint32_t>;
  constexpr int kEntries = kPaired ? 1 : kScales;  // of an element
  constexpr int kWords = kScales * P::kWords;

  uint32_t partial[kWords];
  repeat<P::kWords>([&](int i) {
    uint32_t largest[kScales] = {};
    repeat<kSlabPacks>([&](int k) {
      const uint32_t word = packs[k].word[i];
      largest[k / kEach] = k % kEach == 0 ? word : larger_magnitudes(largest[k / kEach], word, T{});
    });
    repeat<kScales>([&](int s) {
      partial[i * kScales + s] =
          kPaired ? __byte_perm(largest[0], largest[kScales - 1], s == 0 ? 0x5410 : 0x7632) : largest[s];
    });
  });
  const int group_index = threadIdx.y + blockDim.y * threadIdx.z;
  uint4* group =
      reinterpret_cast<uint4*>(memory.buffer()) + group_index * SlabMemory::group_packs(blockDim) * kWords / 4;
  repeat<kWords / 4>([&](int i) {
    group[threadIdx.x * kWords / 4 + i] = {partial[4 * i], partial[4 * i + 1], partial[4 * i + 2], partial[4 * i + 3]};
  });
  __syncthreads();

  uint32_t words[kEntries] = {};
  repeat<kSlabPack>([&](int row) {
    const Entry* entry = reinterpret_cast<const Entry*>(group) + (row * blockDim.x + threadIdx.x) * kEntries;
    repeat<kEntries>([&](int s) { words[s] = larger_magnitudes(words[s], entry[s], T{}); });
  });
  Several<int32_t, kScales> amax;
  repeat<kScales>([&](int s) {
    if constexpr (sizeof(T) == 2)
      amax[s] = mx::bits_of(widen_half(words[0], s == 1, T{})) & mx::kMagnitude;
    else
      amax[s] = words[s] & mx::kMagnitude;
  });
  if (kScales > 1 || blockDim.z == 1) return amax;
  memory.maxima()[group_index * blockDim.x + threadIdx.x] = amax[0];
  __syncthreads();
#pragma unroll 1
  for (int z = 0; z < blockDim.z; ++z)
    amax[0] = ::max(amax[0], memory.maxima()[threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * z)]);
  return amax;
}

// The slabs of this block of threads are whole and adjacent, so their codes are one run of bytes.
RL_FN void write_staged(const SlabsJob& job, const Several<Codes<kSlabPack>, kSlabPacks>& codes, uint8_t* buffer) {
  const int first = (threadIdx.y * blockDim.z + threadIdx.z) * kSlabPacks * blockDim.x + threadIdx.x;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const int64_t begin = uint64_t{blockIdx.x} * static_cast<unsigned>(threads * kGroupRows);
  const int elements = ::min(job.blocks.elements() - begin, int64_t{threads * kGroupRows});
  const auto write = [&](auto nibbles) {
    repeat<kSlabPacks>([&](int k) { codes[k].write(buffer, (first + k * blockDim.x) * kSlabPack, nibbles); });
    __syncthreads();
    auto* to = reinterpret_cast<uint4*>(job.blocks.data + (begin >> nibbles));
    repeat<nibbles ? 1 : 2>([&](int k) {
      const int at = thread + k * threads;
      if (at < elements >> (4 + nibbles)) to[at] = reinterpret_cast<const uint4*>(buffer)[at];
    });
  };
  job.codec.element.nibbles() ? write(std::true_type{}) : write(std::false_type{});
}

template <class T, int kScales, bool kAligned>
__global__ __launch_bounds__(kMostSlabThreads, sizeof(T) * kScales == 8 ? 1 : 2) void quantize_slabs(
    const __grid_constant__ SlabsJob job, const __grid_constant__ mx::Strided<const T> input) {
  using P = Pack<T, kSlabPack>;
  const SlabPlace<kScales> place(job);
  const SlabMemory memory(blockDim);
  mx::Codec codec = job.codec;
  if constexpr (kScales == 2) codec.format = RL_MX_NVFP4;  // tells the compiler
  Several<P, kSlabPacks> packs{};
  const T* start = input.start(place.p);
  follow_previous_kernel();
  if (kAligned || input.dense) {
    repeat<kSlabPacks>([&](int k) {
      const auto* from = reinterpret_cast<const std::byte*>(start + place.offset(k));
      packs[k] = kAligned ? P::read(from, place.count(k) > 0) : P::gather(from, sizeof(T), place.count(k));
    });
  } else {
    place.each_element(input, [&](int k, int i, const T* from, bool exists) {
      packs[k].word[i * sizeof(T) / 4] |= load_element_if<sizeof(T)>(exists, from) << i * sizeof(T) % 4 * 8;
    });
  }
  const auto amax = column_amax<kScales>(packs, memory);
  Several<int32_t, kScales> bytes;
  Several<float, kScales> own;
  repeat<kScales>([&](int s) {
    const auto scale = codec.scale(amax[s]);
    bytes[s] = scale.code;
    own[s] = scale.value;
  });
  repeat<kScales>([&](int s) {
    if (place.has_scale(s) && threadIdx.z == 0) place.scale(s) = bytes[s];
  });
  const auto multipliers = place.spread(own);
  float least = multipliers[0][0];
  repeat<kScales * kSlabPack>([&](int i) { least = fminf(least, multipliers[i / kSlabPack][i % kSlabPack]); });
  const auto codes = encode(codec, packs, least == 0, [&](int k, int i) { return multipliers[place.scale_of(k)][i]; });
  if (kAligned && job.staged) return write_staged(job, codes, memory.buffer());
  const bool nibbles = kScales == 2 || codec.element.nibbles();
  repeat<kSlabPacks>([&](int k) {
    if (place.count(k) <= 0) return;
    if constexpr (kAligned)
      codes[k].write(job.blocks.data, place.index(k), nibbles);
    else
      codes[k].scatter(job.blocks.data, place.index(k), nibbles, place.count(k));
  });
}

template <class T, int kScales, bool kAligned>
__global__ __launch_bounds__(kMostSlabThreads) void dequantize_slabs(const __grid_constant__ SlabsJob job,
                                                                     const __grid_constant__ mx::Strided<T> output) {
  using C = Codes<kSlabPack>;
  const SlabPlace<kScales> place(job);
  const bool nibbles = job.codec.element.nibbles();
  Several<C, kSlabPacks> codes{};
  int32_t bytes[kScales];
  follow_previous_kernel();
  repeat<kScales>([&](int s) { bytes[s] = place.has_scale(s) ? place.scale(s) : 0; });
  repeat<kSlabPacks>([&](int k) {
    if (place.count(k) <= 0) return;
    const uint8_t* data = job.blocks.data;
    codes[k] =
        kAligned ? C::read(data, place.index(k), nibbles) : C::gather(data, place.index(k), nibbles, place.count(k));
  });
  Several<float, kScales> own;
  repeat<kScales>([&](int s) { own[s] = job.codec.factor(bytes[s]); });
  const auto factors = place.spread(own);
  const auto packs = decode<T>(job.codec, codes, [&](int k) { return factors[place.scale_of(k)]; });
  if (!kAligned && !output.packed) {
    return place.each_element(output, [&](int k, int i, T* to, bool exists) {
      store_element_if<sizeof(T)>(exists, to, packs[k].word[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
    });
  }
  repeat<kSlabPacks>([&](int k) {
    if (place.count(k) <= 0) return;
    if constexpr (kAligned)
      write_whole(packs[k], output.data + place.index(k));
    else
      packs[k].scatter(reinterpret_cast<std::byte*>(output.data + place.index(k)), sizeof(T), 0, place.count(k));
  });
}

}  // namespace rl::gpu
