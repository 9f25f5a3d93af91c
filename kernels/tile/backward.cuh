// What both backward passes do with a tile: recompute its weights, and find the gradients of its scores.
#pragma once
#include "tile/repair.cuh"
#include "tile/scores.cuh"

// Whether a cell whose probability is two to this `exponent` must have its gradient set to zero. An atomic add cannot
// be repaired, so a hidden NaN must not get that far. A function with slopes has seen to that already.
__device__ inline bool must_void(const Cells& cells, int cell, float exponent) {
  if (!kHasScoreMod) return kScatter && !cells.is_visible(cell);
  return !kHasSlopes && kIsBeyondRepair && exponent == -infinity();
}

struct TileGradients {
  HalfWeights weights[kHalves];      // after dropout
  HalfWeights score_grads[kHalves];  // still to be multiplied by the scale

  // `terms` gives the lse2s() and deltas() of the cells' queries. In the key pass, all is transposed.
  // `issue(half)` begins that half's products, which are left running. In the key pass it also passes the turn.
  template <typename Terms, typename Issue>
  __device__ void find(const OwnLines& own, CellMods& mods, const Gradients& grads, const Tile& tile,
                       const Terms& terms, Issue issue) {
    const Consumer& consumer = own.consumer;
    float scores[kCells], products[kCells];  // query . key, and grad_out . value
    // Shared memory is slow to answer while products read it, so the terms are asked for early.
    const auto lse2s = terms.lse2s();
    if (kIsQueryPass) consumer.take_turn();  // this pass gains more from turns at its first products
    begin_products();
    issue_dot_products(scores, consumer.held_key_like(), consumer.streamed().key_like());
    const auto issue_second = [&] {
      issue_dot_products(products, consumer.held_value_like(), consumer.streamed().value_like());
    };
    if (!kHasBias) issue_second();  // or else once the bias has left its registers
    if (kIsQueryPass) consumer.pass_turn();
    Cells cells(own, tile);
    const CellBias bias(cells);
    mods.start(tile);
    wait_for_products<!kHasBias>();
    pin(scores);
    const bool learns_bias = kIsQueryPass && grads.bias.data;
    bias.add_to(scores, learns_bias);
    if (ScoreMod::kOnlyAdds) mods.modify(cells, scores);
    if (kHasBias) pin(scores), begin_products(), issue_second();

    const auto excess = [&](int cell, const auto& deltas) { return products[cell] * own.dropout(cell) - deltas[cell]; };
    if constexpr (kHasSlopes) {  // they have no registers to wait in
      wait_for_products();
      pin(products);
#pragma unroll
      for (int cell = 0; cell < kCells; cell++) products[cell] = excess(cell, terms.deltas());
      mods.differentiate(cells, scores, products, lse2s);
    }

#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      scores[cell] = fmaf(scores[cell], cell_scale(own.problem) * kLog2E, -lse2s[cell]);
    pin(scores);
    const auto deltas = terms.deltas();
    cells.hide(scores, -infinity());
    wait_for_products();
    pin(products);
    if (kIsKeyPass) consumer.take_turn();
    if (!kScatter && tile.is_last) consumer.release_held();

#pragma unroll
    for (int half = 0; half < kHalves; half++) {
#pragma unroll
      for (int cell = half * kHalfCells; cell < (half + 1) * kHalfCells; cell++) {
        const bool is_voided = must_void(cells, cell, scores[cell]);
        const float probability = fast_exp2(scores[cell]);
        scores[cell] = probability * own.dropout(cell);
        products[cell] = is_voided ? 0 : probability * (kHasSlopes ? products[cell] : excess(cell, deltas));
      }
      score_grads[half].pack(products + half * kHalfCells), pin(score_grads[half].words);
      if (kIsKeyPass || kScatter) weights[half].pack(scores + half * kHalfCells), pin(weights[half].words);
      issue(half);
    }
    commit_products();
    if (ScoreMod::kOnlyAdds) mods.learn(cells, products, lse2s);
    if (learns_bias && consumer.role == 0) bias.store_gradients(grads.bias, products);
  }
};

// Stores a consumer's kDim channels of a band's gradient rows, or of their split starting at `start`.
template <int kDim, int kSums>
__device__ inline void store_gradient(const View<Element>& to, const float (&sums)[kSums], float factor,
                                      const TilePlan& plan, const Consumer& consumer, int start = 0) {
  if (consumer.is_whole()) return consumer.store_rows<kDim>(to, sums, {factor, factor});
#pragma unroll
  for (int side = 0; side < 2; side++)
    store_sums<kDim>(consumer.own_split(plan, own_row(side)) + start + consumer.first_channel(kDim), sums, side,
                     factor);
}
