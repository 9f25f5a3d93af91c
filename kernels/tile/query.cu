// The tile engine's query pass, over the forward's plan: each row's terms, then grad_query += score_grads K.
//
// With SCATTER it also adds each tile's key and value gradients to float32 sums by atomics, and there is no key pass.
// That wins when many heads share a thin pattern, since a band sums over its heads before anything is sent.
#include "tile/row_terms.cuh"
#include "tile/scatter.cuh"

constexpr int kOwnDim = kKeyDim / kShares, kSums = sums_for(kOwnDim);
static_assert(kShares == 1 || kKeyDim == kShares * 2 * kSums, "a share of the channels is whole panels");

#if SCATTER
// Whether a row of the band holds a NaN or Inf, which the transposed products would spread to every key of a tile.
__device__ inline bool is_tainted(const Problem& problem, const Consumer& consumer, const OwnTerms& terms) {
  float sum = 0;
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const auto query = row_in<kKeyDim>(problem.query, consumer.site(own_row(side)));
    sum += dot_in_quad<kKeyDim>(query, query) + terms.delta.sides[side] + terms.lse2.sides[side];
  }
  return consumer.sync_any(!is_finite(sum));
}

// Adds factor * weights^T x lines to the sums of `keys`. Roles take the panels in turn.
template <int kDim>
__device__ inline void scatter_product(const View<float>& to, int head, const int (&keys)[2], const CellMatrix& weights,
                                       const Matrix<kDim, kTileSize>& lines, float factor, const Consumer& consumer) {
  constexpr int kAtOnce = kRoles > 1 ? kPanelWidth : kDim;
#pragma unroll 1
  for (int first = consumer.first_channel(kAtOnce); first < kDim; first += kRoles * kAtOnce) {
    float sums[sums_for(kAtOnce)];
    multiply_transposed(sums, weights, lines, first);
    add_to_keys<kAtOnce>(to.at(consumer.task().batch, head) + first, to.row_stride, keys, sums, factor);
  }
}

__device__ inline void scatter_tile(const Problem& problem, const KeySums& to, const Consumer& consumer,
                                    const Tile& tile, const TileGradients& found, const int (&keys)[2]) {
  if (!stash_cells(consumer, tile, found)) return;
  const auto& [score_grads, weights] = consumer.stash().matrices;
  const int head = consumer.task().unit * kPack / problem.heads_per_key;
  scatter_product(to.key, head, keys, score_grads, consumer.held_key_like(), problem.scale, consumer);
  if (kRoles == 1) consumer.sync();  // keeps the compiler from holding both products at once
  scatter_product(to.value, head, keys, weights, consumer.held_value_like(), 1, consumer);
}
#else
__device__ inline bool is_tainted(const Problem&, const Consumer&, const OwnTerms&) { return false; }
__device__ inline void scatter_tile(const Problem&, const KeySums&, const Consumer&, const Tile&, const TileGradients&,
                                    const int (&)[2]) {}
#endif

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    tile_query(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
               const __grid_constant__ TilePlan plan, const __grid_constant__ KeySums key_sums) {
  run_block(problem, grads, plan, [&](Consumer& consumer) {
    const OwnTerms terms(problem, grads, consumer);
    const bool skipped = kScatter && uniform(is_tainted(problem, consumer, terms));
    const OwnLines own(problem, plan, consumer);
    CellMods mods(problem, grads, consumer);
    float sums[kSums] = {};
    consumer.for_each_tile([&](const Tile& tile) {
      if (skipped) return consumer.skip(tile);
      TileGradients found;
      pin(sums);
      found.find(own, mods, grads, tile, terms, [&](int half) {
        begin_products();
        issue_weighted_half(sums, found.score_grads[half], consumer.streamed().key_like(), half,
                            consumer.first_channel(kOwnDim));
      });
      const int* const columns = consumer.metadata().columns;
      const int keys[2] = {kScatter ? columns[own_row(0)] : 0, kScatter ? columns[own_row(1)] : 0};
      wait_for_products();
      pin(sums);
      consumer.release_stage();
      scatter_tile(problem, key_sums, consumer, tile, found, keys);
      if (kScatter && tile.is_last) consumer.release_held();
    });
    mods.flush();

    if (needs_repair(consumer, !skipped && is_finite(checksum(sums)))) {
      repair_rows(plan, consumer, [&](const Site& site) {
        QueryGradientRow row(problem, grads, site, skipped ? &key_sums : nullptr);
        row.learns = skipped || isnan(row.stats.lse2());
        return row;
      });
    } else {
      store_gradient<kOwnDim>(grads.query, sums, problem.scale, plan, consumer);
    }
  });
}
