// The packs that a thread holds, and how they move between registers and an operand of any layout.
#pragma once

#include "gpu/pack.cuh"
#include "math/program.h"

namespace rl::gpu {

// Each access is a kernel of its own.
enum class Access {
  kAligned,  // all rows start and end on a pack's boundary
  kGeneral,  // any strides and alignment
  kTiled     // as kAligned, but some operands are transposed
};

constexpr const char* name_of(Access access) {
  return access == Access::kAligned ? "aligned" : access == Access::kTiled ? "tiled" : "general";
}

// A group of lanes covers kDepth * lanes adjacent packs of a row, and a thread holds every lanes-th of them.
// A column belongs to the same thread whatever the row's address, which keeps the order of sums the same.
// Column is int where rows are short enough. With kNarrow, several groups may share a warp.
template <int kPack, int kPacks, Access kAccess, class Column = int64_t, bool kNarrow = true>
class Span {
 public:
  static constexpr int N = kPack;
  static constexpr int kDepth = kPacks;
  static constexpr bool kAligned = kAccess == Access::kAligned;

  // Spare threads pass a width of 0, and stay for the shuffles.
  RL_FN Span(Column group, int lane, int lanes, Column width) : lane_(lane), lanes_(lanes) {
    first_ = group * (kDepth * this->lanes() * N) + lane * N;
    seek(0, width);
  }

  RL_FN void seek(Column columns, Column width) {
    constexpr Column kFar = 1 << 24;
    first_ += columns;
    remaining_ = static_cast<int>(sizeof(Column) == 4 ? width - first_ : ::max(-kFar, ::min(width - first_, kFar)));
  }

  RL_FN Column column(int k) const { return first_ + offset(k); }
  RL_FN int offset(int k) const { return k * lanes() * N; }
  // How many elements from pack k's first on are inside the row.
  RL_FN int count(int k) const { return remaining_ - offset(k); }

  template <class T>
  RL_FN Several<Pack<T, N>, kDepth> read(const std::byte* row, const Operand& operand) const {
    using P = Pack<T, N>;
    Several<P, kDepth> packs;
    const std::byte* start = row + first_ * P::kSize;
    const unsigned skew = kAligned ? 0 : reinterpret_cast<uintptr_t>(start) % P::kBytes;
    start -= skew;
    if constexpr (!kAligned && P::kBytes == 16) {
      if (operand.pattern == Pattern::kTurned) {
        each([&](int k) {
          packs[k] = P::read(row + turned_distance<P>(operand, k), static_cast<int>(threadIdx.x % N) < count(k));
        });
        each([&](int k) { packs[k] = packs[k].turned_among_lanes(); });
        return packs;
      }
    }
    if (kAligned || (operand.pattern <= Pattern::kShifted && inside<P>(start, skew, operand.extent))) {
      each([&](int k) { packs[k] = P::read(start + offset(k) * P::kSize, count(k) > 0); });
      if (kAligned || operand.pattern == Pattern::kAligned) return packs;
      // The neighbour reads the same bytes, so these come from L1.
      each([&](int k) {
        const P next = P::read(start + (offset(k) + N) * P::kSize, skew != 0 && count(k) > 0);
        packs[k] = P::window(packs[k], next, skew);
      });
    } else {
      const int64_t stride = operand.strides[0];
      each([&](int k) { packs[k] = P::gather(row + column(k) * stride, stride, count(k)); });
    }
    return packs;
  }

  // `pack(k)` makes each pack. All lanes of a warp must call this together.
  template <class T>
  RL_FN void write(std::byte* row, const Operand& operand, auto pack) const {
    using P = Pack<T, N>;
    std::byte* start = row + first_ * P::kSize;
    if constexpr (kAligned) {
      each([&](int k) {
        if (count(k) > 0) pack(k).write(start + offset(k) * P::kSize);
      });
    } else {
      Several<P, kDepth> packs;
      each([&](int k) { packs[k] = pack(k); });
      if (operand.pattern == Pattern::kShifted && blockDim.x == 1) return write_shifted(start, packs);
      if constexpr (P::kBytes == 16) {
        if (operand.pattern == Pattern::kTurned)
          return each([&](int k) {
            const P column = packs[k].turned_among_lanes();
            if (static_cast<int>(threadIdx.x % N) < count(k)) column.write(row + turned_distance<P>(operand, k));
          });
      }
      const int64_t stride = operand.strides[0];
      each([&](int k) {
        if (operand.pattern == Pattern::kAligned && count(k) >= N)
          packs[k].write(start + offset(k) * P::kSize);
        else
          packs[k].scatter(row + column(k) * stride, stride, 0, count(k));
      });
    }
  }

  // Asks L2 for these columns of a dense row, less the last `spared` of that row.
  template <class T>
  RL_FN void prefetch(const std::byte* row, int spared = 0) const {
    each([&](int k) {
      if (count(k) > spared) prefetch_to_l2(row + first_ * sizeof(T) + offset(k) * sizeof(T));
    });
  }

  RL_FN static void each(auto body) {
    RL_UNROLL
    for (int k = 0; k < kDepth; ++k) body(k);
  }

 private:
  RL_FN int lanes() const { return kNarrow ? lanes_ : kWarp; }

  // Of a kTurned operand, N lanes with adjacent rows move one column each.
  template <class P>
  RL_FN int64_t turned_distance(const Operand& operand, int k) const {
    const int lane = threadIdx.x % N;
    return (column(k) + lane) * operand.strides[0] - lane * P::kSize;
  }

  // Whether whole packs stay within the tensor; the few threads at its ends gather instead.
  template <class P>
  RL_FN bool inside(const std::byte* start, unsigned skew, Extent extent) const {
    const int columns = ::min(offset(kDepth - 1) + N, (remaining_ + N - 1) & -N);
    return start >= extent.first && start + columns * P::kSize + (skew != 0 ? P::kBytes : 0) <= extent.end;
  }

  // Each lane writes the aligned pack that ends inside its own, so only a span's two ends go element by element.
  template <class P>
  RL_FN void write_shifted(std::byte* start, const Several<P, kDepth>& packs) const {
    const unsigned own_bytes = -reinterpret_cast<uintptr_t>(start) % P::kBytes;
    const int borrowed = N - own_bytes / P::kSize;
    std::byte* aligned = start - borrowed * P::kSize;
    RL_UNROLL
    for (int k = 0; k <= kDepth; ++k) {
      const P& own = packs[k < kDepth ? k : kDepth - 1];
      const P& wrapped = packs[k > 0 ? k - 1 : 0];
      P before;
      RL_UNROLL
      for (int i = 0; i < P::kWords; ++i)
        before.word[i] = shuffle(lane_ == lanes() - 1 ? wrapped.word[i] : own.word[i], lane_ - 1, lanes());
      const P joined = P::window(before, own, own_bytes);
      const int begin = k == 0 && lane_ == 0 ? borrowed : 0;
      const int end = borrowed + (k < kDepth ? count(k) : lane_ == 0 ? ::min(count(k), 0) : -N);
      if (begin == 0 && end >= N)
        joined.write(aligned + offset(k) * P::kSize);
      else if (end > begin)
        joined.scatter(aligned + offset(k) * P::kSize, P::kSize, begin, end);
    }
  }

  Column first_;
  int remaining_;
  int lane_;
  int lanes_;
};

// A thread holds a square: pack k is from the k-th of N adjacent rows, which the layout counts as one.
// A transposed operand moves in whole packs too, and the square is turned in registers.
template <int kPack>
class Span<kPack, kPack, Access::kTiled, int64_t, true> {
 public:
  static constexpr int N = kPack;
  static constexpr int kDepth = kPack;
  static constexpr bool kAligned = true;

  RL_FN Span(int64_t group, int lane, int lanes, int64_t width)
      : first_((group * lanes + lane) * N), inside_(first_ < width) {}

  RL_FN int count(int) const { return inside_ ? N : 0; }

  template <class T>
  RL_FN Several<Pack<T, N>, N> read(const std::byte* row, const Operand& operand) const {
    Several<Pack<T, N>, N> packs;
    each([&](int k) { packs[k] = Pack<T, N>::read(row + distance(operand, k), inside_); });
    if (operand.pattern != Pattern::kAligned) packs = turned(packs);
    return packs;
  }

  template <class T>
  RL_FN void write(std::byte* row, const Operand& operand, auto pack) const {
    if (!inside_) return;
    each([&](int k) { pack(k).write(row + distance(operand, k)); });
  }

  RL_FN static void each(auto body) {
    RL_UNROLL
    for (int k = 0; k < N; ++k) body(k);
  }

 private:
  RL_FN int64_t distance(const Operand& operand, int k) const {
    return first_ * operand.strides[0] +
           k * (operand.pattern == Pattern::kAligned ? operand.strides[1] / N : operand.strides[0]);
  }

  template <class P>
  RL_FN static Several<P, N> turned(const Several<P, N>& packs) {
    Several<P, N> result;
    each([&](int k) {
      RL_UNROLL
      for (int i = 0; i < P::kWords; ++i) {
        if constexpr (P::kSize == 4)
          result[k].word[i] = packs[i].word[k];
        else
          result[k].word[i] =
              __byte_perm(packs[2 * i].word[k / 2], packs[2 * i + 1].word[k / 2], k % 2 == 0 ? 0x5410 : 0x7632);
      }
    });
    return result;
  }

  int64_t first_;
  bool inside_;
};

}  // namespace rl::gpu
