// Barriers in shared memory, and a ring of stages that producers fill and consumers drain.
#pragma once

#include "gpu/sm90/warpgroup.cuh"

namespace rl::gpu::sm90 {

// A phase ends once all its arrivals and all the bytes announced for it are in. Phases alternate in parity, from 0.
class Barrier {
 public:
  // By one thread. Then the block calls __syncthreads(); a cluster, announce_to_cluster() and wait_for_cluster() too.
  RL_FN void init(int arrivals) {
    RL_SM90A_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  RL_FN void arrive() { RL_SM90A_ASM("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }
  RL_FN void arrive_expecting(int bytes) { expect_mail(&state_, bytes); }
  // At the same barrier in block `rank` of the cluster.
  RL_FN void arrive_in(int rank) {
    RL_SM90A_ASM(
        "{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [to]; }" ::"r"(
            address()),
        "r"(rank)
        : "memory");
  }

  // Waits for the end of the phase of this parity. On a new barrier, parity 1 passes at once.
  RL_FN void wait(int parity) {
#ifdef RL_BOUNDED_WAITS  // for work on a kernel: a deadlock traps after about a second
    for (const int64_t start = clock64(); !has_ended(parity);)
      if (clock64() - start > (int64_t{1} << 31)) __trap();
#else
    wait_for_mail(&state_, parity);
#endif
  }

  RL_FN unsigned address() const { return shared_address(&state_); }

 private:
  RL_FN bool has_ended(int parity) {
    int ended = 1;
    RL_SM90A_ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return ended;
  }

  uint64_t state_;
};

// A place in a ring. Each side keeps its own, and both start from the default.
template <int kStages>
struct Cursor {
  int stage = 0;
  int parity = 0;

  RL_FN void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  RL_FN void advance(unsigned steps) {
    steps += stage;
    stage = steps % kStages;
    parity ^= steps / kStages & 1;
  }
};

// The barriers of a ring, in shared memory.
template <int kStages>
struct Pipeline {
  using At = Cursor<kStages>;

  // The arrivals that fill a stage and that free it. As Barrier::init.
  RL_FN void init(int producers, int consumers) {
    for (int i = 0; i < kStages; ++i) full[i].init(producers), empty[i].init(consumers);
  }

  RL_FN void wait_until_free(At at) { empty[at.stage].wait(at.parity ^ 1); }
  // Waits until the stage is free, and returns the barrier for the loads that bring `bytes` to it.
  RL_FN Barrier& acquire(At at, int bytes) {
    wait_until_free(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  RL_FN void wait_until_full(At at) { full[at.stage].wait(at.parity); }
  RL_FN void release(At at) { empty[at.stage].arrive(); }
  RL_FN void release_in(At at, int rank) { empty[at.stage].arrive_in(rank); }

  Barrier full[kStages];
  Barrier empty[kStages];
};

}  // namespace rl::gpu::sm90
