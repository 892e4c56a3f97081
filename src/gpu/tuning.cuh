// The numbers behind the map and rows schedules, each with the H100 case that set it. Widths are in 16-byte packs.
#pragma once

namespace rl::gpu {

struct Tuning {
  int map_threads = 256;
  int tile_rows = 8;
  int tile_lanes = 8;
  int tile_threads = 128;
  int map_across_rows = 16;
  int map_across_lanes = 4;

  int row_threads = 128;
  int widest_shallow = 1024;
  int widest_in_block = 2048;
  int cluster_block_packs = 1024;
  int ragged_block_packs = 1024;
  int stream_threads = 256;
  int sum_threads = 512;
  int across_rows = 32;
  int across_threads = 512;
  int sum_prefetch = 100;
  int wide_prefetch = 0;
  int stop_waves = 4;
  int force_stream = 0;
};

const Tuning& tuning();

}  // namespace rl::gpu
