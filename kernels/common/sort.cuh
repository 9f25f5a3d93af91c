// A bitonic sort. Each thread keeps four consecutive items in registers, and only far pairs meet in shared memory.
#pragma once
#include "common/base.cuh"

constexpr int kSortedPerThread = 4;
constexpr int kMostSortingThreads = 1024;

struct alignas(16) OwnItems {
  u32 at[kSortedPerThread];

  __device__ void order(int low, int high) {
    const u32 least = min(at[low], at[high]);
    at[high] = max(at[low], at[high]), at[low] = least;
  }

  __device__ OwnItems of_lane(int flips) const {
    const auto far = [&](int i) { return __shfl_xor_sync(kWholeWarp, at[i], flips); };
    return {far(0), far(1), far(2), far(3)};
  }

  // Of each pair, the thread whose number lacks `bit` keeps the lesser.
  __device__ void keep(const OwnItems& other, int bit, bool is_mirrored) {
#pragma unroll
    for (int i = 0; i < kSortedPerThread; i++) {
      const u32 rival = other.at[is_mirrored ? kSortedPerThread - 1 - i : i];
      if ((rival < at[i]) == ((threadIdx.x & bit) == 0)) at[i] = rival;
    }
  }

  // Sorts the items of each group of `threads`, whose halves are sorted. The first step pairs the halves from their
  // opposite ends, so that nothing is ever sorted downwards. An idle warp only keeps the barriers.
  __device__ void merge(int threads, OwnItems* block, bool is_idle) {
    const auto flips = [&](int bit) { return bit == threads / 2 ? threads - 1 : bit; };
#pragma unroll
    for (int bit = threads / 2; bit >= kWarpSize; bit /= 2) {
      __syncthreads();
      block[threadIdx.x] = *this;
      __syncthreads();
      keep(OwnItems(block[threadIdx.x ^ flips(bit)]), bit, bit == threads / 2);
    }
    if (is_idle) return;
#pragma unroll
    for (int bit = min(threads, kWarpSize) / 2; bit > 0; bit /= 2) keep(of_lane(flips(bit)), bit, bit == threads / 2);
    order(0, 2), order(1, 3), order(0, 1), order(2, 3);
  }

  // Sorts each `span` of the block's first `count` items: a power of two, and at least a thread's. It leaves every
  // thread's items in `block` too.
  __device__ void sort_spans(OwnItems* block, int count, int span) {
    const bool is_idle = threadIdx.x / kWarpSize * kWarpSize * kSortedPerThread >= count;
    order(0, 1), order(2, 3), order(0, 2), order(1, 3), order(1, 2);
#pragma unroll
    for (int threads = 2; threads <= kMostSortingThreads; threads *= 2)
      if (threads * kSortedPerThread <= span) merge(threads, block, is_idle);
    __syncthreads();
    block[threadIdx.x] = *this;
    __syncthreads();
  }
};
