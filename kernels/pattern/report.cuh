// What a block has found out about its share of a pattern. Each reports for itself, so the host has nothing to zero.
#pragma once
#include "common/base.cuh"

struct Report {
  int longest_row, entries, faults;

  // Every thread calls it, with its own findings.
  __device__ Report of_block() const {
    __shared__ Report block;
    if (threadIdx.x == 0) block = {0, 0, 0};
    __syncthreads();
    const int longest = warp_max(longest_row);
    if (lane_in_warp() == 0) atomicMax(&block.longest_row, longest);
    if (entries) atomicAdd(&block.entries, entries);
    if (faults) block.faults = 1;
    __syncthreads();
    return block;
  }

  __device__ void send(Report* reports) const {
    const Report block = of_block();
    if (threadIdx.x == 0) reports[blockIdx.x] = block;
  }
};
