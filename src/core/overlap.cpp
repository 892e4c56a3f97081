#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>

#include "core/integers.h"

namespace rl {
namespace {

// The byte offsets that are sums of stride * i, with i from 0 to `most`. Strides fall from first to last.
class Offsets {
 public:
  void add_dimensions(const Tensor& tensor) {
    for (int dim = 0; dim < tensor.rank; ++dim)
      if (tensor.shape[dim] > 1) add({std::abs(tensor.strides[dim]) * size_of(tensor.dtype), tensor.size(dim) - 1});
  }

  bool nested(int64_t element_size) const {
    int64_t covered = element_size;
    for (int i = count_ - 1; i >= 0; --i) {
      if (terms_[i].stride < covered) return false;
      covered += terms_[i].stride * terms_[i].most;
    }
    return true;
  }

  // Whether some offset lies in [low, high].
  bool reaches(int64_t low, int64_t high, int first = 0) {
    if (first == count_ || terms_[first].stride == 0) return low <= 0 && high >= 0;
    Term term = terms_[first++];
    while (first < count_ && terms_[first].stride == term.stride) term.most += terms_[first++].most;
    int64_t rest = 0;
    for (int i = first; i < count_; ++i) rest += terms_[i].stride * terms_[i].most;
    for (int64_t i = ceil_div(std::max<int64_t>(low - rest, 0), term.stride); i <= term.most; ++i) {
      const int64_t offset = i * term.stride;
      if (offset > high) break;
      if (--patience_ < 0 || reaches(low - offset, high - offset, first)) return true;
    }
    return false;
  }

 private:
  struct Term {
    int64_t stride, most;
  };

  void add(Term term) {
    int at = count_++;
    for (; at > 0 && terms_[at - 1].stride < term.stride; --at) terms_[at] = terms_[at - 1];
    terms_[at] = term;
  }

  Term terms_[2 * RL_MAX_RANK];
  int count_ = 0;
  int patience_ = 1 << 20;
};

}  // namespace

bool same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.sizes() != b.sizes()) return false;
  for (int dim = 0; dim < a.rank; ++dim)
    if (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim]) return false;
  return true;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const Extent of_a = a.extent();
  const Extent of_b = b.extent();
  if (std::max(of_a.first, of_b.first) >= std::min(of_a.end, of_b.end)) return false;
  // Counting a's bytes up from its first and b's down from its last, a shared byte makes the two counts add up.
  Offsets offsets;
  offsets.add_dimensions(a);
  offsets.add_dimensions(b);
  const int64_t distance = of_b.end - 1 - of_a.first;
  return offsets.reaches(distance - (size_of(a.dtype) - 1) - (size_of(b.dtype) - 1), distance);
}

bool overlaps_itself(const Tensor& tensor) {
  Offsets offsets;
  offsets.add_dimensions(tensor);
  return !offsets.nested(size_of(tensor.dtype)) && !tensor.empty();
}

}  // namespace rl
