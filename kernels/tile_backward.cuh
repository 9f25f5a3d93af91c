// What both backward passes do with a tile: recompute its weights, and find the gradients of its scores.
#pragma once
#include "tile_cells.cuh"
#include "tile_repair.cuh"

struct TileGradients {
  StepWeights weights[kSteps];      // after dropout
  StepWeights score_grads[kSteps];  // still to be multiplied by the scale

  // `terms` gives the lse2(cell) and delta(cell) of each cell's query. In the key pass, all is transposed.
  // `issue(step)` adds that step's products, which are left running.
  template <typename Terms, typename Issue>
  __device__ void find(const Problem& problem, const Gradients& grads, const Plan& plan, const Consumer& consumer,
                       const Tile& tile, const Terms& terms, Issue issue) {
    float scores[kCells], products[kCells];  // query . key, and grad_out . value
    begin_products();
    issue_dot_products<kKeyDim>(scores, consumer.held_lines(0), consumer.streamed_lines(0));
    issue_dot_products<kValueDim>(products, consumer.held_lines(1), consumer.streamed_lines(1));
    Cells cells(problem, plan, consumer, tile);
    wait_for_products<1>();
    pin(scores);

    cells.add_bias(scores);
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) scores[cell] = fmaf(scores[cell], cell_scale(problem) * kLog2E, -terms.lse2(cell));
    cells.hide(scores, -infinity());
    wait_for_products();
    pin(products);
    if (!kScatter && tile.is_last) consumer.release_held();

#pragma unroll
    for (int step = 0; step < kSteps; step++) {
#pragma unroll
      for (int cell = step * kStepCells; cell < (step + 1) * kStepCells; cell++) {
        const float probability = fast_exp2(scores[cell]);
        scores[cell] = probability * cells.dropout(cell);
        products[cell] = probability * (products[cell] * cells.dropout(cell) - terms.delta(cell));
        // An atomic add cannot be repaired, so a hidden NaN must not get that far.
        if (kScatter && !cells.is_visible(cell)) products[cell] = 0;
        if (kIsQueryPass && kHasBias && cells.is_visible(cell)) *cells.per_entry(grads.bias, cell) = products[cell];
      }
      score_grads[step].pack(products + step * kStepCells);
      if (kIsKeyPass || kScatter) weights[step].pack(scores + step * kStepCells);
      if ((step + 1) % CHUNK) continue;
      begin_products();
#pragma unroll
      for (int s = step + 1 - CHUNK; s <= step; s++)
      issue(s);
    }
    commit_products();
  }
};

// Stores a band's gradient rows, or their part starting at `start`.
template <int kDim>
__device__ inline void store_gradient(const View<Element>& to, const float (&sums)[kSums], float factor, const Plan& plan,
                                      const Consumer& consumer, int start = 0) {
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const Site site = consumer.site(own_row(side));
    const bool exists = site.line >= 0;
    if (consumer.is_whole()) store_row<kDim>(to.at(site.batch, site.unit, site.line), sums, side, factor, exists);
    else store_row<kDim>(consumer.own_part(plan, own_row(side)) + start, sums, side, factor, exists);
  }
}
