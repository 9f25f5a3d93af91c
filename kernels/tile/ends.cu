// Before and after a key pass with SCATTER, which does without a query pass. A subwarp takes one row of one head.
#include "common/rows.cuh"
#include "common/runs.cuh"
#include "tile/query_sums.cuh"

constexpr int kThreads = 256;
static_assert(kLanes * QuerySums::kHeads >= kWarpSize, "a warp's subwarps share one row of the pattern");

struct Rows {
  Runs runs;
  Schedule schedule;  // a unit is a group of heads, as in the sums
  i64 count;          // of the rows of all groups
};

struct OwnRow {
  Site site;
  int pattern;
  bool exists;

  __device__ explicit OwnRow(const Rows& all) {
    const i64 subwarp = (i64(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
    const u32 number = subwarp / QuerySums::kHeads, unit = number / all.runs.rows;
    exists = number < all.count, pattern = unit / all.schedule.batch_heads;
    site = all.schedule.site(pattern, unit % all.schedule.batch_heads, number % all.runs.rows);
    site.unit = site.unit * QuerySums::kHeads + subwarp % QuerySums::kHeads;
  }
};

// Finds each row's terms, and zeroes its sums.
extern "C" __global__ void __launch_bounds__(kThreads)
    start_rows(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
               const __grid_constant__ Rows rows, const __grid_constant__ QuerySums query_sums) {
  const OwnRow own(rows);
  if (!own.exists) return;
  QueryGradientRow(problem, grads, own.site).store_terms();
  float* const sums = query_sums.at(own.site.batch, own.site.unit, own.site.line);
  for (int i = lane_in_subwarp(); i < 4 * QuerySums::kSteps; i += kLanes) QuerySums::clear(sums, i);
}

// Scales and rounds the sums. A tile may have spread a NaN to them, so rows that are not finite are redone.
extern "C" __global__ void __launch_bounds__(kThreads)
    finish_rows(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
                const __grid_constant__ Rows rows, const __grid_constant__ QuerySums query_sums) {
  const OwnRow own(rows);
  if (!own.exists) return;
  const Site& site = own.site;
  const float* const sums = query_sums.at(site.batch, site.unit, site.line);
  KeyFragment found;
  float check = 0;
#pragma unroll
  for (int i = 0; i < found.kValues; i += 2) {
    if (!found.has(i / kVector)) continue;
    const int channel = found.start(i / kVector) + i % kVector;
    const float2 pair = QuerySums::read_pair(sums, channel);
    found.values[i] = pair.x, found.values[i + 1] = pair.y, check += pair.x + pair.y;
  }
  if (__all_sync(kWholeWarp, is_finite(check)))
    return found.times(problem.scale).store(grads.query.at(site.batch, site.unit, site.line));

  QueryGradientRow row(problem, grads, site);
  RowRuns(rows.runs, own.pattern, site.line).for_each_run(0, rows.runs.keys, [&](int start, int stop) {
#pragma unroll 1
    for (int key = start; key < stop; key++) row.add<1>({{key, 0, true}});
  });
  row.store();
}
