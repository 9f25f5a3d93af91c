// What both backward passes do with a tile: recompute its weights, and find the gradients of its scores.
#pragma once
#include "tile/cells.cuh"
#include "tile/repair.cuh"

struct TileGradients {
  HalfWeights weights[2];      // after dropout
  HalfWeights score_grads[2];  // still to be multiplied by the scale

  // `terms` gives the lse2s() and deltas() of the cells' queries. In the key pass, all is transposed.
  // `issue(half)` adds that half's products, which are left running.
  template <typename Terms, typename Issue>
  __device__ void find(const Problem& problem, const Gradients& grads, const TilePlan& plan, const Consumer& consumer,
                       const Tile& tile, const Terms& terms, Issue issue) {
    float scores[kCells], products[kCells];  // query . key, and grad_out . value
    // Shared memory is slow to answer while products read it, so the terms are asked for early.
    const auto lse2s = terms.lse2s();
    if (kIsQueryPass) consumer.take_turn();  // this pass gains more from turns at its first products
    begin_products();
    issue_dot_products<kKeyDim>(scores, consumer.held_lines(0), consumer.streamed_lines(0));
    issue_dot_products<kValueDim>(products, consumer.held_lines(1), consumer.streamed_lines(1));
    if (kIsQueryPass) consumer.pass_turn();
    Cells cells(problem, plan, consumer, tile);
    wait_for_products<1>();
    pin(scores);

    cells.add_bias(scores);
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      scores[cell] = fmaf(scores[cell], cell_scale(problem) * kLog2E, -lse2s[cell]);
    pin(scores);
    const auto deltas = terms.deltas();
    cells.hide(scores, -infinity());
    wait_for_products();
    pin(products);
    if (kIsKeyPass) consumer.take_turn();
    if (!kScatter && tile.is_last) consumer.release_held();

    const auto bias_grads = cells.per_entry(grads.bias);
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int cell = half * kHalfCells; cell < (half + 1) * kHalfCells; cell++) {
        const float probability = fast_exp2(scores[cell]);
        scores[cell] = probability * cells.dropout(cell);
        products[cell] = probability * (products[cell] * cells.dropout(cell) - deltas[cell]);
        // An atomic add cannot be repaired, so a hidden NaN must not get that far.
        if (kScatter && !cells.is_visible(cell)) products[cell] = 0;
        if (kIsQueryPass && kHasBias && cells.is_visible(cell)) *bias_grads[cell] = products[cell];
      }
      score_grads[half].pack(products + half * kHalfCells);
      if (kIsKeyPass || kScatter) weights[half].pack(scores + half * kHalfCells);
      if (kIsKeyPass && half == 1) consumer.pass_turn();
      begin_products();
      issue(half);
    }
    commit_products();
  }
};

// Stores a band's gradient rows, or their split starting at `start`.
template <int kDim>
__device__ inline void store_gradient(const View<Element>& to, const float (&sums)[kSums], float factor,
                                      const TilePlan& plan, const Consumer& consumer, int start = 0) {
  if (consumer.is_whole()) return consumer.store_rows<kDim>(to, sums, {factor, factor});
#pragma unroll
  for (int side = 0; side < 2; side++)
    store_sums<kDim>(consumer.own_split(plan, own_row(side)) + start, sums, side, factor);
}
