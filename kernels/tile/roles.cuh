// The key pass's tile for wide heads, in two roles that make two products each. The first finds the weights, and hands
// them to the second, which finds the scores' gradients. The same thread of each has the same cells.
#pragma once
#include "tile/scores.cuh"

// A warp meets only the one that has its rows, so the two may skip a tile together.
__device__ inline void meet_other_role() { sync_threads(kFirstRoleBarrier + own_row(0) / 16, 2 * kWarpSize); }

__device__ inline float4& handed_over(const Consumer& consumer, int cell) {
  return consumer.handover().cells[cell / 4][threadIdx.x % kWarpgroupSize];
}

// After the last tile: whether the same thread of each role votes so.
template <int kRole>
__device__ inline bool in_both_roles(const Consumer& consumer, bool vote) {
  meet_other_role();
  handed_over(consumer, 4 * kRole).x = vote;
  meet_other_role();
  return vote && handed_over(consumer, 4 * (1 - kRole)).x;
}

// sums += cells x lines
template <int kSums, typename Lines>
__device__ inline void issue_weighted(float (&sums)[kSums], const float (&cells)[kCells], const Lines& lines) {
  HalfWeights weights[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; half++) weights[half].pack(cells + half * kHalfCells), pin(weights[half].words);
  begin_products();
#pragma unroll
  for (int half = 0; half < kHalves; half++) issue_weighted_half(sums, weights[half], lines, half);
  commit_products();
  wait_for_products();
}

template <int kSums, typename PerCell>
__device__ inline void add_value_gradients(float (&sums)[kSums], const OwnLines& own, CellMods& mods, const Tile& tile,
                                           const PerCell& lse2s) {
  const Consumer& consumer = own.consumer;
  float scores[kCells], slopes[kCells];
  begin_products();
  issue_dot_products(scores, consumer.held_key_like(), consumer.streamed().key_like());
  Cells cells(own, tile);
  const CellBias bias(cells);
  mods.start(tile);
  wait_for_products();
  pin(scores);
  if (tile.is_last) consumer.release_held();

  bias.add_to(scores);
#pragma unroll
  for (float& slope : slopes) slope = 1;
  mods.differentiate(cells, scores, slopes, lse2s);
#pragma unroll
  for (int cell = 0; cell < kCells; cell++)
    scores[cell] = fast_exp2(fmaf(scores[cell], cell_scale(own.problem) * kLog2E, -lse2s[cell]));
  cells.hide(scores, 0);

  meet_other_role();  // which has read the last tile's
#pragma unroll
  for (int cell = 0; cell < kCells; cell += 4) {
    const auto factor = [&](int i) { return scores[cell + i] * slopes[cell + i]; };
    handed_over(consumer, cell) = {factor(0), factor(1), factor(2), factor(3)};
  }
  meet_other_role();
#pragma unroll
  for (int cell = 0; cell < kCells; cell++) scores[cell] *= own.dropout(cell);
  issue_weighted(sums, scores, consumer.streamed().value_like());
}

template <int kSums, typename PerCell>
__device__ inline void add_key_gradients(float (&sums)[kSums], const OwnLines& own, const Tile& tile,
                                         const PerCell& deltas) {
  const Consumer& consumer = own.consumer;
  float products[kCells];
  begin_products();
  issue_dot_products(products, consumer.held_value_like(), consumer.streamed().value_like());
  wait_for_products();
  pin(products);
  if (tile.is_last) consumer.release_held();
#pragma unroll
  for (int cell = 0; cell < kCells; cell++) products[cell] = products[cell] * own.dropout(cell) - deltas[cell];

  meet_other_role(), meet_other_role();
#pragma unroll
  for (int cell = 0; cell < kCells; cell += 4) {
    const float4 factors = handed_over(consumer, cell);
    products[cell] *= factors.x, products[cell + 1] *= factors.y;
    products[cell + 2] *= factors.z, products[cell + 3] *= factors.w;
  }
  issue_weighted(sums, products, consumer.streamed().key_like());
}
