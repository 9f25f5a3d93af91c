// The tile engine's key pass, over the transposed plan: grad_key += score_grads^T Q and grad_value += weights^T dO.
#include "tile/sm90/backward.cuh"

// The values of this thread's columns, by cell. They are read at once, unless options need the registers.
class PerColumn {
  static constexpr bool kReadsAhead = !kHasMasks && !kNeedsPositions;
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

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    tile_key(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
             const __grid_constant__ TilePlan plan) {
  run_block(problem, grads, plan, [&](Consumer& consumer) {
    float key_sums[kSums] = {}, value_sums[kSums] = {};
    consumer.for_each_tile([&](const Tile& tile) {
      TileGradients found;
      pin(key_sums), pin(value_sums);
      found.find(problem, grads, plan, consumer, tile, ColumnTerms{consumer.metadata()}, [&](int half) {
        issue_weighted_half(key_sums, found.score_grads[half], consumer.streamed_lines(0), half);
        issue_weighted_half(value_sums, found.weights[half], consumer.streamed_lines(1), half);
      });
      wait_for_products();
      pin(key_sums), pin(value_sums);
      consumer.release_stage();
    });

    if (__any_sync(kWholeWarp, !is_finite(checksum(key_sums) + checksum(value_sums)))) {
      repair_rows(plan, consumer, [&](const Site& site) { return KeyGradientRow(problem, grads, site); });
    } else {
      store_gradient<kKeyDim>(grads.key, key_sums, problem.scale, plan, consumer);
      store_gradient<kValueDim>(grads.value, value_sums, 1, plan, consumer, kKeyDim);
    }
  });
}
