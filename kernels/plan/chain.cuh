// A prefix sum over the blocks of one launch, by decoupled look-back: each adds up what the earlier ones have posted.
#pragma once
#include "common/base.cuh"

// `posts` starts as zeros, with one for each block and one more. Every thread of the block makes each call.
class Chain {
  volatile int* const posts;  // 0 while unknown, then -1 - the block's own amount, then 1 + the sum through it

  // Places go by the order in which blocks start, so none waits for one that is not running.
  __device__ static int draw_place(int* drawn) {
    __shared__ int place;
    if (threadIdx.x == 0) place = atomicAdd(drawn, 1);
    __syncthreads();
    return place;
  }

  // Blocks that start together post together, so it has far to look. It asks for several warps' worth at once.
  __device__ int look_back() const {
    constexpr int kAtOnce = 8;
    const auto post_of = [&](int earlier) { return earlier >= 0 ? posts[earlier] : 1; };
    for (int sum = 0, earlier = place - 1 - lane_in_warp();;) {
      int seen[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) seen[i] = post_of(earlier - i * kWarpSize);
#pragma unroll
      for (int post : seen) {
        while (post == 0) post = post_of(earlier);
        const u32 summed = __ballot_sync(kWholeWarp, post > 0);
        sum += warp_sum(summed & ((1u << lane_in_warp()) - 1) ? 0 : abs(post) - 1);
        if (summed) return sum;
        earlier -= kWarpSize;
      }
    }
  }

 public:
  const int place;

  __device__ explicit Chain(int* posts) : posts(posts), place(draw_place(posts + gridDim.x)) {}

  __device__ void post(int amount) const {
    if (threadIdx.x == 0) posts[place] = -1 - amount;
  }

  // The sum of the earlier blocks' amounts, once this one has posted its own.
  __device__ int sum_before(int amount) const {
    __shared__ int before;
    if (threadIdx.x < kWarpSize) {
      const int sum = look_back();
      if (threadIdx.x == 0) before = sum, posts[place] = 1 + sum + amount;
    }
    __syncthreads();
    return before;
  }
};
