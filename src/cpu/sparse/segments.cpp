// Sums of gathered rows, in chunks of equally many entries. A row that crosses chunks is finished in a second pass.
#include "cpu/sparse/engines.h"
#include "cpu/sparse/spaced.h"

namespace rl::cpu {
namespace {

constexpr int kLongestChunk = 1024;
constexpr int kAhead = 16;  // entries whose rows are on their way from memory

[[gnu::noinline]] void read_floats(Vector from, int count, float* to) {
  with_float_type(from.dtype, [&]<class T>() {
    each_vector(0, count, [&](int64_t at, auto lanes) {
      write(read_spaced<T>(from.at(at), from.stride, lanes), to + at, Whole{});
    });
  });
}

// Wide rows get short chunks, so that a few of them are still work for many threads. But each chunk costs two rows
// of scratch memory, so they grow again once there are enough.
int64_t chunk_length(int64_t entries, int64_t width) {
  constexpr int64_t kEnoughChunks = 256;
  return std::clamp<int64_t>(std::max<int64_t>((1 << 17) / width, ceil_div(entries, kEnoughChunks)), 64, kLongestChunk);
}

// A dense matrix that fits the shared cache and is gathered from often comes faster if it is first read in order.
int64_t bytes_to_warm(const Segments& sum) {
  constexpr int64_t kSharedCache = 16 << 20;
  const int64_t row_bytes = sum.width * size_of(sum.dtype);
  const bool is_packed = sum.dense.row_stride == row_bytes && sum.dense.column_stride == size_of(sum.dtype);
  const int64_t bytes = sum.dense_rows * row_bytes;
  return is_packed && sum.entries >= 4 * sum.dense_rows && bytes <= kSharedCache ? bytes : 0;
}

// Dense int32 columns, the usual kind, get a loop that is vectorised.
[[gnu::noinline]] void find_rows(DenseMatrix dense, Vector columns, int count, const std::byte** __restrict rows) {
  if (columns.dtype == RL_INT32 && columns.stride == sizeof(int32_t)) {
    for (int i = 0; i < count; ++i) rows[i] = dense.row(reinterpret_cast<const int32_t*>(columns.data)[i]);
  } else {
    for (int i = 0; i < count; ++i) rows[i] = dense.row(columns[i]);
  }
}

// The entries of one row in one chunk.
struct Run {
  int64_t row;
  int begin;
  int end;
  float* part;  // where its sum goes, unless it is the whole row's
};

template <class T>
class Summer {
 public:
  Summer(Device& device, const Segments& sum)
      : sum_(sum), length_(chunk_length(sum.entries, sum.width)), chunks_(ceil_div(sum.entries, length_)) {
    if (chunks_ > 1) parts_ = device.allocate<float>(2 * chunks_ * sum.width);
  }

  int64_t chunks() const { return chunks_; }

  void fill_empty_rows(int64_t begin, int64_t end) const {
    int64_t entry = sum_.pointers ? 0 : sum_.keys.first_above(begin - 1, 0, sum_.entries);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t after = sum_.pointers ? sum_.pointers[row + 1] : end_of_key(row, entry, sum_.entries);
      if (after == (sum_.pointers ? sum_.pointers[row] : entry))
        each_vector(0, sum_.width, [&](int64_t at, auto count) { finish(sum_.base ? -0.f : 0.f, row, at, count); });
      entry = after;
    }
  }

  [[gnu::flatten]] void sum_chunk(int64_t number) const {
    Chunk chunk;
    stage(number, chunk);
    if (sum_.width <= 2 || sum_.dense.column_stride != sizeof(T)) return sum_by_columns(chunk);
    for (int i = 0; i < chunk.run_count; ++i) {
      const Run& run = chunk.runs[i];
      int64_t at = 0;
      while (sum_tile<8>(chunk, run, at)) continue;
      sum_tile<4>(chunk, run, at);
      sum_tile<2>(chunk, run, at);
      sum_tile<1>(chunk, run, at);
      if (at < sum_.width) sum_vectors<1>(chunk, run, at, static_cast<int>(sum_.width - at));
    }
  }

  // Finishes the row that starts in this chunk and ends in a later one, if there is one.
  void join(int64_t number) const {
    const int64_t row = row_of((number + 1) * length_ - 1);
    if (!continues(row, number + 1) || continues(row, number)) return;
    int64_t end = number + 2;
    while (continues(row, end)) ++end;
    each_vector(0, sum_.width, [&](int64_t at, auto count) {
      Lanes total = read(part(number, false) + at, count);
      for (int64_t later = number + 1; later < end; ++later) total = total + read(part(later, true) + at, count);
      finish(total, row, at, count);
    });
  }

 private:
  struct Chunk {
    int count;
    int run_count;
    const std::byte* sources[kLongestChunk + kAhead];
    float weights[kLongestChunk + kLanes];
    Run runs[kLongestChunk];
  };

  int64_t row_of(int64_t entry) const { return sum_.pointers ? sum_.pointers.row_of(entry) : sum_.keys[entry]; }

  int64_t end_of_key(int64_t key, int64_t entry, int64_t end) const {
    while (entry < end && sum_.keys[entry] == key) ++entry;
    return entry;
  }

  // Whether the row has entries on both sides of that chunk's start.
  bool continues(int64_t row, int64_t number) const {
    const int64_t entry = number * length_;
    if (number == 0 || number >= chunks_) return false;
    if (sum_.pointers) return sum_.pointers[row] < entry && entry < sum_.pointers[row + 1];
    return sum_.keys[entry - 1] == row && sum_.keys[entry] == row;
  }

  float* part(int64_t number, bool is_continued) const { return parts_ + (2 * number + is_continued) * sum_.width; }

  void stage(int64_t number, Chunk& chunk) const {
    const int64_t first = number * length_;
    const int count = chunk.count = static_cast<int>(std::min<int64_t>(length_, sum_.entries - first));
    const int known = static_cast<int>(std::min<int64_t>(count + kAhead, sum_.entries - first));
    find_rows(sum_.dense, sum_.columns.from(first), known, chunk.sources);
    std::fill(chunk.sources + known, chunk.sources + count + kAhead, sum_.dense.data);
    if (sum_.weights) {
      read_floats(sum_.weights.from(first), count, chunk.weights);
    } else {
      std::fill_n(chunk.weights, count, sum_.scale);
    }

    int runs = 0;
    const Vector pointers = sum_.pointers;
    for (int64_t begin = 0, row = row_of(first); begin < count; ++row) {
      if (!pointers) row = sum_.keys[first + begin];
      const int64_t after = pointers ? pointers[row + 1] : end_of_key(row, first + begin, first + count);
      const int64_t end = std::min<int64_t>(after - first, count);
      chunk.runs[runs] = {row, static_cast<int>(begin), static_cast<int>(end), nullptr};
      runs += end > begin;
      begin = end;
    }
    chunk.run_count = runs;
    if (continues(chunk.runs[runs - 1].row, number + 1)) chunk.runs[runs - 1].part = part(number, false);
    if (continues(chunk.runs[0].row, number)) chunk.runs[0].part = part(number, true);
  }

  void finish(Lanes total, int64_t row, int64_t at, auto count) const {
    const DenseMatrix& out = sum_.out;
    const int64_t offset = row * out.row_stride + at * out.column_stride;
    if (sum_.base != nullptr) total = total + read_spaced<T>(sum_.base + offset, out.column_stride, count);
    write_spaced<T>(total, out.data + offset, out.column_stride, count);
  }

  void deliver(Lanes total, const Run& run, int64_t at, auto count) const {
    if (run.part != nullptr) return write(total, run.part + at, count);
    finish(total, run.row, at, count);
  }

  template <int kVectors>
  bool sum_tile(const Chunk& chunk, const Run& run, int64_t& at) const {
    if (at + kVectors * kLanes > sum_.width) return false;
    sum_vectors<kVectors>(chunk, run, at, Whole{});
    at += kVectors * kLanes;
    return true;
  }

  template <int kVectors>
  void sum_vectors(const Chunk& chunk, const Run& run, int64_t at, auto count) const {
    Lanes totals[kVectors];
    for (Lanes& total : totals) total = 0.f;
    const auto add = [&](int entry, Lanes* to) {
      if constexpr (std::is_same_v<decltype(count), Whole>)
        prefetch_bytes(chunk.sources[entry + kAhead] + at * sizeof(T), sizeof(T) * kVectors * kLanes);
      else
        __builtin_prefetch(chunk.sources[entry + kAhead] + at * sizeof(T));
      const T* source = reinterpret_cast<const T*>(chunk.sources[entry]) + at;
      const Lanes weight = chunk.weights[entry];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) to[i] = fma(read(source + i * kLanes, count), weight, to[i]);
    };
    int entry = run.begin;
    if constexpr (kVectors == 1) {  // a single sum would wait for itself
      Lanes other = 0.f;
      for (; entry + 1 < run.end; entry += 2) add(entry, totals), add(entry + 1, &other);
      totals[0] = totals[0] + other;
    }
    for (; entry < run.end; ++entry) add(entry, totals);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) deliver(totals[i], run, at + i * kLanes, count);
  }

  // Lanes take successive entries, where a row's columns are too few or too far apart to fill them.
  void sum_by_columns(const Chunk& chunk) const {
    T gathered[kLongestChunk];
    for (int64_t column = 0; column < sum_.width; ++column) {
      const int64_t offset = column * sum_.dense.column_stride;
#pragma GCC unroll 4
      for (int i = 0; i < chunk.count; ++i) std::memcpy(gathered + i, chunk.sources[i] + offset, sizeof(T));
      for (int i = 0; i < chunk.run_count; ++i) {
        const Run& run = chunk.runs[i];
        Lanes total = 0.f;
        each_vector(run.begin, run.end, [&](int64_t at, auto count) {
          total = fma(read(gathered + at, count), read(chunk.weights + at, count), total);
        });
        deliver(sum_of_lanes(total), run, column, 1);
      }
    }
  }

  const Segments sum_;
  int64_t length_;
  int64_t chunks_;
  float* parts_ = nullptr;  // two for each chunk: of the row that it leaves open, and of the one that it continues
};

}  // namespace

void sum_segments(Device& device, const Segments& sum) {
  if (sum.width == 0) return;
  with_float_type(sum.dtype, [&]<class T>() {
    const Summer<T> summer(device, sum);
    const int64_t chunks = summer.chunks();
    device.log("segments, ", chunks, " chunks");
    if (sum.filled_rows > 0 && sum.out.row_stride == sum.width * size_of(sum.dtype))
      prefer_huge_pages({sum.out.data, sum.out.row(sum.filled_rows)});
    // Each task takes a share of the rows too, which saves starting the threads again.
    const int64_t work = (sum.entries + sum.filled_rows) * (sum.width + 4);
    const int64_t warmed = bytes_to_warm(sum);
    const int64_t tasks = device.threads_for(work);
    device.parallel_for(tasks, work, [&](int64_t begin, int64_t end) {
      for (int64_t at = warmed * begin / tasks; at < warmed * end / tasks; at += kCacheLine)
        __builtin_prefetch(sum.dense.data + at, 0, 1);
      for (int64_t chunk = chunks * begin / tasks; chunk < chunks * end / tasks; ++chunk) summer.sum_chunk(chunk);
      if (sum.filled_rows > 0) summer.fill_empty_rows(sum.filled_rows * begin / tasks, sum.filled_rows * end / tasks);
    });
    if (chunks <= 1) return;
    device.parallel_for(chunks - 1, chunks * sum.width, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) summer.join(chunk);
    });
  });
}

void sample_products(Device& device, const Samples& samples) {
  with_float_type(samples.dtype, [&]<class T>() {
    device.parallel_for(samples.entries, samples.entries * (samples.width + 4), [&](int64_t begin, int64_t end) {
      const Samples own = samples;
      const int64_t prefetched =
          own.right.column_stride == sizeof(T) ? std::min<int64_t>(own.width * sizeof(T), 512) : 0;
      each_vector(begin, end, [&](int64_t first, int entries) {
        float dots[kLanes] = {};
        for (int64_t entry = first; entry < first + entries; ++entry) {
          prefetch_bytes(own.right.row(own.columns[std::min(entry + kAhead, end - 1)]), prefetched);
          const std::byte* left = own.left.row(own.rows[entry]);
          const std::byte* right = own.right.row(own.columns[entry]);
          Lanes total = 0.f;
          each_vector(0, own.width, [&](int64_t at, auto count) {
            total = fma(read_spaced<T>(left + at * own.left.column_stride, own.left.column_stride, count),
                        read_spaced<T>(right + at * own.right.column_stride, own.right.column_stride, count), total);
          });
          dots[entry - first] = sum_of_lanes(total);
        }
        with_float_type(own.out.dtype, [&]<class Dot>() {
          write_spaced<Dot>(read(dots, Whole{}), own.out.at(first), own.out.stride, entries);
        });
      });
    });
  });
}

}  // namespace rl::cpu
