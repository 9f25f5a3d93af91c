// The gather engine: a subwarp walks each line of a pattern, or a split of a long one.
//
// Compile with PASS and MAX_THREADS (per block, which caps the registers).
#include "common/merge.cuh"
#include "gather/walk.cuh"

constexpr int kMaxThreads = MAX_THREADS;
static_assert(kKeyDim <= 576 && kValueDim <= 576, "wider rows do not fit a warp's registers");

template <typename Row>
__device__ inline void run(Row& row, const Problem& problem, const Gradients& grads, const Walk& walk,
                           const Task& task) {
  if constexpr (kReading == kEntries) walk_entries<ColumnReader>(row, walk, task);
  else if constexpr (kReading == kRuns) walk_entries<RunReader>(row, walk, task);
  else walk_marks(row, walk, task);
  row.flush();
  const bool is_split = task.piece.split != kWhole;
  if (task.active && !is_split) row.store();
  if (!__any_sync(kWholeWarp, is_split)) return;

  const auto slot = [&](int split) { return i64(split) * walk.schedule.batch_heads + task.batch_head; };
  const Siblings siblings = is_split ? walk.siblings_of(task.piece.segment, task.piece.split) : Siblings{};
  if (is_split) row.store_split(walk.splits.sums + slot(task.piece.split) * kSplitWidth);
  if (!is_last_split<kLanes>(is_split ? walk.splits.counters + slot(siblings.first) : nullptr, siblings.count)) return;
  const float* first = walk.splits.sums + slot(siblings.first) * kSplitWidth;
  merge_splits(problem, grads, task.site, {first, i64(walk.schedule.batch_heads) * kSplitWidth, siblings.count});
}

#if PASS == FORWARD_PASS
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    gather_forward(const __grid_constant__ Problem problem, const __grid_constant__ Walk walk) {
  const Task task(walk);
  if (!__any_sync(kWholeWarp, task.active)) return;
  OutputRow row(problem, task.site, task.has_entries());
  run(row, problem, Gradients{}, walk, task);
}
#elif PASS == QUERY_PASS
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    gather_query(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
                 const __grid_constant__ Walk walk) {
  const Task task(walk);
  if (!__any_sync(kWholeWarp, task.active)) return;
  QueryGradientRow row(problem, grads, task.site, nullptr, task.has_entries());
  row.learns = true;
  if (task.active) row.store_terms();
  run(row, problem, grads, walk, task);
}
#else
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    gather_key(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
               const __grid_constant__ Walk walk) {
  const Task task(walk);
  if (!__any_sync(kWholeWarp, task.active)) return;
  KeyGradientRow row(problem, grads, task.site, task.has_entries());
  run(row, problem, grads, walk, task);
}
#endif
