// A team of adjacent lanes takes a tile of a row's columns, and each lane a share of that.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "gpu/pack.cuh"
#include "gpu/vendor_sparse.cuh"
#include "math/segments.h"

namespace rl::gpu {

struct TeamTiling {
  int64_t width;
  int64_t tiles;
  int team_bits;  // a team has 2^team_bits lanes

  RL_ANYWHERE int team() const { return 1 << team_bits; }
  RL_ANYWHERE int64_t shares() const { return tiles << team_bits; }
};

// 16 aligned bytes if kPacked. Otherwise four elements, a team apart so that each access is coalesced.
template <class T, bool kPacked>
class Share {
 public:
  static constexpr int kCount = kPacked ? 16 / sizeof(T) : 4;
  static constexpr bool kIsPacked = kPacked;
  using Element = T;
  using Raw = Pack<T, kCount>;
  using Sum = Lanes<kCount>;

  static TeamTiling tiling(int64_t width, int widest_team) {
    const int64_t shares = std::max<int64_t>(ceil_div(width, kCount), 1);
    const auto team = static_cast<unsigned>(std::min<int64_t>(ceil_pow2(shares), widest_team));
    return {width, ceil_div(shares, team), std::countr_zero(team)};
  }

  // Share number `share` of the rows of a matrix.
  RL_FN Share(const DenseMatrix& matrix, const TeamTiling& tiling, int64_t share) {
    const int lane = share & (tiling.team() - 1);
    const int64_t column = kPacked ? share * kCount : (share - lane) * kCount + lane;
    const int64_t left = tiling.width - column;
    first_ = matrix.data + (kPacked ? (left > 0 ? column * sizeof(T) : 0) : column * matrix.column_stride);
    step_ = matrix.column_stride << tiling.team_bits;
    count_ = left <= 0 ? 0 : kPacked ? kCount : min((left + tiling.team() - 1) >> tiling.team_bits, int64_t{kCount});
  }

  RL_FN bool is_empty() const { return count_ == 0; }

  // Of the row that starts `offset` bytes into the matrix. Columns past the end are zeros, unless all are.
  RL_FN Raw read(int64_t offset) const {
    if constexpr (kPacked)
      return Raw::read(first_ + offset);
    else
      return Raw::gather(first_ + offset, step_, count_);
  }

  RL_FN Raw read(int64_t offset, uint64_t policy) const {
    Raw values;
    if constexpr (kPacked)
      gather_with_policy(first_ + offset, values.word, policy);
    else
      values = read(offset);
    return values;
  }

  RL_FN void prefetch(int64_t offset) const {
    if (count_ > 0) prefetch_to_l2(first_ + offset);
  }

  // Results give way in L2 to the rows that are still being gathered.
  RL_FN void write(Raw values, int64_t offset) const {
    if constexpr (kPacked) {
      if (count_ > 0) store_with_policy(first_ + offset, values.word, cache_policy(true));
    } else {
      values.scatter(first_ + offset, step_, 0, count_);
    }
  }

 private:
  std::byte* first_;
  int64_t step_;
  int count_;
};

// `offsets` has a bit set wherever an offset that is used on the matrices may have one.
inline bool moves_in_packs(rl_dtype dtype, int64_t width, std::initializer_list<DenseMatrix> matrices,
                           int64_t offsets) {
  offsets |= width * size_of(dtype);
  for (const DenseMatrix& matrix : matrices) {
    if (matrix.column_stride != size_of(dtype)) return false;
    offsets |= reinterpret_cast<intptr_t>(matrix.data);
  }
  return offsets % 16 == 0;
}

void with_share(rl_dtype dtype, bool packed, auto&& body) {
  with_float_type(dtype, [&]<class T>() {
    if (packed) return body.template operator()<Share<T, true>>();
    body.template operator()<Share<T, false>>();
  });
}

}  // namespace rl::gpu
