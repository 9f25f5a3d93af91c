// The gather engine: a subwarp walks each line of a pattern, kUnroll entries at a time.
//
// Lines longer than `limit` are cut into pieces, which come first in the grid so that they cannot hold up its end.
//
// Compile with PASS, MAX_THREADS (per block, which caps the registers) and UNROLL.
#include "common/merge.cuh"
#include "common/runs.cuh"

constexpr int kMaxThreads = MAX_THREADS, kUnroll = UNROLL;
static_assert(kKeyDim <= 512 && kValueDim <= 512, "wider rows do not fit a warp's registers");
constexpr u32 kSortedLines = 4096;

// The pattern, or its transpose in the key pass. With kReadsRuns, the two `Runs` replace the first three arrays.
struct Walk {
  const int* offset;   // [pattern, lines + 1]
  const int* columns;  // [pattern, entries]
  const i64* order;    // [pattern, entries]: positions in the untransposed pattern, if they are needed
  alignas(8) u32 patterns;
  alignas(8) u32 lines;
  alignas(8) int entries;
  alignas(8) int limit;
  const short* by_length;  // may be null: within each kSortedLines segments, their order from long to short
  const Piece* pieces;     // a segment is pattern * lines + line
  alignas(8) u32 piece_count;
  SplitBuffers splits;  // [split, batch-head]
  Schedule schedule;
  Runs runs, untransposed;
};

// A line's entries: their places in `columns`, or with kReadsRuns their ranks within the line.
__device__ inline int2 range_of(const Walk& walk, u32 segment) {
  if (kReadsRuns) return {0, RowRuns(walk.runs, segment / walk.lines, segment % walk.lines).length()};
  const int* offset = walk.offset + segment + segment / walk.lines;
  return {offset[0], offset[1]};
}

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
      if (walk.by_length) item = item / kSortedLines * kSortedLines + walk.by_length[item];
      const int2 range = range_of(walk, item);
      active = range.y - range.x <= walk.limit;
      piece = {int(item), range.x, active ? range.y : range.x, kWhole};
    }
    pattern = piece.segment / walk.lines;
    site = schedule.site(pattern, batch_head, piece.segment % walk.lines);
  }
};

// Both readers are asked for a task's entries a batch at a time, and for a few more, which are not `listed`.
class ColumnReader {
  const Walk& walk;
  const int begin;
  const i64 first;
  const int* const columns;

 public:
  __device__ ColumnReader(const Walk& walk, const Task& task)
      : walk(walk),
        begin(task.piece.begin),
        first(i64(task.pattern) * walk.entries + begin),
        columns(opaque(walk.columns + first)) {}

  __device__ void read(Entry (&batch)[kUnroll], int done, int length) {
#pragma unroll
    for (int i = 0; i < kUnroll; i++) {
      batch[i] = {0, begin + done + i, done + i < length};
      if (batch[i].listed) batch[i].other = __ldg(columns + done + i);
      if (kNeedsPositions && batch[i].listed && walk.order) batch[i].position = walk.order[first + done + i];
    }
  }
};

class RunReader {
  const Walk& walk;
  const Task& task;
  int run, other = 0, stop = 0;
  u32 first_position;

 public:
  __device__ RunReader(const Walk& walk, const Task& task) : walk(walk), task(task) {
    const RowRuns line(walk.runs, task.pattern, task.site.line);
    run = line.run_at(task.piece.begin);
    first_position = line.first_position() + task.piece.begin;
    if (task.piece.begin == task.piece.end) return;
    other = walk.runs.starts[run] + (task.piece.begin - line.rank_of(run)), stop = walk.runs.stops[run];
  }

  __device__ void read(Entry (&batch)[kUnroll], int done, int length) {
    const bool is_one_run = __all_sync(kWholeWarp, min(length - done, kUnroll) <= stop - other);
#pragma unroll
    for (int i = 0; i < kUnroll; i++) batch[i] = {other + i, int(first_position + done + i), done + i < length};
    if (is_one_run) other += kUnroll;
    else cross_runs(batch);
#pragma unroll
    for (int i = 0; i < kUnroll; i++) {
      if (!batch[i].listed) batch[i].other = 0;
      if (kNeedsPositions && PASS == KEY_PASS && batch[i].listed)
        batch[i].position = RowRuns(walk.untransposed, task.pattern, batch[i].other).position(task.site.line);
    }
  }

 private:
  __device__ void cross_runs(Entry (&batch)[kUnroll]) {
#pragma unroll
    for (int i = 0; i < kUnroll; i++) {
      if (batch[i].listed && other == stop)
        run++, other = __ldg(walk.runs.starts + run), stop = __ldg(walk.runs.stops + run);
      batch[i].other = other++;
    }
  }
};

template <typename Row>
__device__ inline void walk_entries(Row& row, const Walk& walk, const Task& task) {
#if READS_RUNS
  RunReader reader(walk, task);
#else
  ColumnReader reader(walk, task);
#endif
  const int length = task.piece.end - task.piece.begin;

  Entry next[kUnroll];
  reader.read(next, 0, length);
  const int longest = __reduce_max_sync(kWholeWarp, length);
#pragma unroll 1
  for (int done = 0; done < longest; done += kUnroll) {
    Entry entries[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; i++) entries[i] = next[i];
    reader.read(next, done + kUnroll, length);  // a batch ahead, so that rows never wait for their indices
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
