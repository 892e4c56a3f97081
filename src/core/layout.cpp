#include "core/layout.h"

#include <algorithm>
#include <cstdlib>

namespace rl {
namespace {

// A free choice of rows avoids those so short that most lanes would idle.
constexpr int64_t kShortRow = 8;

class Planner {
 public:
  Planner(std::span<const OperandSource> sources, std::span<Operand> operands) : operands_(operands) {
    for (const OperandSource& source : sources) rank_ = std::max(rank_, source.tensor.rank);
    std::fill_n(sizes_, RL_MAX_RANK, 1);
    for (size_t i = 0; i < sources.size(); ++i) describe(sources[i], operands[i]);
  }

  Layout plan(int dim, int pack) {
    const int pinned = dim == kAnyDim ? 0 : 1;
    if (pinned != 0) move(dim < 0 ? -1 - dim : rank_ - 1 - dim, 0);
    sort(pinned);
    merge(pinned);
    if (pinned == 0 && sizes_[0] < kShortRow && sizes_[1] >= 4 * kShortRow) move(1, 0);
    const bool across = bring_closer_dimension_next();

    Layout layout{.rank = std::max(rank_, 2), .across = across, .rows = 1, .sizes = {}, .divisors = {}};
    std::copy_n(sizes_, RL_MAX_RANK, layout.sizes);
    for (int d = 1; d < layout.rank; ++d) layout.rows *= sizes_[d];
    for (int d = 1; d + 1 < layout.rank && layout.rows > 0; ++d) layout.divisors[d] = Divisor(sizes_[d]);
    for (Operand& operand : operands_)
      if (operand.present()) operand.pattern = pattern_of(operand, pack);
    return layout;
  }

 private:
  // Dimensions are counted from the tensors' last.
  void describe(const OperandSource& source, Operand& operand) {
    const Tensor& tensor = source.tensor;
    const int64_t element = size_of(tensor.dtype);
    operand = {.data = tensor.bytes(),
               .dtype = tensor.dtype,
               .role = source.role,
               .pattern = tensor ? Pattern::kStrided : Pattern::kAbsent,
               .lookup_stride = source.lookup_stride * element,
               .extent = is_streamed(source.role) ? tensor.extent() : Extent{},
               .strides = {}};
    for (int d = 0; d < tensor.rank; ++d) {
      if (tensor.size(-1 - d) == 1) continue;
      sizes_[d] = tensor.size(-1 - d);
      operand.strides[d] = tensor.stride(-1 - d) * element;
    }
  }

  // Moves a dimension forward and keeps the order of the others.
  void move(int from, int to) {
    if (from == to) return;
    std::rotate(sizes_ + to, sizes_ + from, sizes_ + from + 1);
    for (Operand& operand : operands_)
      std::rotate(operand.strides + to, operand.strides + from, operand.strides + from + 1);
  }

  // Outputs decide first, as scattered writes cost more than scattered reads. Dimensions of size 1 go last.
  bool closer(int a, int b) const {
    if (sizes_[a] == 1 || sizes_[b] == 1) return sizes_[a] != 1;
    for (const bool outputs : {true, false}) {
      for (const Operand& operand : operands_) {
        const int64_t of_a = std::abs(operand.strides[a]);
        const int64_t of_b = std::abs(operand.strides[b]);
        if ((operand.role == Role::kOut) == outputs && of_a != 0 && of_b != 0 && of_a != of_b) return of_a < of_b;
      }
    }
    return false;
  }

  void sort(int first) {
    for (int d = first + 1; d < rank_; ++d) {
      int to = d;
      while (to > first && closer(d, to - 1)) --to;
      move(d, to);
    }
  }

  void merge(int first) {
    int last = first;
    for (int d = first + 1; d < rank_ && sizes_[d] != 1; ++d) {
      const auto continues = [&](const Operand& operand) {
        return operand.strides[d] == operand.strides[last] * sizes_[last];
      };
      if (std::ranges::all_of(operands_, continues)) {
        sizes_[last] *= sizes_[d];
        continue;
      }
      sizes_[++last] = sizes_[d];
      for (Operand& operand : operands_) operand.strides[last] = operand.strides[d];
    }
    for (int d = last + 1; d < rank_; ++d) {
      sizes_[d] = 1;
      for (Operand& operand : operands_) operand.strides[d] = 0;
    }
    rank_ = last + 1;
  }

  bool bring_closer_dimension_next() {
    for (const Operand& operand : operands_) {
      if (!is_streamed(operand.role)) continue;
      int closest = 0;
      for (int d = 1; d < rank_; ++d)
        if (operand.strides[d] != 0 && std::abs(operand.strides[d]) < std::abs(operand.strides[closest])) closest = d;
      if (closest == 0) continue;
      move(closest, 1);
      return true;
    }
    return false;
  }

  Pattern pattern_of(const Operand& operand, int pack) const {
    const int element = size_of(operand.dtype);
    if (sizes_[0] > 1 && operand.strides[0] != element)
      return operand.strides[0] == 0 ? Pattern::kBroadcast : Pattern::kStrided;
    auto bits = reinterpret_cast<intptr_t>(operand.data) | operand.lookup_stride;
    for (int d = 1; d < rank_; ++d) bits |= operand.strides[d];
    return (bits & (std::min(pack * element, 16) - 1)) == 0 ? Pattern::kAligned : Pattern::kShifted;
  }

  std::span<Operand> operands_;
  int rank_ = 1;
  int64_t sizes_[RL_MAX_RANK];
};

}  // namespace

Layout plan_layout(int dim, int pack, std::span<const OperandSource> sources, std::span<Operand> operands) {
  return Planner(sources, operands).plan(dim, pack);
}

}  // namespace rl
