// The tile engine's key pass, over the transposed plan: grad_key += score_grads^T Q and grad_value += weights^T dO.
//
// With SCATTER, over a listed plan, it also adds each tile's query gradients to float32 sums, and there is no query
// pass. Where rows pick whole blocks of keys for many heads, its tiles are full, whereas those of the rows are thin.
#include "tile/query_sums.cuh"
#include "tile/sm90/scatter.cuh"

// The values of this thread's columns, by cell. They are read at once, unless other work needs the registers.
class PerColumn {
  static constexpr bool kReadsAhead = !kMasksCells && !kNeedsPositions && !kScatter;
  const float* values;
  float2 pairs[kCells / 4];

  __device__ float2 read(int pair) const { return *reinterpret_cast<const float2*>(values + column_of(4 * pair)); }

 public:
  __device__ explicit PerColumn(const float* values) : values(values) {
#pragma unroll
    for (int pair = 0; kReadsAhead && pair < kCells / 4; pair++) pairs[pair] = read(pair);
  }

  __device__ float operator[](int cell) const {
    const float2 pair = kReadsAhead ? pairs[cell / 4] : read(cell / 4);
    return cell % 2 ? pair.y : pair.x;
  }
};

struct ColumnTerms {
  const StageMetadata& metadata;

  __device__ PerColumn lse2s() const { return PerColumn(metadata.lse2); }
  __device__ PerColumn deltas() const { return PerColumn(metadata.delta); }
};

#if SCATTER
// Adds score_grads^T K to the sums of this thread's two columns. Those of padding are zeros.
__device__ inline void scatter_tile(const QuerySums& to, const Consumer& consumer, const TileGradients& found,
                                    const int (&rows)[2]) {
  auto& [score_grads] = matrices_of(consumer.pipeline).workspace.transposed;
  consumer.sync();  // every warp is done with the workspace
  stash(score_grads, found.score_grads);
  fence_for_tensor_cores();
  consumer.sync();
  float sums[kSums];
  multiply_transposed(sums, score_grads, consumer.held_lines(0));
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const int head = consumer.task().unit * kColumnPack + own_row(side) % kColumnPack;
    float* const own = to.at(consumer.task().batch, head, rows[side]) + 4 * lane_in_quad();
#pragma unroll
    for (int step = 0; step < to.kSteps; step++) {
      const float* x = sums + 8 * step + 2 * side;
      add_atomically(own + step * to.kStepFloats, {x[0], x[1], x[4], x[5]});
    }
  }
}
#else
__device__ inline void scatter_tile(const QuerySums&, const Consumer&, const TileGradients&, const int (&)[2]) {}
#endif

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    tile_key(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
             const __grid_constant__ TilePlan plan, const __grid_constant__ KeySums key_sums,
             const __grid_constant__ QuerySums query_sums) {
  run_block(problem, grads, plan, [&](Consumer& consumer) {
    float keys[kSums] = {}, values[kSums] = {};
    consumer.for_each_tile([&](const Tile& tile) {
      TileGradients found;
      pin(keys), pin(values);
      found.find(problem, grads, plan, consumer, tile, ColumnTerms{consumer.metadata()}, [&](int half) {
        issue_weighted_half(keys, found.score_grads[half], consumer.streamed_lines(0), half);
        issue_weighted_half(values, found.weights[half], consumer.streamed_lines(1), half);
      });
      const int* const columns = consumer.metadata().columns;
      const int rows[2] = {kScatter ? columns[own_row(0)] : 0, kScatter ? columns[own_row(1)] : 0};
      wait_for_products();
      pin(keys), pin(values);
      consumer.release_stage();
      scatter_tile(query_sums, consumer, found, rows);
      if (kScatter && tile.is_last) consumer.release_held();
    });

    const auto make_row = [&](const Site& site) { return KeyGradientRow(problem, grads, site); };
    if (__any_sync(kWholeWarp, !is_finite(checksum(keys) + checksum(values)))) {
      if (kScatter) redo_rows(plan, consumer, make_row, [&](const KeyGradientRow& row, int) { row.add_to(key_sums); });
      else repair_rows(plan, consumer, make_row);
    } else if (kScatter) {
      const int batch = consumer.task().batch, key_head = consumer.task().unit * kColumnPack / problem.heads_per_key;
      const int lines[2] = {consumer.site(own_row(0)).line, consumer.site(own_row(1)).line};
      add_to_keys<kKeyDim>(key_sums.key, batch, key_head, lines, keys, problem.scale);
      add_to_keys<kValueDim>(key_sums.value, batch, key_head, lines, values, 1);
    } else {
      store_gradient<kKeyDim>(grads.key, keys, problem.scale, plan, consumer);
      store_gradient<kValueDim>(grads.value, values, 1, plan, consumer, kKeyDim);
    }
  });
}
