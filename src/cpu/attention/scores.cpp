#include "cpu/attention/scores.h"

#include "cpu/copy_tile.h"
#include "math/philox.h"

namespace rl::cpu::attention {
namespace {

constexpr float kHidden = -INFINITY;

void turn(const float* from, int64_t from_pitch, float* to, int64_t to_pitch, int rows, int columns) {
  constexpr int64_t kFloat = sizeof(float);
  copy_tile({reinterpret_cast<std::byte*>(const_cast<float*>(from)), from_pitch * kFloat, kFloat},
            {reinterpret_cast<std::byte*>(to), kFloat, to_pitch * kFloat}, rows, columns, kFloat);
}

// Writes whole vectors.
void widen_row(const void* from, rl_dtype dtype, float* to, int width) {
  with_float_type(dtype, [&]<class T>() {
    each_vector(0, width,
                [&](int64_t at, auto count) { store(read(static_cast<const T*>(from) + at, count), to + at); });
  });
}

// The values that make_row(row, to) gives each row's keys, in the order of the tile.
const float* laid_out_like(const ScoreTile& tile, Slot slot, auto make_row) {
  float* rows = scratch(tile.keys_down ? kRowsToTurn : slot, int64_t{kBlockRows} * kTileKeys);
  for (int64_t row = 0; row < tile.block.rows; ++row) make_row(static_cast<int>(row), rows + row * kTileKeys);
  if (!tile.keys_down) return rows;
  float* columns = scratch(slot, tile.size());
  turn(rows, kTileKeys, columns, tile.pitch(), tile.block.rows, tile.keys.size());
  return columns;
}

// Returns whether it may allow a key.
bool read_mask_row(const Block& block, int row, Interval keys, float* to) {
  const Attention& p = block.p;
  const Heads& mask = p.allowed ? p.allowed : p.bias;
  const int64_t step = mask.column_step;
  const std::byte* from = block.row_of(mask, row) + keys.first * step;
  const int count = keys.size();
  if (p.allowed) {
    const auto convert = [&](auto stride) {
      const auto* __restrict bytes = reinterpret_cast<const uint8_t*>(from);
      uint8_t any = 0;
      for (int i = 0; i < count; ++i) to[i] = bytes[i * stride] == 0 ? kHidden : 0, any |= bytes[i * stride];
      return any != 0;
    };
    return step == 1 ? convert(std::integral_constant<int, 1>()) : convert(step);
  }
  if (step == size_of(p.bias_dtype)) {
    widen_row(from, p.bias_dtype, to, count);
  } else {
    for (int i = 0; i < count; ++i) to[i] = first_lane(read_any(from + i * step, p.bias_dtype, 0, 1));
  }
  return std::any_of(to, to + count, [](float bias) { return bias != kHidden; });
}

// A row takes four of each square's counters, and from each two words of two draws.
void draw_kept(const Block& block, int row, Interval keys, float* to) {
  constexpr int kCounters = round_up(kTileKeys / 4, kLanes);
  const Attention& p = block.p;
  const int query = block.query(row);
  const uint64_t first = p.dropout_counter(block.batch, block.head(row), query, keys.first) + uint64_t{4} * (query % 8);
  uint32_t words[2][kCounters];
  for (uint64_t i = 0; i < kCounters; ++i) {
    const uint64_t counter = first + i / 4 * 32 + i % 4;
    words[0][i] = static_cast<uint32_t>(counter), words[1][i] = static_cast<uint32_t>(counter >> 32);
  }
  for (int i = 0; i < kCounters; i += kLanes) {
    const auto draws = philox(*p.seed, Words(hn::LoadU(kU32, words[0] + i)), Words(hn::LoadU(kU32, words[1] + i)));
    for (int half = 0; half < 2; ++half) hn::StoreU(draws[2 * half + query / 8 % 2].v, kU32, words[half] + i);
  }
  for (int i = 0; i < keys.size(); ++i) {
    const unsigned key = keys.first % kDropoutBlock + i;
    const uint32_t word = words[key / 8 % 2][key / 16 * 4 + key % 8 / 2];
    to[i] = static_cast<float>((word >> key % 2 * 16 & 0xffff) >= p.drop_below);
  }
}

}  // namespace

void write_row(const float* from, float factor, void* to, rl_dtype dtype, int width) {
  with_float_type(dtype, [&]<class T>() {
    each_vector(0, width, [&](int64_t at, auto count) {
      write(read(from + at, count) * factor, static_cast<T*>(to) + at, count);
    });
  });
}

Panel<float> Block::widened_rows(const Heads& heads, Slot slot) const {
  const int64_t pitch = round_up(heads.width, kLanes);
  float* to = scratch(slot, lanes() * pitch);
  std::fill_n(to, lanes() * pitch, 0.f);
  for (int row = 0; row < rows; ++row) widen_row(row_of(heads, row), p.dtype, to + row * pitch, heads.width);
  return {to, pitch};
}

Panel<float> Block::turned(Panel<float> widened, int width, Slot slot) const {
  float* to = scratch(slot, int64_t{width} * lanes());
  turn(widened.data, widened.pitch, to, lanes(), lanes(), width);
  return {to, lanes()};
}

void Block::write_turned(float* columns, const Heads& to) const {
  const int64_t pitch = round_up(to.width, kLanes);
  float* turned = scratch(kRowsToTurn, rows * pitch);
  turn(columns, lanes(), turned, pitch, to.width, rows);
  for (int row = 0; row < rows; ++row) write_row(turned + row * pitch, 1, row_of(to, row), p.dtype, to.width);
}

Factors Block::factors_of(const Heads& heads, Interval keys, Slot slot) const {
  // Rows far apart, as in [B, S, H, D], would share a few sets of the cache.
  const int64_t pitch = round_up(heads.width, kLanes);
  if (p.dtype == RL_FLOAT32 && heads.row_step == heads.width * heads.column_step)
    return {heads.row<float>(batch, key_head, keys.first), heads.row_step / int64_t{sizeof(float)}, 1};
  float* to = scratch(slot, kTileKeys * pitch);
  for (int i = 0; i < keys.size(); ++i)
    widen_row(heads.row(batch, key_head, keys.first + i), p.dtype, to + i * pitch, heads.width);
  return {to, pitch, 1};
}

void ScoreTile::cap(float* grads) const {
  const float softcap = block.p.softcap;
  if (softcap == 0) return;
  const float rate = 1 / softcap;
  each([&](int at) {
    const Lanes bounded = tanh(load(data + at) * rate);
    store(bounded * softcap, data + at);
    if (grads != nullptr) store(load(grads + at) * fma(0.f - bounded, bounded, 1.f), grads + at);
  });
}

bool ScoreTile::read_mask() {
  const Heads& given = block.p.allowed ? block.p.allowed : block.p.bias;
  if (!given) return true;
  bool allows = false;
  mask = laid_out_like(*this, kMask, [&](int row, float* to) {
    if (row > 0 && block.row_of(given, row) == block.row_of(given, row - 1))
      std::copy_n(to - kTileKeys, kTileKeys, to);
    else
      allows |= read_mask_row(block, row, keys, to);
  });
  return allows;
}

void ScoreTile::hide() const {
  if (mask != nullptr) {
    each([&](int at) {
      const Lanes bias = load(mask + at);
      store(select_less(bias, std::numeric_limits<float>::lowest(), kHidden, load(data + at) + bias), data + at);
    });
  }
  if (block.band.covers(block.queries(), keys)) return;
  const int64_t step = key_step();
  for (int row = 0; row < block.rows; ++row) {
    const Interval seen = block.band.keys_of({block.query(row), block.query(row) + 1});
    float* scores = data + row * row_step();
    for (int i = 0; i < std::min(seen.first, keys.end) - keys.first; ++i) scores[i * step] = kHidden;
    for (int i = std::max(seen.end - keys.first, 0); i < keys.size(); ++i) scores[i * step] = kHidden;
  }
}

const float* ScoreTile::kept() const {
  return laid_out_like(*this, kKept, [&](int row, float* to) { draw_kept(block, row, keys, to); });
}

void ScoreTile::multiply_by(const float* factors) const {
  each([&](int at) { store(load(data + at) * load(factors + at), data + at); });
}

}  // namespace rl::cpu::attention
