// The tile engine's forward: for each tile, scores = Q K^T, an online softmax, and sums += weights V.
#include "tile/repair.cuh"
#include "tile/scores.cuh"

// A peak may lag this far behind the true maximum, which spares most tiles the rescaling. Weights stay below e^5.
constexpr float kPeakSlack = 5;

constexpr int kOwnDim = kValueDim / kShares, kSums = sums_for(kOwnDim);
static_assert(kShares == 1 || kValueDim == kShares * 2 * kSums, "a share of the channels is whole panels");

struct OutputBand {
  float sums[kSums] = {};
  SoftmaxState<float> states[2];  // each thread of a quad totals its own cells

  __device__ void add_tile(const OwnLines& own, const CellMods& mods, Consumer& consumer, const Tile& tile) {
    const float scale = cell_scale(own.problem);
    float scores[kCells];
    begin_products();
    issue_dot_products(scores, consumer.held_key_like(), consumer.streamed().key_like());
    Cells cells(own, tile);
    const CellBias bias(cells);
    wait_for_products();
    pin(scores), pin(sums);
    consumer.release_left_stage();
    if (tile.is_last) consumer.release_held();

    bias.add_to(scores);
    mods.modify(cells, scores);
    cells.hide(scores, -infinity());
    raise_peaks(scores, scale);
    pin(sums);
    consumer.take_turn();
    HalfWeights weights[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; half++) {
#pragma unroll
      for (int cell = half * kHalfCells; cell < (half + 1) * kHalfCells; cell++) {
        const float weight = add_weight(scores[cell], scale, states[side_of(cell)]);
        scores[cell] = own.is_kept(cell) ? weight : 0;
      }
      weights[half].pack(scores + half * kHalfCells), pin(weights[half].words);
      if (half == kHalves - 1) consumer.pass_turn();
      begin_products();
      issue_weighted_half(sums, weights[half], consumer.streamed().value_like(), half, consumer.first_channel(kOwnDim));
    }
    commit_products();
    consumer.leave_stage();
  }

  __device__ void raise_peaks(const float (&scores)[kCells], float scale) {
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int cell = 4; cell < kCells; cell++) highest[cell % 4] = fmaxf(highest[cell % 4], scores[cell]);
    const float peaks[2] = {fmaxf(highest[0], highest[1]) * scale, fmaxf(highest[2], highest[3]) * scale};
    const bool outgrown = peaks[0] > states[0].peak + kPeakSlack || peaks[1] > states[1].peak + kPeakSlack;
    if (!__any_sync(kWholeWarp, outgrown)) return;
    const float shrink[2] = {states[0].raise(lane_max<4>(peaks[0])), states[1].raise(lane_max<4>(peaks[1]))};
#pragma unroll
    for (int i = 0; i < kSums; i++) sums[i] *= shrink[side_of(i)];
  }

  // As `state.weight`, in one multiply-add and an exponential.
  __device__ static float add_weight(float cell, float scale, SoftmaxState<float>& state) {
    const float weight = fast_exp2(fmaf(cell, scale * kLog2E, -fmaxf(state.peak * kLog2E, kLowestFloat)));
    state.total += weight;
    return weight;
  }

  __device__ bool is_sound() const {
    return is_finite(checksum(sums)) && is_trusted(states[0].peak) && is_trusted(states[1].peak);
  }

  __device__ void store(const Problem& problem, const TilePlan& plan, const Consumer& consumer) {
    for (SoftmaxState<float>& state : states) state.total = lane_sum<4>(state.total);
    if (!consumer.is_whole()) return store_split(plan, consumer);
    float factors[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const float shrink = problem.add_sink(states[side], consumer.site(own_row(side)).unit);
      factors[side] = shrink * states[side].normaliser();
    }
    consumer.store_rows<kOwnDim>(problem.out, sums, {factors[0] * problem.gain(), factors[1] * problem.gain()});
    if (kSavesUngained && problem.ungained.data) consumer.store_rows<kOwnDim>(problem.ungained, sums, factors);

    const int side = lane_in_quad() % 2;  // two threads of the quad take a row each
    const SoftmaxState<float> state = {side ? states[1].peak : states[0].peak,
                                       side ? states[1].total : states[0].total};
    const Site site = consumer.site(own_row(side));
    if (site.line >= 0 && consumer.role == 0 && lane_in_quad() < 2)
      *problem.stats.at(site.batch, site.unit, site.line) = {state.peak, logf(state.total)};
  }

  __device__ void store_split(const TilePlan& plan, const Consumer& consumer) const {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float* split = consumer.own_split(plan, own_row(side));
      store_sums<kOwnDim>(split + consumer.first_channel(kOwnDim), sums, side, 1);
      if (consumer.role == 0 && lane_in_quad() == 0)
        split[kValueDim] = states[side].peak, split[kValueDim + 1] = states[side].total;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    tile_forward(const __grid_constant__ Problem problem, const __grid_constant__ TilePlan plan) {
  run_block(problem, Gradients{}, plan, [&](Consumer& consumer) {
    const OwnLines own(problem, plan, consumer);
    const CellMods mods(problem, Gradients{}, consumer);
    OutputBand band;
    consumer.for_each_tile([&](const Tile& tile) { band.add_tile(own, mods, consumer, tile); });
    pin(band.sums);
    if (needs_repair(consumer, band.is_sound()))
      repair_rows(plan, consumer, [&](const Site& site) { return OutputRow(problem, site); });
    else band.store(problem, plan, consumer);
  });
}
