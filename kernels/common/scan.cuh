// Prefix sums over a warp and over a block.
#pragma once
#include "ptx/instructions.cuh"

__device__ inline int inclusive_warp_scan(int through) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, through, step);
    if (lane_in_warp() >= step) through += earlier;
  }
  return through;
}

// The sum of `own` over the earlier threads, plus `running`, which then grows by the sum over all of them. The
// block has at most kThreads.
template <int kThreads>
__device__ inline int exclusive_scan(int own, int& running) {
  __shared__ int warp_totals[kThreads / kWarpSize];
  const int warp = threadIdx.x / kWarpSize, through = inclusive_warp_scan(own);
  __syncthreads();  // the last scan's totals have been read
  if (lane_in_warp() == kWarpSize - 1) warp_totals[warp] = through;
  __syncthreads();
  const int total = lane_in_warp() < blockDim.x / kWarpSize ? warp_totals[lane_in_warp()] : 0;
  const int before = running + warp_sum(lane_in_warp() < warp ? total : 0) + through - own;
  running += warp_sum(total);
  return before;
}

template <int kThreads>
__device__ inline int block_sum(int own) {
  int total = 0;
  exclusive_scan<kThreads>(own, total);
  return total;
}

// How many of the warp's earlier entries have the same digit. `counts` then includes these too.
template <int kBits>
__device__ inline int rank_in_warp(int* counts, int digit, bool exists) {
  u32 peers = __ballot_sync(kWholeWarp, exists);
#pragma unroll
  for (int bit = 0; bit < kBits; bit++) peers &= lanes_agreeing(digit, 1 << bit);
  const int before = counts[digit], rank = __popc(peers & ((1u << lane_in_warp()) - 1));
  __syncwarp();
  if (exists && rank == 0) counts[digit] = before + __popc(peers);
  __syncwarp();
  return before + rank;
}
