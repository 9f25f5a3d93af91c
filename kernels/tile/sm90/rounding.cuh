// With RELAYS, the last window to add to a tile's query sums also rounds them, which spares them a trip to memory.
//
// Each band looks at one of the window's first tiles: along a causal edge, no later window has those. `finish_rows`
// takes whatever is left, and rows that are not finite.
#pragma once
#include "tile/back_end.cuh"

#if RELAYS
// One of a window's tiles, and how far its sums have come after that window.
struct RelayedTile {
  int first_row, squares;
  bool is_complete;

  __device__ RelayedTile(const Problem& problem, const Window& window, int batch, int tile) {
    const TilePlan& plan = window.plan;
    const int place = plan.marked.place_of(window.window, tile), next_key = window.first_line() + kWindowLines;
    const int rows = window.pattern() * (plan.query_sums.rows / kTileSize) + place;
    first_row = place * kTileSize, squares = plan.squares.tile_from(rows, next_key / kTileSize);
    is_complete = squares == plan.squares.tiles_before(rows, plan.squares.words);
    if (kHasMasks && problem.masks.is_causal)
      is_complete |= next_key - (first_row + kTileSize - 1) > problem.masks.reach(batch);
  }
};

// A warp's rows of one head's sums, held as a product's are.
class WarpSums {
  static constexpr int kParcelSums = sums_for(kPanelWidth), kWarpRows = QuerySums::kWarpRows;

  const Parcel* const parcels;
  QuerySums::Progress& progress;
  float values[kBands * kParcelSums];

 public:
  __device__ WarpSums(const QuerySums& all, i64 tile) : parcels(Parcel::of(all, tile)), progress(all.progress[tile]) {
#pragma unroll
    for (int i = 0; i < kBands * kParcelSums; i += 2) {
      const Parcel& parcel = parcels[i / kParcelSums];
      const float2 pair = __ldcg(&parcel.pairs[i % kParcelSums / 4][own_row(side_of(i))][lane_in_quad()]);
      values[i] = pair.x, values[i + 1] = pair.y;
    }
  }

  // To the tile that starts at the site's line, if they are all finite.
  __device__ void round(const View<Element>& to, const Site& site, float scale, int rows) const {
    if (!__all_sync(kWholeWarp, is_finite(checksum(values)))) return;
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int row = site.line + own_row(side);
      store_sums<kKeyDim>(to.at(site.batch, site.unit, row), values, side, scale, row < rows);
    }
    if (lane_in_warp() == 0) progress.is_rounded[own_row(0) / kWarpRows] = true;
    discard();
  }

 private:
  // In each parcel, a lane drops eight channels of four rows: one cache line.
  __device__ void discard() const {
    const int first_row = own_row(0) / kWarpRows * kWarpRows + 4 * lane_in_quad();
#pragma unroll
    for (int band = 0; band < kBands; band++) discard_cache_line(parcels[band].pairs[lane_in_warp() / 4][first_row]);
  }
};

// After the task's last parcels have been sent.
__device__ inline void round_query_sums(const Problem& problem, const Gradients& grads, const TilePlan& plan,
                                        const Consumer& consumer) {
  const Task& task = consumer.task();
  const int number = uniform(task.piece.begin) + consumer.band, heads = consumer.repeats();
  if (number >= uniform(task.piece.end)) return;
  const RelayedTile tile(problem, {plan, task.piece.segment}, task.batch, number);
  if (!uniform(tile.is_complete)) return;

  const QuerySums& all = plan.query_sums;
  const auto tile_of = [&](int head) { return all.tile_of(task.batch, task.unit * heads + head, tile.first_row); };
  u32 delivered = 0;  // a bit for this head, and for each of the next
#pragma unroll 1
  for (int head = 0; head < heads; head++, delivered >>= 1) {
    const u32* const squares = &all.progress[tile_of(min(head + lane_in_warp(), heads - 1))].squares;
    while (delivered % 2 == 0) delivered = __ballot_sync(kWholeWarp, load_acquiring(squares) == tile.squares);
    __syncwarp();
    const Site site = {task.batch, task.unit * heads + head, tile.first_row};
    WarpSums(all, tile_of(head)).round(grads.query, site, problem.scale, plan.runs.rows);
  }
}
#else
__device__ inline void round_query_sums(const Problem&, const Gradients&, const TilePlan&, const Consumer&) {}
#endif
