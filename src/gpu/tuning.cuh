// The numbers behind the map and rows schedules, each with the H100 case that set it. Widths are in 16-byte packs.
#pragma once

namespace rl::gpu::tuning {

constexpr int kMapThreads = 256;        // silu 8 14336
constexpr int kLongMapThreads = 1024;   // with several inputs, if two such blocks fit: swiglu 8192 14336
constexpr int kLongMapPacks = 1 << 22;  // from here on, the last wave of such blocks matters little
constexpr int kHeavyMapThreads = 128;   // rope 4 4096
constexpr int kDeepMapPacks = 1 << 18;  // about what is resident at once
constexpr int kTileLanes = 16;          // swiglu 8192 8192 layout=transposed
constexpr int kAcrossLanes = 8;         // swiglu 8191 8191 layout=transposed

constexpr int kRowThreads = 128;         // qk_norm 16384 32 128
constexpr int kWidestShallow = 1024;     // for 2 packs a thread, with weights read early: rms_norm 32 7168
constexpr int kWidestMedium = 1024;      // for 4 packs a thread: rms_norm 16384 4095
constexpr int kWidestInBlock = 2048;     // 512 threads of 4 packs
constexpr int kDeepBlockPacks = 2048;    // of each block in a cluster: rms_norm 1024 131072
constexpr int kLightBlockPacks = 1024;   // the same without weights or shifts: cross_entropy 4096 128256 train
constexpr int kStreamThreads = 128;      // cross_entropy 4096 128256
constexpr int kStreamBlockPacks = 4096;  // the same
constexpr int kSumThreads = 256;         // rms_norm 16384 4096 train
constexpr int kAcrossRows = 16;          // softmax 64x1024x1024 dim=1
constexpr int kAcrossThreads = 256;      // the same
constexpr int kAbreastWarps = 8;         // softmax 64x1024x1024 dim=1
constexpr int kShortestAbreastRun = 64;  // in bytes
constexpr int kStoppingWaves = 2;        // of blocks that most often return at once: cross_entropy 4096 128256 train

// For each multiprocessor.
constexpr int kPrefetchedPacks = 1280;           // rms_norm 16384 4096 and 1024 131072
constexpr int kRaggedPrefetchedPacks = 2048;     // rms_norm 16384 4095
constexpr int kUnweightedPrefetchedPacks = 520;  // on top of those: softmax 1024x128256 and 2048x50257

// The fewest with which a rows kernel does not spill.
constexpr int row_registers(int depth, bool aligned, int inputs, bool sums_columns, bool loops) {
  if (sums_columns || (!aligned && inputs > 1 && depth > 2)) return 128;
  if (depth > 4) return loops && !aligned ? 96 : 80;
  return loops && depth > 2 ? 80 : 64;
}

constexpr int abreast_registers(int inputs) { return inputs == 1 ? 80 : 128; }

}  // namespace rl::gpu::tuning
