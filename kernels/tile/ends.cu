// Before and after a key pass with SCATTER or RELAYS, which does without a query pass. A subwarp takes one row of one
// head.
#include "common/bits.cuh"
#include "common/grid.cuh"
#include "common/rows.cuh"
#include "common/runs.cuh"
#include "tile/query_sums.cuh"

static_assert(kLanes >= 4, "rows come in eights, which must fill whole warps");

struct Rows {
  Runs runs;
  Schedule schedule;  // a unit is a group of heads, as in the sums
  i64 first, count;   // among the rows of all groups
};

struct OwnRow {
  Site site;
  int pattern;
  bool exists;

  __device__ OwnRow(const Rows& all, const QuerySums& sums, int round = 0) {
    const i64 subwarp = (i64(round) * gridDim.x * kThreads + thread_in_grid()) / kLanes;
    const u32 number = all.first + subwarp / QuerySums::kHeads, unit = number / sums.rows;
    exists = number < all.first + all.count, pattern = unit / all.schedule.batch_heads;
    site = all.schedule.site(pattern, unit % all.schedule.batch_heads, min(number % sums.rows, all.runs.rows - 1));
    site.unit = site.unit * QuerySums::kHeads + subwarp % QuerySums::kHeads;
  }
};

// Finds each row's terms, and zeroes its sums.
extern "C" __global__ void __launch_bounds__(kThreads)
    start_rows(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
               const __grid_constant__ Rows rows, const __grid_constant__ QuerySums query_sums) {
  const OwnRow own(rows, query_sums);
  if (!own.exists) return;
  QueryGradientRow(problem, grads, own.site).store_terms();
  query_sums.clear(own.site.batch, own.site.unit, own.site.line, lane_in_subwarp(), kLanes);
}

// Scales and rounds the sums. A tile may have spread a NaN to them, so rows that are not finite are redone.
__device__ inline void finish_row(const Problem& problem, const Gradients& grads, const Rows& rows,
                                  const QuerySums& query_sums, const OwnRow& own) {
  const Site& site = own.site;
  const float* const sums = query_sums.at(site.batch, site.unit, site.line);
  const bool has_sums = query_sums.has_sums(site.batch, site.unit, site.line);
  KeyFragment found;
  float check = 0;
#pragma unroll
  for (int i = 0; i < found.kValues; i += 4) {
    if (!found.has(i / kVector)) continue;
    const float4 read = QuerySums::read(sums, found.start(i / kVector) + i % kVector);  // not waiting for `has_sums`
    const auto [x, y, z, w] = has_sums ? read : float4{};
    found.values[i] = x, found.values[i + 1] = y, found.values[i + 2] = z, found.values[i + 3] = w;
    check += x + y + (z + w);
  }
  if (__all_sync(kWholeWarp, is_finite(check)))
    return found.times(problem.scale).store(grads.query.at(site.batch, site.unit, site.line));

  QueryGradientRow row(problem, grads, site);
  const RowRuns runs(rows.runs, own.pattern, site.line);
#pragma unroll 1
  for (int run = runs.first; __any_sync(kWholeWarp, run < runs.end); run++) {
    const int start = run < runs.end ? rows.runs.starts[run] : 0, stop = run < runs.end ? rows.runs.stops[run] : 0;
#pragma unroll 1
    for (int key = start; __any_sync(kWholeWarp, key < stop); key++)
      row.add<1>({{key < stop ? key : 0, 0, key < stop}});
  }
  row.store();
}

// A warp's rows are all due or none is, so each lane can look at one of its ROUNDS.
extern "C" __global__ void __launch_bounds__(kThreads, 2)
    finish_rows(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
                const __grid_constant__ Rows rows, const __grid_constant__ QuerySums query_sums) {
  const OwnRow seen(rows, query_sums, lane_in_warp() % ROUNDS);
  const bool is_due = seen.exists && !query_sums.is_rounded(seen.site.batch, seen.site.unit, seen.site.line);
#pragma unroll 1
  for (u32 due = __ballot_sync(kWholeWarp, is_due) & lowest_bits(ROUNDS); due; due &= due - 1)
    finish_row(problem, grads, rows, query_sums, OwnRow(rows, query_sums, ROUNDS > 1 ? __ffs(due) - 1 : 0));
}
