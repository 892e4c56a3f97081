// The numbers behind the map and rows schedules, each with the H100 case that set it. Widths are in 16-byte packs.
#pragma once

namespace rl::gpu {

struct Tuning {
  int map_threads = 128;
  int map_deep_packs = 1 << 18;
  int tile_lanes = 16;
  int tile_threads = 256;
  int map_across_lanes = 8;
  int map_across_threads = 256;

  int row_threads = 128;
  int widest_shallow = 1024;
  int widest_medium = 1024;
  int widest_in_block = 2048;
  int cluster_block_packs = 2048;
  int stream_threads = 128;
  int sum_threads = 256;
  int across_rows = 32;
  int across_threads = 512;
  int sum_prefetch = 50;
  int prefetch_kb = 32;
  int stop_waves = 2;
};

const Tuning& tuning();

}  // namespace rl::gpu
