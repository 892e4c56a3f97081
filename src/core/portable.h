// Marks for code that every back end compiles.
#pragma once

#ifdef __CUDACC__
#define RL_FN __device__ __forceinline__                 // runs inside a kernel
#define RL_ANYWHERE __host__ __device__ __forceinline__  // also runs in the planner
#define RL_UNROLL _Pragma("unroll")
#else
#define RL_FN inline
#define RL_ANYWHERE inline
#define RL_UNROLL
#endif
