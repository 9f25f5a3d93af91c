// What a forward saves of each row, and what a backward works out from that.
#pragma once
#include "common/base.cuh"

// Tile kernels fold a row's peak into one multiply-add, which rounds too coarsely for huge scores.
#if HAS_SCORE_MOD
constexpr float kLargestTrustedPeak = 131072;  // a term such as ALiBi's grows so large, and rounds its sum as coarsely
#else
constexpr float kLargestTrustedPeak = 4096;
#endif
__device__ inline bool is_trusted(float peak) { return fabsf(peak) <= kLargestTrustedPeak || peak == -infinity(); }

// A row's log-sum-exp in two terms: added up, a large peak would swallow the other.
struct alignas(8) RowStats {
  float peak, log_total;

  // In base 2, and 0 for a row that sees nothing. A NaN sends the row, and the keys that it lists, to the repair.
  __device__ float lse2() const {
    const float lse = peak + log_total;
    return !is_trusted(peak) ? not_a_number() : lse == -infinity() ? 0 : lse * kLog2E;
  }
};

// What the backward's query pass leaves for its key pass.
struct alignas(16) RowTerms {
  float lse2;   // log-sum-exp in base 2, for tensor cores
  float delta;  // grad_out . out - grad_lse
  RowStats stats;

  __device__ static RowTerms load(const RowTerms* from) {
    const float4 x = __ldg(reinterpret_cast<const float4*>(from));
    return {x.x, x.y, {x.z, x.w}};
  }
};
