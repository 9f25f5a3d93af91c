// A bitonic sort. Each thread keeps four consecutive items in registers, and only far pairs meet in shared memory.
#pragma once
#include "common/base.cuh"

constexpr int kSortedPerThread = 4;
constexpr int kLongestSpan = 1024 * kSortedPerThread;  // that of the largest block

class SortedItems {
  static constexpr int kWarpItems = kSortedPerThread * kWarpSize;
  const int first = threadIdx.x * kSortedPerThread;
  uint4& home;
  uint4 own;

  __device__ static void order(u32& low, u32& high, bool ascends) {
    const u32 least = min(low, high), most = max(low, high);
    low = ascends ? least : most, high = ascends ? most : least;
  }

  __device__ void keep(uint4 other, bool lesser) {
    const auto pick = [&](u32 a, u32 b) { return lesser ? min(a, b) : max(a, b); };
    own = {pick(own.x, other.x), pick(own.y, other.y), pick(own.z, other.z), pick(own.w, other.w)};
  }

 public:
  __device__ explicit SortedItems(u32* items) : home(reinterpret_cast<uint4*>(items)[threadIdx.x]), own(home) {}

  // Sorts each `run` of items, whose halves are sorted in opposite directions. Runs go up and down in turn, unless
  // this is the last round. An idle warp only keeps the barriers.
  __device__ void merge(int run, bool is_last, bool is_idle) {
    const bool ascends = is_last || (first & run) == 0;
#pragma unroll
    for (int distance = run / 2; distance >= kWarpItems; distance /= 2) {
      __syncthreads();
      if (!is_idle) home = own;
      __syncthreads();
      const int step = first & distance ? -distance : distance;
      if (!is_idle) keep((&home)[step / kSortedPerThread], (step > 0) == ascends);
    }
    if (is_idle) return;
#pragma unroll
    for (int distance = min(run, kWarpItems) / 2; distance >= kSortedPerThread; distance /= 2) {
      const auto far = [&](u32 item) { return __shfl_xor_sync(kWholeWarp, item, distance / kSortedPerThread); };
      keep({far(own.x), far(own.y), far(own.z), far(own.w)}, ((first & distance) == 0) == ascends);
    }
    if (run > 2) order(own.x, own.z, ascends), order(own.y, own.w, ascends);
    order(own.x, own.y, ascends), order(own.z, own.w, run > 2 || is_last ? ascends : !ascends);
  }

  __device__ void store() const { home = own; }
};

// Sorts each `span`, a power of two, of the first `count` items. There is room for four items to a thread.
__device__ inline void sort_spans(u32* items, int count, int span) {
  __syncthreads();
  SortedItems own(items);
  const bool is_idle = threadIdx.x / kWarpSize * kWarpSize * kSortedPerThread >= count;
#pragma unroll
  for (int run = 2; run <= kLongestSpan; run *= 2)
    if (run <= span) own.merge(run, run == span, is_idle);
  __syncthreads();
  own.store();
  __syncthreads();
}
