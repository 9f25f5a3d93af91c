// What the planner's kernels have in common.
#pragma once
#include "common/base.cuh"

constexpr int kMostBands = 3;

// One window's tiles, and in a marked plan, how many of those are partial.
struct Count {
  int tiles, partial;
};

// The tiles of some windows.
struct Lengths {
  u64 tiles;
  int longest;

  __device__ void add(int window_tiles) { tiles += window_tiles, longest = max(longest, window_tiles); }

  // Every thread calls it, with its own.
  __device__ Lengths of_block() const {
    __shared__ Lengths block;
    if (threadIdx.x == 0) block = {};
    __syncthreads();
    const Lengths warp = {lane_sum<kWarpSize>(tiles), warp_max(longest)};
    if (lane_in_warp() == 0) atomicAdd(&block.tiles, warp.tiles), atomicMax(&block.longest, warp.longest);
    __syncthreads();
    return block;
  }
};

// A window is cut if it is longer than `shortest_piece` and than `most_means` times the mean. Fewer than `busy_windows`
// count as that many, so that a few long ones still fill the GPU. The limit is raised until the splits fit.
struct Cutting {
  i64 shortest_piece, most_means, busy_windows, most_splits;

  __device__ int limit(i64 tiles, i64 windows) const {
    return max(shortest_piece, most_means * tiles / max(windows, busy_windows));
  }
};

// Lines that form a row-major grid, to be walked in vertical strips. A side of 0 says that there is none.
struct Grid {
  int side, strip_width;
};

// A slot of a plan, as its transpose sees it.
struct alignas(16) KeySlot {
  int first_position;     // of its window's lines
  int number;             // 64 tile + slot
  u64 masks[kMostBands];  // of the lines in each band that list it
};
