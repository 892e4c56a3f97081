// The stable sort, from CUB.
#include <cub/device/device_radix_sort.cuh>

#include "gpu/sparse/engines.cuh"

namespace rl::gpu {

template <class Index>
Pairs<Index> sort_by_key(Device& device, Pairs<Index> pairs, int64_t count, int64_t limit) {
  if (count <= 1 || limit <= 1) return pairs;
  using Key = std::make_unsigned_t<Index>;
  const Pairs<Index> spare = allocate_pairs<Index>(device, count);
  cub::DoubleBuffer<Key> keys(reinterpret_cast<Key*>(pairs.keys), reinterpret_cast<Key*>(spare.keys));
  cub::DoubleBuffer<Index> places(pairs.places, spare.places);
  const int bits = std::bit_width(static_cast<uint64_t>(limit - 1));
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, places, static_cast<Key>(count), 0, bits,
                                          device.stream()));
  };
  sort(nullptr);
  sort(device.allocate(bytes));
  return {reinterpret_cast<Index*>(keys.Current()), places.Current()};
}

template Pairs<int32_t> sort_by_key(Device&, Pairs<int32_t>, int64_t, int64_t);
template Pairs<int64_t> sort_by_key(Device&, Pairs<int64_t>, int64_t, int64_t);

}  // namespace rl::gpu
