// With SCATTER, one pass finds all three gradients: it adds those of the streamed lines to float32 sums, by atomics.
#pragma once
#include "tile/sm90/backward.cuh"

// Lays a tile's cells out as the left operand of a transposed product.
__device__ inline void stash(Matrix<kTileSize>& to, const HalfWeights (&cells)[2]) {
#pragma unroll
  for (int i = 0; i < kCells / 2; i++)
    *reinterpret_cast<u32*>(to.bytes + to.place(own_row(i % 2), i / 2) + 4 * lane_in_quad()) =
        cells[i / 8].words[i % 8];
}

// sums = weights^T x lines
__device__ inline void multiply_transposed(float (&sums)[kSums], const Matrix<kTileSize>& weights, const Lines& lines) {
  begin_products();
  issue_transposed_sum(sums, weights, lines);
  wait_for_products();
  pin(sums);
}

// Lanes `distance` apart trade: the lower one's `second` for the higher one's `first`.
__device__ inline void trade(float& first, float& second, int distance) {
  const bool higher = threadIdx.x & distance;
  const float received = __shfl_xor_sync(kWholeWarp, higher ? first : second, distance);
  first = higher ? received : first;
  second = higher ? second : received;
}

// Adds factor * sums to the rows `keys` of one head, unless they are -1. Atomics are served a cache line at a time, so
// two quads trade until, in each instruction, their eight lanes cover 32 consecutive floats of one row.
template <int kDim>
__device__ inline void add_to_keys(const View<float>& to, int batch, int head, const int (&keys)[2],
                                   float (&sums)[kSums], float factor) {
  float* const first_row = to.at(batch, head);
  const int own_start = lane_in_warp() / 4 % 2 * 16 + lane_in_quad() % 2 * 8 + lane_in_quad() / 2 * 4;
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const int rows[2] = {__shfl_sync(kWholeWarp, keys[side], 0, 8), __shfl_sync(kWholeWarp, keys[side], 4, 8)};
#pragma unroll
    for (int first = 0; first < kDim; first += 32) {
      float* x = sums + first / 2 + 2 * side;
      trade(x[0], x[4], 1), trade(x[1], x[5], 1), trade(x[8], x[12], 1), trade(x[9], x[13], 1);
      trade(x[0], x[8], 4), trade(x[1], x[9], 4), trade(x[4], x[12], 4), trade(x[5], x[13], 4);
      const int start = first + own_start;
#pragma unroll
      for (int i = 0; i < 2; i++, x += 8) {
        const float4 scaled = {x[0] * factor, x[1] * factor, x[4] * factor, x[5] * factor};
        if (start < kDim && (!kIsKeyPass || rows[i] >= 0))
          add_atomically(first_row + rows[i] * to.row_stride + start, scaled);
      }
    }
  }
}
