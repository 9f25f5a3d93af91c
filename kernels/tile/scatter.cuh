// With SCATTER, one pass finds all three gradients: it adds those of the streamed lines to float32 sums, by atomics.
#pragma once
#include "tile/backward.cuh"

#if SCATTER
// Lays a stage's cells out as the left operands of transposed products. True once the whole tile lies there.
__device__ inline bool stash_cells(const Consumer& consumer, const Tile& tile, const TileGradients& found) {
  constexpr int kHalfWords = kHalfCells / 2;
  if (tile.is_first_part()) consumer.sync();  // every warp is done with the last tile's
  const auto write = [&](CellMatrix& to, const HalfWeights(&cells)[kHalves]) {
#pragma unroll
    for (int i = 0; i < kCells / 2; i++) {
      const u32 place = to.place(own_row(i % 2), tile.first_slot / kVector + i / 2) + 4 * lane_in_quad();
      *reinterpret_cast<u32*>(to.bytes + place) = cells[i / kHalfWords].words[i % kHalfWords];
    }
  };
  if (consumer.role == 0) write(consumer.stash().matrices[0], found.score_grads);
  if (kIsQueryPass && consumer.role == kRoles - 1) write(consumer.stash().matrices[kIsQueryPass], found.weights);
  if (!tile.is_last_part()) return false;
  publish_stores();
  consumer.sync();
  return true;
}
#endif

// sums = weights^T x lines
template <int kSums, int kDim>
__device__ inline void multiply_transposed(float (&sums)[kSums], const CellMatrix& weights,
                                           const Matrix<kDim, kTileSize>& lines, int first_channel = 0) {
  begin_products();
  issue_transposed<false>(sums, weights, lines, first_channel);
  commit_products();
  wait_for_products();
  pin(sums);
}

// Atomics are served a cache line at a time, so lanes trade until each instruction covers 32 consecutive floats of a
// row. `x` are a thread's sums from those channels on, and `add(quad, channel, what)` adds to a trading quad's row.
// With four floats to a lane, two quads trade, and their eight lanes cover a row.
template <typename Add>
__device__ inline void add_by_fours(float* x, float factor, Add add) {
  trade(x[0], x[4], 1), trade(x[1], x[5], 1), trade(x[8], x[12], 1), trade(x[9], x[13], 1);
  trade(x[0], x[8], 4), trade(x[1], x[9], 4), trade(x[4], x[12], 4), trade(x[5], x[13], 4);
  const int channel = lane_in_warp() / 4 % 2 * 16 + lane_in_quad() % 2 * 8 + lane_in_quad() / 2 * 4;
#pragma unroll
  for (int i = 0; i < 2; i++, x += 8)
    add(i, channel, float4{x[0] * factor, x[1] * factor, x[4] * factor, x[5] * factor});
}

// Adds factor * sums to kDim channels of the rows `keys`, unless they are -1. Rows are counted from `first_row`.
template <int kDim, int kSums>
__device__ inline void add_to_keys(float* first_row, i64 row_stride, const int (&keys)[2], float (&sums)[kSums],
                                   float factor) {
  constexpr int kTraders = 8 / kAtomicFloats;  // quads
#pragma unroll
  for (int side = 0; side < 2; side++) {
    int rows[kTraders];
#pragma unroll
    for (int i = 0; i < kTraders; i++) rows[i] = __shfl_sync(kWholeWarp, keys[side], 4 * i, 4 * kTraders);
#pragma unroll
    for (int first = 0; first < kDim; first += 32) {
      const auto add = [&](int i, int channel, auto what) {
        if ((kDim % 32 == 0 || first + channel < kDim) && (!kIsKeyPass || rows[i] >= 0))
          add_atomically(first_row + rows[i] * row_stride + channel + first, what);
      };
      if constexpr (kAtomicFloats == 4) add_by_fours(sums + first / 2 + 2 * side, factor, add);
      else spread_rows<32>(sums + first / 2 + 2 * side, [&](int i, int at, float sum) { add(i, at, sum * factor); });
    }
  }
}
