// The tile engine's query pass, over the forward's plan: each row's terms, then grad_query += score_grads K.
//
// With SCATTER it also adds each tile's key and value gradients to float32 sums by atomics, and there is no key pass.
// That wins when many heads share a thin pattern, since a band sums over its heads before anything is sent.
#include "tile/sm90/scatter.cuh"

// The dot product of one row of two matrices, in every thread of the quad.
__device__ inline float dot_rows(const Lines& a, const Lines& b, int row) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kWidth / kVector; first += 4) {
    const int place = Lines::place(row, first + lane_in_quad());
    Packed<kVector> left, right;
    left.vectors[0] = *reinterpret_cast<const uint4*>(a.bytes + place);
    right.vectors[0] = *reinterpret_cast<const uint4*>(b.bytes + place);
#pragma unroll
    for (int i = 0; i < kVector; i++) sum = fmaf(left[i], right[i], sum);
  }
  return lane_sum<4>(sum);
}

// The values of this thread's two rows, by cell.
struct PerRow {
  float sides[2];

  __device__ float operator[](int cell) const { return sides[side_of(cell)]; }
};

struct OwnTerms {
  PerRow lse2, delta;

  // The stream starts with each band's outputs.
  __device__ OwnTerms(const Problem& problem, const Gradients& grads, Consumer& consumer) {
#pragma unroll 1
    for (int band = 0; band < kBands; band++) {
      consumer.wait_for_stage();
      if (band == consumer.band) find(problem, grads, consumer, 0), find(problem, grads, consumer, 1);
      consumer.release_stage();
    }
  }

  __device__ void find(const Problem& problem, const Gradients& grads, const Consumer& consumer, int side) {
    const int row = own_row(side);
    const Site site = consumer.site(row);
    const RowStats stats = {consumer.metadata().stats[0][row], consumer.metadata().stats[1][row]};
    lse2.sides[side] = stats.lse2();
    delta.sides[side] = dot_rows(consumer.held_lines(1), consumer.streamed_lines(0), row) * problem.missing_gain();
    if (site.line < 0) return;
    if (grads.lse.data) delta.sides[side] -= *grads.lse.at(site.batch, site.unit, site.line);
    if (!kScatter && lane_in_quad() == 0)
      *grads.terms.at(site.batch, site.unit, site.line) = {lse2.sides[side], delta.sides[side], stats};
  }

  __device__ PerRow lse2s() const { return lse2; }
  __device__ PerRow deltas() const { return delta; }
};

#if SCATTER
// Whether a row of the band holds a NaN or Inf, which the transposed products would spread to every key of a tile.
__device__ inline bool is_tainted(const Consumer& consumer, const OwnTerms& terms) {
  float sum = 0;
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const Lines& queries = consumer.held_lines(0);
    sum += dot_rows(queries, queries, own_row(side)) + terms.delta.sides[side];
    if (terms.lse2.sides[side] != -infinity()) sum += terms.lse2.sides[side];
  }
  return consumer.sync_any(!is_finite(sum));
}

__device__ inline void scatter_tile(const Problem& problem, const KeySums& to, const Consumer& consumer,
                                    const TileGradients& found, const int (&keys)[2]) {
  auto& [score_grads, weights] = matrices_of(consumer.pipeline).workspace.transposed;
  consumer.sync();  // every warp is done with the workspace
  stash(score_grads, found.score_grads), stash(weights, found.weights);
  fence_for_tensor_cores();
  consumer.sync();
  const int batch = consumer.task().batch, key_head = consumer.task().unit * kPack / problem.heads_per_key;
  float sums[kSums];
  multiply_transposed(sums, score_grads, consumer.held_lines(0));
  add_to_keys<kKeyDim>(to.key, batch, key_head, keys, sums, problem.scale);
  consumer.sync();  // and this keeps the compiler from holding both products at once
  multiply_transposed(sums, weights, consumer.held_lines(1));
  add_to_keys<kValueDim>(to.value, batch, key_head, keys, sums, 1);
}
#else
__device__ inline bool is_tainted(const Consumer&, const OwnTerms&) { return false; }
__device__ inline void scatter_tile(const Problem&, const KeySums&, const Consumer&, const TileGradients&,
                                    const int (&)[2]) {}
#endif

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    tile_query(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
               const __grid_constant__ TilePlan plan, const __grid_constant__ KeySums key_sums) {
  run_block(problem, grads, plan, [&](Consumer& consumer) {
    const OwnTerms terms(problem, grads, consumer);
    const bool tainted = uniform(is_tainted(consumer, terms));
    float sums[kSums] = {};
    consumer.for_each_tile([&](const Tile& tile) {
      if (kScatter && tainted) return consumer.skip(tile);
      TileGradients found;
      pin(sums);
      found.find(problem, grads, plan, consumer, tile, terms, [&](int half) {
        issue_weighted_half(sums, found.score_grads[half], consumer.streamed_lines(0), half);
      });
      const int keys[2] = {consumer.metadata().columns[own_row(0)], consumer.metadata().columns[own_row(1)]};
      wait_for_products();
      pin(sums);
      consumer.release_stage();
      scatter_tile(problem, key_sums, consumer, found, keys);
      if (kScatter && tile.is_last) consumer.release_held();
    });

    if (__any_sync(kWholeWarp, (kScatter && tainted) || !is_finite(checksum(sums)))) {
      const KeySums* unsent = kScatter && tainted ? &key_sums : nullptr;
      repair_rows(plan, consumer, [&](const Site& site) { return QueryGradientRow(problem, grads, site, unsent); });
    } else {
      store_gradient<kKeyDim>(grads.query, sums, problem.scale, plan, consumer);
    }
  });
}
