// The numbers behind the map and rows schedules, each with the H100 case that set it. Widths are in 16-byte packs.
#pragma once

namespace rl::gpu::tuning {

constexpr int kMapThreads = 256;        // silu 8 14336
constexpr int kHeavyMapThreads = 128;   // rope 4 4096
constexpr int kDeepMapPacks = 1 << 18;  // about what is resident at once
constexpr int kTileLanes = 16;          // swiglu 8192 8192 layout=transposed
constexpr int kAcrossLanes = 8;         // swiglu 8191 8191 layout=transposed

constexpr int kRowThreads = 128;       // qk_norm 16384 32 128
constexpr int kWidestShallow = 1024;   // for 2 packs a thread, with weights read early: rms_norm 32 7168
constexpr int kWidestMedium = 1024;    // for 4 packs a thread: rms_norm 16384 4095
constexpr int kWidestInBlock = 2048;   // 512 threads of 4 packs
constexpr int kDeepBlockPacks = 2048;  // of each block in a cluster: rms_norm 1024 131072
constexpr int kStreamThreads = 128;    // cross_entropy 4096 128256
constexpr int kSumThreads = 256;       // rms_norm 16384 4096 train
constexpr int kAcrossRows = 16;        // softmax 64x1024x1024 dim=1
constexpr int kAcrossThreads = 256;    // the same
constexpr int kStoppingWaves = 2;      // of blocks that most often return at once: cross_entropy 4096 128256 train

// For each multiprocessor.
constexpr int kPrefetchedPacks = 1280;        // rms_norm 16384 4096 and 1024 131072
constexpr int kRaggedPrefetchedPacks = 2048;  // rms_norm 16384 4095

}  // namespace rl::gpu::tuning
