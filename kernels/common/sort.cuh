// A bitonic sort in shared memory.
#pragma once
#include "common/base.cuh"

// The block sorts each `span` of `count` items by itself. A span is a power of two.
template <int kThreads>
__device__ inline void sort_spans(u32* items, int count, int span) {
  __syncthreads();
  for (int run = 2; run <= span; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      if (distance > kWarpSize) __syncthreads();  // closer pairs stay within one warp's items
      for (int pair = threadIdx.x; pair < count / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const u32 first = items[low], second = items[high];
        if ((first > second) == (run == span || (low & run) == 0)) items[low] = second, items[high] = first;
      }
      if (distance > kWarpSize) __syncthreads();
      else __syncwarp();
    }
  }
  __syncthreads();
}
