// Scatters and gathers of single elements. A task takes a group of lines, so no two threads meet at a target.
#include "ops/scatter_steps.h"

#include "cpu/sparse/engines.h"
#include "cpu/sparse/spaced.h"

extern template void rl::copy(rl::cpu::Device&, const Tensor&, const Tensor&);

namespace rl::cpu {
namespace {

constexpr int kPiece = 256;
constexpr int64_t kCachedSums = 1 << 18;

// Items that are handled in one loop: successive entries of a line or, if `across`, one entry of successive lines.
struct Piece {
  Vector items;
  Vector indices;
  int line;  // the first, in its group
  int count;

  // Calls f(i, index).
  void each(auto f) const {
    const auto with = [&](auto type) {
      const std::byte* index = indices.data;
      for (int64_t i = 0, end = count, step = indices.stride; i < end; ++i, index += step)
        f(i, int64_t{*reinterpret_cast<const decltype(type)*>(index)});
    };
    indices.dtype == RL_INT64 ? with(int64_t{}) : with(int32_t{});
  }
};

// Lines that are neighbours in memory are taken together.
struct Groups {
  struct Group {
    ScatterLines::Offsets at;
    int size;
  };

  const ScatterLines& lines;
  bool across;
  int size;
  int64_t abreast;  // groups in dimension 1

  explicit Groups(const ScatterLines& all) : lines(all) {
    constexpr int kNarrow = 16;
    const int64_t neighbours = lines.layout.sizes[1];
    across = lines.across() && neighbours >= kNarrow;
    const int widest = lines.has_dense_rows() ? kPiece : neighbours >= 32 * kNarrow ? 4 * kNarrow : kNarrow;
    size = lines.across() ? static_cast<int>(std::min<int64_t>(neighbours, widest)) : 1;
    abreast = ceil_div(neighbours, size);
  }

  int64_t count() const { return lines.count() / lines.layout.sizes[1] * abreast; }

  int64_t buffer_size() const { return size * lines.targets; }

  Group operator[](int64_t number) const {
    if (size == 1) return {lines.locate(number), 1};
    const int64_t neighbours = lines.layout.sizes[1];
    const int64_t first = number % abreast * size;
    return {lines.locate(number / abreast * neighbours + first),
            static_cast<int>(std::min<int64_t>(size, neighbours - first))};
  }

  // Calls f(Piece) over one of `parts` ranges of the entries, in their order within each line.
  [[gnu::flatten]] void each_piece(const Group& group, int64_t part, int64_t parts, auto f) const {
    constexpr int kAhead = 8;
    const int64_t begin = lines.entries() * part / parts;
    const int64_t end = lines.entries() * (part + 1) / parts;
    const auto piece = [&](int64_t entry, int line, int64_t items) {
      const auto along = [&](const Operand& of, int64_t offset) {
        return Vector{of.data + offset + entry * of.strides[0] + line * of.strides[1], of.strides[across], of.dtype};
      };
      return Piece{along(lines.items, group.at.items), along(lines.index, group.at.index), line,
                   static_cast<int>(items)};
    };
    const bool dense_items = lines.items.strides[1] == size_of(lines.items.dtype);
    const bool dense_indices = lines.index.strides[1] == size_of(lines.index.dtype);
    for (int64_t entry = begin; entry < end && across; ++entry) {
      const Piece later = piece(std::min(entry + kAhead, end - 1), 0, group.size);
      if (dense_items) prefetch_bytes(later.items.data, later.items.stride * group.size);
      if (dense_indices) prefetch_bytes(later.indices.data, later.indices.stride * group.size);
      f(piece(entry, 0, group.size));
    }
    for (int64_t entry = begin; entry < end && !across; entry += kPiece)
      for (int line = 0; line < group.size; ++line) f(piece(entry, line, std::min<int64_t>(kPiece, end - entry)));
  }
};

// Where a group's sums are: the table, or a buffer.
struct Sums {
  std::byte* data;
  int64_t line_stride;
  int64_t target_stride;
};

template <class T>
void add_piece(const ScatterLines& lines, bool across, Piece piece, Sums sums) {
  using Sum = SumOf<T>;
  std::byte* first = sums.data + piece.line * sums.line_stride;
  const int64_t step = across ? sums.line_stride : 0;
  const bool is_row = piece.indices.stride == 0 && step == sizeof(Sum);
  Sum values[kPiece];
  Sum* row = is_row ? reinterpret_cast<Sum*>(first + piece.indices[0] * sums.target_stride) : values;
  if constexpr (std::is_integral_v<T>) {
    for (int i = 0; i < piece.count; ++i)
      row[i] = lines.scaled<Sum>(*reinterpret_cast<const T*>(piece.items.at(i))) + (is_row ? row[i] : 0);
  } else {
    const Lanes alpha = lines.alpha;
    each_vector(0, piece.count, [&](int64_t at, auto count) {
      const Lanes scaled = read_spaced<T>(piece.items.at(at), piece.items.stride, count) * alpha;
      is_row ? write(scaled + read(row + at, count), row + at, count) : write(scaled, values + at, Whole{});
    });
  }
  if (is_row) return;
  piece.each([&](int64_t i, int64_t target) {
    *reinterpret_cast<Sum*>(first + i * step + target * sums.target_stride) += values[i];
  });
}

// Adds a range of targets of a group's buffers to the base, and rounds.
template <class T>
void finish(const Scatter& plan, const Groups& groups, const Groups::Group& group, SumOf<T>* buffers, int64_t parts,
            int64_t begin, int64_t end) {
  const Operand& table = plan.lines.table;
  const bool across = groups.across;
  const int64_t stride = across ? table.strides[1] : table.lookup_stride;
  const int64_t length = across ? group.size : end - begin;
  for (int64_t outer = 0; outer < (across ? end - begin : group.size); ++outer) {
    const int64_t line = across ? 0 : outer;
    const int64_t target = across ? begin + outer : begin;
    SumOf<T>* sums = buffers + (across ? target * groups.size : line * plan.lines.targets + target);
    for (int64_t part = 1; part < parts; ++part) {
      const SumOf<T>* other = sums + part * groups.buffer_size();
      for (int64_t i = 0; i < length; ++i) sums[i] += other[i];
    }
    const int64_t offset = group.at.table + line * table.strides[1] + target * table.lookup_stride;
    const std::byte* from = plan.base + offset;
    std::byte* to = table.data + offset;
    if constexpr (std::is_integral_v<T>) {
      for (int64_t i = 0; i < length; ++i)
        *reinterpret_cast<T*>(to + i * stride) = *reinterpret_cast<const T*>(from + i * stride) + sums[i];
    } else {
      each_vector(0, length, [&](int64_t at, auto count) {
        write_spaced<T>(read_spaced<T>(from + at * stride, stride, count) + read(sums + at, count), to + at * stride,
                        stride, count);
      });
    }
  }
}

// Where lines are few and targets fewer than entries, each line is cut into parts with sums of their own.
int64_t parts_of(const Groups& groups) {
  constexpr int64_t kEnoughTasks = 64;
  constexpr int64_t kLeastItems = 32768;
  constexpr int64_t kEntriesPerTarget = 4;
  const ScatterLines& lines = groups.lines;
  const int64_t most = std::min({kEnoughTasks / groups.count(), lines.entries() * groups.size / kLeastItems,
                                 lines.entries() / (kEntriesPerTarget * lines.targets)});
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
}

template <class T>
void scatter_elements(Device& device, Scatter& plan) {
  using Sum = SumOf<T>;
  const ScatterLines& lines = plan.lines;
  const Groups groups(lines);
  const int64_t parts = parts_of(groups);
  const int64_t buffer_size = groups.buffer_size();
  const bool is_buffered =
      parts > 1 || sizeof(T) != sizeof(Sum) || (buffer_size <= kCachedSums && !plan.has_sparse_indices());
  Sum* shared = parts > 1 ? device.allocate<Sum>(groups.count() * parts * buffer_size) : nullptr;
  if (!is_buffered) start_in_place(device, plan);
  device.log("elements, ", groups.count(), " groups of ", groups.size, " lines in ", parts, " parts");

  device.parallel_for(groups.count() * parts, 2 * lines.count() * lines.entries(), [&](int64_t begin, int64_t end) {
    Sum* own = is_buffered && parts == 1 ? Scratch::of_this_thread().take<Sum>(0, buffer_size) : nullptr;
    for (int64_t task = begin; task < end; ++task) {
      const Groups::Group group = groups[task / parts];
      Sum* buffer = parts > 1 ? shared + task * buffer_size : own;
      Sums sums{lines.table.data + group.at.table, lines.table.strides[1], lines.table.lookup_stride};
      if (is_buffered) {
        constexpr int64_t kSize = sizeof(Sum);
        std::fill_n(buffer, buffer_size, static_cast<Sum>(-0.f));  // which leaves even -0 as it is
        sums = {reinterpret_cast<std::byte*>(buffer), groups.across ? kSize : kSize * lines.targets,
                groups.across ? kSize * groups.size : kSize};
      }
      groups.each_piece(group, task % parts, parts,
                        [&](const Piece& piece) { add_piece<T>(lines, groups.across, piece, sums); });
      if (own != nullptr) finish<T>(plan, groups, group, own, 1, 0, lines.targets);
    }
  });
  if (parts == 1) return;
  device.parallel_for(lines.targets, groups.count() * parts * buffer_size, [&](int64_t begin, int64_t end) {
    for (int64_t group = 0; group < groups.count(); ++group)
      finish<T>(plan, groups, groups[group], shared + group * parts * buffer_size, parts, begin, end);
  });
}

template <class T>
void gather_piece(const ScatterLines& lines, bool across, const std::byte* table, const Piece& piece) {
  const std::byte* first = table + piece.line * lines.table.strides[1];
  const int64_t step = across ? lines.table.strides[1] : 0;
  const int64_t target_stride = lines.table.lookup_stride;
  T gathered[kPiece];
  const T* values = gathered;
  if (piece.indices.stride == 0 && step == sizeof(T)) {
    values = reinterpret_cast<const T*>(first + piece.indices[0] * target_stride);
  } else {
    piece.each([&](int64_t i, int64_t target) {
      std::memcpy(gathered + i, first + i * step + target * target_stride, sizeof(T));
    });
  }
  each_vector(0, piece.count, [&](int64_t at, auto count) {
    write_spaced<T>(read(values + at, count) * lines.alpha, piece.items.at(at), piece.items.stride, count);
  });
}

}  // namespace

void scatter(Device& device, Scatter& plan, bool /*deterministic*/) {
  constexpr int kNarrowestRow = 16;
  const ScatterLines& lines = plan.lines;
  const rl_dtype dtype = lines.table.dtype;
  constexpr int kFewestParts = 4;
  // Rows are best read in their own order if their sums stay in cache, and else in the order of their targets.
  const Groups groups(lines);
  const bool streams =
      groups.buffer_size() <= kCachedSums && parts_of(groups) * groups.count() >= kFewestParts && parts_of(groups) > 1;
  const bool sorts_rows = lines.has_dense_rows() && lines.width() >= kNarrowestRow && !streams;
  if (is_float(dtype) && (sorts_rows || (dtype != RL_FLOAT32 && plan.has_sparse_indices())))
    return scatter_sorted(device, plan);
  with_summed_type(dtype, [&]<class T>() { scatter_elements<T>(device, plan); });
}

void gather(Device& device, const ScatterLines& lines) {
  const Groups groups(lines);
  const int64_t work = lines.count() * lines.entries();
  const int64_t threads = device.threads_for(work);
  const int64_t parts = groups.count() >= 8 * threads ? 1 : threads;
  device.log("gather, ", groups.count(), " groups of ", groups.size, " lines in ", parts, " parts");
  const Extent written = lines.items.extent;
  if (written.end - written.first == work * size_of(lines.items.dtype)) prefer_huge_pages(written);
  with_float_type(lines.items.dtype, [&]<class T>() {
    device.parallel_for(groups.count() * parts, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const Groups::Group group = groups[task / parts];
        groups.each_piece(group, task % parts, parts, [&](const Piece& piece) {
          gather_piece<T>(lines, groups.across, lines.table.data + group.at.table, piece);
        });
      }
    });
  });
}

}  // namespace rl::cpu
