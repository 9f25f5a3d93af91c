// What both backward passes do with a tile: recompute its weights, and find the gradients of its scores.
#pragma once
#include "tile_cells.cuh"
#include "tile_repair.cuh"

// Exponentials are slow. This many run beside the second product, and the rest beside the arithmetic after it.
#ifdef EARLY
constexpr int kEarlyCells = EARLY;
#else
constexpr int kEarlyCells = kWidth / 8;
#endif

struct TileGradients {
  u32 weights[kCells / 2];      // after dropout
  u32 score_grads[kCells / 2];  // still to be multiplied by the scale

  // `terms` gives the lse2(cell) and delta(cell) of each cell's query. In the key pass, all is transposed.
  template <typename Terms>
  __device__ TileGradients(const Problem& problem, const Gradients& grads, const Plan& plan, const Consumer& consumer,
                           const Tile& tile, const Terms& terms) {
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
#pragma unroll
    for (int cell = 0; cell < kEarlyCells; cell++) scores[cell] = fast_exp2(scores[cell]);
    wait_for_products();
    pin(products);
    if (!kScatter && tile.is_last) consumer.release_held();

#pragma unroll
    for (int cell = 0; cell < kCells; cell++) {
      if (cell >= kEarlyCells) scores[cell] = fast_exp2(scores[cell]);
      products[cell] = scores[cell] * (products[cell] * cells.dropout(cell) - terms.delta(cell));
      scores[cell] *= cells.dropout(cell);
      if (kIsQueryPass && kHasBias && cells.is_visible(cell)) *cells.per_entry(grads.bias, cell) = products[cell];
    }
    if (kScatter) cells.hide(products, 0);  // an atomic add cannot be repaired, so a hidden NaN must not get that far
    pack_cells(score_grads, products);
    if (kIsKeyPass || kScatter) pack_cells(weights, scores);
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
