// The gather engine: a subwarp walks each line of a CSR pattern, kUnroll entries at a time.
//
// Lines longer than `limit` are cut into pieces, which come first in the grid so that they cannot hold up its end.
//
// Compile with PASS, MAX_THREADS (per block, which caps the registers) and UNROLL.
#include "common/merge.cuh"

constexpr int kMaxThreads = MAX_THREADS, kUnroll = UNROLL;
static_assert(kKeyDim <= 512 && kValueDim <= 512, "wider rows do not fit a warp's registers");
constexpr u32 kRunLines = 4096;

// The pattern, or its transpose in the key pass.
struct Walk {
  const int* offset;   // [pattern, lines + 1]
  const int* columns;  // [pattern, entries]
  const i64* order;    // [pattern, entries]: positions in the untransposed pattern, if they are needed
  alignas(8) u32 patterns;
  alignas(8) u32 lines;
  alignas(8) int entries;
  alignas(8) int limit;
  const short* by_length;  // may be null: within each run of kRunLines segments, their order from long to short
  const Piece* pieces;     // a segment is pattern * lines + line
  alignas(8) u32 piece_count;
  SplitBuffers splits;  // [split, batch-head]
  Schedule schedule;
};

// The calling subwarp's work. A subwarp with none still runs, on an empty range, to take part in its warp's shuffles.
struct Task {
  Site site;
  u32 pattern, batch_head = 0;
  Piece piece = {0, 0, 0, kWhole};
  bool active = false;

  __device__ explicit Task(const Walk& walk) {
    const Schedule& schedule = walk.schedule;
    const i64 subwarp = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kLanes;
    const i64 piece_subwarps = i64(walk.piece_count) * schedule.batch_heads;
    const u32 segments = walk.patterns * walk.lines;
    u32 item;
    if (subwarp < piece_subwarps) {
      schedule.locate(subwarp, walk.piece_count, item, batch_head);
      piece = walk.pieces[item];
      active = true;
    } else if (subwarp - piece_subwarps < i64(segments) * schedule.batch_heads) {
      schedule.locate(subwarp - piece_subwarps, segments, item, batch_head);
      if (walk.by_length) item = item / kRunLines * kRunLines + walk.by_length[item];
      const int* offset = walk.offset + item + item / walk.lines;
      active = offset[1] - offset[0] <= walk.limit;
      piece = {int(item), offset[0], active ? offset[1] : offset[0], kWhole};
    }
    pattern = piece.segment / walk.lines;
    site = schedule.site(pattern, batch_head, piece.segment % walk.lines);
  }
};

template <typename Row>
__device__ inline void walk_entries(Row& row, const Walk& walk, const Task& task) {
  const i64 first = i64(task.pattern) * walk.entries + task.piece.begin;
  const int* columns = opaque(walk.columns + first);
  const int length = task.piece.end - task.piece.begin;

  Entry next[kUnroll];
  const auto read_entries = [&](int done) {
#pragma unroll
    for (int i = 0; i < kUnroll; i++) {
      next[i] = {0, task.piece.begin + done + i, done + i < length};
      if (next[i].listed) next[i].other = __ldg(columns + done + i);
      if (kNeedsPositions && next[i].listed && walk.order) next[i].position = walk.order[first + done + i];
    }
  };

  read_entries(0);
  const int longest = __reduce_max_sync(kWholeWarp, length);
#pragma unroll 1
  for (int done = 0; done < longest; done += kUnroll) {
    Entry entries[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; i++) entries[i] = next[i];
    read_entries(done + kUnroll);  // a batch ahead, so that rows never wait for their indices
    row.add(entries);
  }
}

template <typename Row>
__device__ inline void run(Row& row, const Problem& problem, const Gradients& grads, const Walk& walk,
                           const Task& task) {
  walk_entries(row, walk, task);
  const bool is_split = task.piece.split != kWhole;
  if (task.active && !is_split) row.store();
  if (!__any_sync(kWholeWarp, is_split)) return;

  const auto slot = [&](int split) { return i64(split) * walk.schedule.batch_heads + task.batch_head; };
  const Siblings siblings = is_split ? walk.splits.siblings[task.piece.split] : Siblings{};
  if (is_split) row.store_split(walk.splits.sums + slot(task.piece.split) * kSplitWidth);
  if (!is_last_split<kLanes>(is_split ? walk.splits.counters + slot(siblings.first) : nullptr, siblings.count)) return;
  const float* first = walk.splits.sums + slot(siblings.first) * kSplitWidth;
  merge_splits(problem, grads, task.site, {first, i64(walk.schedule.batch_heads) * kSplitWidth, siblings.count});
}

#if PASS == FORWARD_PASS
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    gather_forward(const __grid_constant__ Problem problem, const __grid_constant__ Walk walk) {
  const Task task(walk);
  OutputRow row(problem, task.site);
  run(row, problem, Gradients{}, walk, task);
}
#elif PASS == QUERY_PASS
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    gather_query(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
                 const __grid_constant__ Walk walk) {
  const Task task(walk);
  QueryGradientRow row(problem, grads, task.site);
  if (task.active) row.store_terms();
  run(row, problem, grads, walk, task);
}
#else
extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    gather_key(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
               const __grid_constant__ Walk walk) {
  const Task task(walk);
  KeyGradientRow row(problem, grads, task.site);
  run(row, problem, grads, walk, task);
}
#endif
