// A half-precision product on sm_90a. Each block stays on its multiprocessor: one thread feeds a ring of stages through
// the copy engine, and two warpgroups multiply. They either split each tile, or take tiles in turn, so that one's GELU
// runs under the other's products. Two blocks of a cluster take tiles above each other, and each loads half the weight.
#include "gpu/linear_gelu/product.cuh"
#include "gpu/linear_gelu/warp_results.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace rl::gpu {
namespace {

using namespace sm90;

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kConsumerWarps = 8;
constexpr int kStageDepth = kPanelWidth;
[[maybe_unused]] constexpr int kPanelBytes = 64 * kSwizzleBytes;
constexpr int kMostSharedBytes = 227 * 1024;
static_assert(Bounded::kMultiple % kStageDepth == 0);

// A warpgroup has kHalves products of 64 x kWidth.
template <int kHalvesOfGroup, int kTileWidth, bool kTakesTurns>
struct Tiling {
  static constexpr int kHalves = kHalvesOfGroup;
  static constexpr int kWidth = kTileWidth;
  static constexpr bool kTurns = kTakesTurns;
  static constexpr int kHeight = kProductRows * kHalves * (kTurns ? 1 : 2);
  static constexpr int kInputBytes = kHeight * kSwizzleBytes;
  static constexpr int kStageBytes = kInputBytes + kWidth * kSwizzleBytes;
  static constexpr int kBoxes = kWidth == 192 ? 1 : 2;  // a second would cost that tiling a stage
  static constexpr int kStages = (kMostSharedBytes - kConsumerWarps * kBoxes * kBoxBytes - 1024) / kStageBytes;

  struct Shared {
    std::byte stages[kStages][kStageBytes];
    std::byte boxes[kConsumerWarps][kBoxes * kBoxBytes];
    Pipeline<kStages> ring;
  };
};

// Fetching more than a line costs 1%, and 15% where rows do not start on lines.
TensorMap map_by_lines(const Tensor& tensor, std::initializer_list<int> box) {
  return map_of(tensor, box, true, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// An operand, of which each of the one or two `sharers` in a cluster loads an equal share of a tile for all.
struct Source {
  TensorMap map;
  TensorMap edge;  // for a last share that is cut short: the copy engine is slow to make up rows that are not there
  int rows;        // up to which they are loaded
  int sharers;
  bool transposed;

  static Source of(const Tensor& operand, int tile_rows, int sharers) {
    const int rows = operand.size(0);
    if (!is_mappable(operand)) {
      const TensorMap map = map_by_lines(operand.transpose(0, 1), {kStageDepth / sharers, kPanelWidth});
      return {map, {}, static_cast<int>(round_up(rows, kPanelWidth)), sharers, true};
    }
    const int share = tile_rows / sharers;
    const TensorMap edge = rows % share == 0 ? TensorMap{} : map_by_lines(operand, {rows % share, kStageDepth});
    return {map_by_lines(operand, {share, kStageDepth}), edge, rows, sharers, false};
  }

  // That reach a stage, from all the sharers.
  template <int kRows>
  RL_FN int bytes(int row) const {
    return min(max(rows - row, 0), kRows) * kSwizzleBytes;
  }

  template <int kRows>
  RL_FN void load(std::byte* to, int row, int k, Barrier& full) const {
    const auto start = [&](const TensorMap& from, int line, int outer, int inner) {
      if (sharers == 1) return load_box(to + line * kSwizzleBytes, from, {outer, inner}, full);
      multicast_box(to + line * kSwizzleBytes, from, {outer, inner}, full, 0b11);
    };
    const int share = (transposed ? kStageDepth : kRows) >> (sharers - 1);
    const int line = sharers == 1 ? 0 : blockIdx.y * share;
    if (transposed) {
      RL_UNROLL
      for (int panel = 0; panel < kRows; panel += kPanelWidth)
        if (row + panel < rows) start(map, panel + line, k + line, row + panel);
    } else if (row + line < rows) {
      start(row + line + share <= rows ? map : edge, line, row + line, k);
    }
  }
};

struct Plan {
  Source input;
  Source weight;
  ResultMaps results;
  Product product;
  int band;
};

// The tiles of a call, as one block sees them.
template <class Sizes>
struct Tiles {
  int rows;
  int start;  // of the depth. Where there is none, one stage lies before it, and the copy engine fills that with zeros.
  int steps;  // stages of a tile
  unsigned down;
  unsigned across;
  unsigned band;

  RL_FN explicit Tiles(const Plan& plan)
      : rows(plan.product.rows.get()),
        start(plan.product.depth.get() == 0 ? -kStageDepth : 0),
        steps(ceil_div(plan.product.depth.get() - start, kStageDepth)),
        down((rows + Sizes::kHeight * gridDim.y - 1) / (Sizes::kHeight * gridDim.y)),
        across(ceil_div(plan.product.columns, Sizes::kWidth)),
        band(plan.band) {
    if (start < 0 && plan.product.accumulates && !plan.product.bias) down = 0;
  }

  RL_FN unsigned count() const { return down * across; }

  // In elements.
  RL_FN int2 corner(unsigned tile) const {
    const Corner corner = corner_of(tile, down, across, band);
    return make_int2((corner.row * gridDim.y + blockIdx.y) * Sizes::kHeight, corner.column * Sizes::kWidth);
  }
};

template <class Sizes>
RL_FN void produce(const Plan& plan, typename Sizes::Shared& shared) {
  const Tiles<Sizes> tiles(plan);
  Cursor<Sizes::kStages> at;
  for (unsigned tile = blockIdx.x; tile < tiles.count(); tile += gridDim.x) {
    const int2 corner = tiles.corner(tile);
    const int bytes = plan.input.bytes<Sizes::kHeight>(corner.x) + plan.weight.bytes<Sizes::kWidth>(corner.y);
    for (int k = tiles.start; k < tiles.start + tiles.steps * kStageDepth; k += kStageDepth, at.advance()) {
      Barrier& full = shared.ring.acquire(at, bytes);
      std::byte* stage = shared.stages[at.stage];
      plan.weight.load<Sizes::kWidth>(stage + Sizes::kInputBytes, corner.y, k, full);
      plan.input.load<Sizes::kHeight>(stage, corner.x, k, full);
    }
  }
  // The other block of the cluster still signals to these barriers.
  for (int i = 0; i < Sizes::kStages && gridDim.y > 1; ++i, at.advance()) shared.ring.wait_until_free(at);
}

// Adds one tile's products, and calls `issued` once the last has started. `offset` is the warpgroup's in a stage.
template <class T, class Sizes, Major kInput, Major kWeight, class Issued>
RL_FN void multiply(float (&sums)[Sizes::kHalves][Sizes::kWidth / 2], typename Sizes::Shared& shared,
                    Cursor<Sizes::kStages> at, int steps, int offset, Issued issued) {
  const auto release = [&](Cursor<Sizes::kStages> done) {
    if (threadIdx.x % kWarp < gridDim.y) shared.ring.release_in(done, threadIdx.x % kWarp);
  };
  const auto inputs = Operand<kInput>::at(shared.stages[0] + offset);
  const auto weights = Operand<kWeight>::at(shared.stages[0] + Sizes::kInputBytes, kPanelBytes);
  Cursor<Sizes::kStages> previous;
  int step = 0;
#pragma unroll 1
  do {
    const auto input = inputs.plus_bytes(at.stage * Sizes::kStageBytes);
    const auto weight = weights.plus_bytes(at.stage * Sizes::kStageBytes);
    shared.ring.wait_until_full(at);
    begin_products(sums);
    RL_UNROLL
    for (int i = 0; i < kStageDepth / kProductDepth; ++i) {
      RL_UNROLL
      for (int half = 0; half < Sizes::kHalves; ++half)
        multiply_add<T>(sums[half], input.plus_bytes(half * kPanelBytes).step(i), weight.step(i), step > 0 || i > 0);
    }
    end_product_group();
    wait_for_products<1>();
    if (step > 0) release(previous);
    previous = at;
    at.advance();
  } while (++step < steps);
  issued();
  wait_for_products<0>(sums);
  release(previous);
}

template <class T, class Sizes>
RL_FN void consume(const Plan& plan, typename Sizes::Shared& shared, int warp) {
  constexpr int kTakers = Sizes::kTurns ? 2 : 1;
  const Tiles<Sizes> tiles(plan);
  const int group = warp / 4;
  const int turn = Sizes::kTurns ? group : 0;
  const int top = Sizes::kTurns ? 0 : group * Sizes::kHalves * kProductRows;
  Cursor<Sizes::kStages> at;
  at.advance(turn * tiles.steps);
  for (unsigned tile = blockIdx.x + turn * gridDim.x; tile < tiles.count(); tile += kTakers * gridDim.x) {
    const int2 corner = tiles.corner(tile);
    const int row = corner.x + top + warp % 4 * 16;
    const WarpResults<T, Sizes::kHalves, Sizes::kWidth, Sizes::kBoxes> results(
        plan.product, plan.results, shared.boxes[warp], row, tiles.rows - row, corner.y);
    float sums[Sizes::kHalves][Sizes::kWidth / 2];
    if (Sizes::kTurns && tile != blockIdx.x) NamedBarrier{1 + group, 2 * kWarpgroup}.sync();
    const auto pass_turn = [&] {
      if (Sizes::kTurns && tile + gridDim.x < tiles.count()) NamedBarrier{2 - group, 2 * kWarpgroup}.arrive();
    };
    const auto run = [&]<Major kInput>() {
      const int offset = top * kSwizzleBytes;
      if (plan.weight.transposed)
        return multiply<T, Sizes, kInput, Major::kOuter>(sums, shared, at, tiles.steps, offset, pass_turn);
      multiply<T, Sizes, kInput, Major::kDepth>(sums, shared, at, tiles.steps, offset, pass_turn);
    };
    plan.input.transposed ? run.template operator()<Major::kOuter>() : run.template operator()<Major::kDepth>();
    at.advance(kTakers * tiles.steps);
    results.finish(sums);
  }
  wait_for_store_sources<0>();
}

template <class T, class Sizes>
__global__ void __launch_bounds__(kThreads, 1) pipelined_kernel(const __grid_constant__ Plan plan) {
#if RL_SM90A
  extern __shared__ __align__(kSwizzleAlignment) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Sizes::Shared*>(memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    prefetch(plan.input.map);
    prefetch(plan.weight.map);
    shared.ring.init(1, (Sizes::kTurns ? kConsumerWarps / 2 : kConsumerWarps) * gridDim.y);
  }
  if (gridDim.y > 1) announce_to_cluster(), wait_for_cluster();
  __syncthreads();
  follow_previous_kernel();
  if (warp >= kConsumerWarps) {
    shrink_registers<40>();
    if (warp == kConsumerWarps && elected()) produce<Sizes>(plan, shared);
  } else {
    grow_registers<232>();
    consume<T, Sizes>(plan, shared, warp);
  }
#endif
}

TensorMap map_of_result(const Product& p, const Matrix& result) {
  if (!result.aligned) return {};
  return map_by_lines(p.tensor_of(result, p.rows.most, p.columns),
                      {kBoxRows, kSwizzleBytes / int(size_of(result.dtype))});
}

// The rows that meet the whole weight together (see corner_of). An operand that stays in L2 costs nothing to read
// again.
int64_t rows_of_band(const Product& p, int64_t l2_bytes) {
  constexpr int64_t kFew = 512;
  constexpr int64_t kUsual = 2048;
  const auto stays = [&](int64_t rows) { return rows * p.depth.most * size_of(p.input.dtype) <= l2_bytes / 4; };
  return stays(p.rows.most) ? p.rows.most + kFew : stays(p.columns) ? kFew : kUsual;
}

// A tiling, as the host weighs it.
struct Choice {
  int height;
  int width;
  bool turns;
  size_t shared_bytes;
  void (*kernel)(Plan);

  template <class T, class Sizes>
  static constexpr Choice of() {
    return {Sizes::kHeight, Sizes::kWidth, Sizes::kTurns, sizeof(typename Sizes::Shared), pipelined_kernel<T, Sizes>};
  }

  int64_t tiles(const Product& p, int cluster) const {
    return ceil_div(p.rows.most, height * cluster) * ceil_div(p.columns, width);
  }

  // In nanoseconds on an H100. A stage takes as long as the tensor cores, one block's loads or all of L2 need for it.
  int64_t time(const Product& p, int cluster, int processors) const {
    const int64_t blocks = std::min<int64_t>(tiles(p, cluster) * cluster, processors);
    const int64_t rows = ceil_div(p.rows.most, ceil_div(p.rows.most, height));
    const int64_t stage =
        std::max<int64_t>({height * width / 50, height + width, blocks * (rows + width / cluster) / 57});
    const int64_t products = ceil_div(p.depth.most, kStageDepth) * stage;
    const int64_t results = 600 + height * width / (turns ? 8 : 12);
    const int64_t waves = ceil_div(tiles(p, cluster), processors / cluster);
    return turns ? products + results + (waves - 1) * std::max(products, results) : waves * (products + results);
  }

  int cluster(const Product& p, int processors) const {
    return p.rows.most > height && time(p, 2, processors) <= time(p, 1, processors) ? 2 : 1;
  }
};

template <class T>
constexpr Choice kChoices[] = {Choice::of<T, Tiling<2, 192, true>>(), Choice::of<T, Tiling<1, 256, false>>(),
                               Choice::of<T, Tiling<1, 128, false>>(), Choice::of<T, Tiling<1, 64, false>>(),
                               Choice::of<T, Tiling<1, 64, true>>()};

}  // namespace

bool suits_copy_engine(const Tensor& operand) { return is_mappable(operand) || is_mappable(operand.transpose(0, 1)); }

void run_pipelined(Device& device, const Product& p) {
  const int processors = device.properties().processors;
  const auto& choices = p.input.dtype == RL_BFLOAT16 ? kChoices<bf16> : kChoices<f16>;
  const auto time = [&](const Choice& c) { return c.time(p, c.cluster(p, processors), processors); };
  const Choice& choice = *std::ranges::min_element(choices, {}, time);
  const int cluster = choice.cluster(p, processors);
  const int band = rows_of_band(p, device.properties().l2_bytes) / (choice.height * cluster);
  const Plan plan{Source::of(p.input_tensor(), choice.height, 1),
                  Source::of(p.weight_tensor(), choice.width, cluster),
                  {map_of_result(p, p.linear), map_of_result(p, p.activated)},
                  p,
                  band};
  device.log("pipelined tiles of ", choice.height, " x ", choice.width, choice.turns ? " in turns" : "", ", ", cluster,
             " a cluster");
  const int64_t clusters = std::min<int64_t>(choice.tiles(p, cluster), processors / cluster);
  device.launch(choice.kernel, {clusters, {kThreads}, cluster, true, choice.shared_bytes}, plan);
}

}  // namespace rl::gpu
