// How a subwarp of the gather engine finds its line, and reads that line's entries kUnroll at a time.
//
// Compile with UNROLL and READING.
#pragma once
#include "common/rows.cuh"
#include "gather/lines.cuh"

constexpr int kUnroll = UNROLL;
constexpr Reading kReading = READING;
constexpr u32 kTogether = BY_TENSOR_CORES ? kWarpSize / kLanes : 1;  // consecutive subwarps that have one batch-head

// Either every line is cut into `parts`, or those that `cuts` says, or those longer than `limit`, or none.
struct Walk {
  Lines lines;
  Runs untransposed;
  alignas(8) u32 parts;
  alignas(8) int limit;  // only for one pattern of entries
  const Cuts* cuts;
  const Piece* pieces;
  alignas(8) u32 most_splits;
  Divisor split_groups, line_groups;  // of kTogether, for each batch-head. There may be none
  const short* by_length;             // may be null: within each kSortedLines segments, their order
  SplitBuffers splits;                // [split, batch-head]
  Schedule schedule;

  // A limit needs no plan. Split `s` is kept for the line that holds entry `s * limit / 2`, which leaves each enough.
  __device__ bool has_limit() const { return kReading == kEntries && limit; }
  __device__ int segment_with(u32 split) const { return segment_of(lines.offset, lines.count, split * limit / 2); }

  __device__ Siblings siblings_of(int segment, u32 split) const {
    if (has_limit()) {
      const Piece whole = lines.whole(kReading, segment);
      return {ceil_div(whole.begin, limit / 2), splits_needed(whole.end - whole.begin, limit)};
    }
    return parts ? Siblings{int(split / parts * parts), int(parts)} : splits.siblings[split];
  }
};

// The calling subwarp's work. Splits come first in the grid, so that they cannot hold up its end. A subwarp with no
// work still runs, on an empty range, to take part in its warp's shuffles.
struct Task {
  Site site;
  u32 pattern, batch_head = 0;
  Piece piece = {0, 0, 0, kWhole};
  bool active = false;

  __device__ explicit Task(const Walk& walk) {
    const Schedule& schedule = walk.schedule;
    const i64 group = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / (kLanes * kTogether);
    const u32 segments = walk.lines.patterns * walk.lines.count;
    const i64 split_groups = i64(walk.split_groups.value) * schedule.batch_heads;
    u32 item;
    const auto locate = [&](u32 task, const Divisor& groups, u32 items) {
      schedule.locate(task, groups, item, batch_head);
      item = item * kTogether + threadIdx.x / kLanes % kTogether;
      return kTogether == 1 || item < items;
    };
    if (group < split_groups) {
      if (locate(group, walk.split_groups, walk.most_splits)) take_split(walk, item);
    } else if (group - split_groups < i64(walk.line_groups.value) * schedule.batch_heads) {
      if (locate(group - split_groups, walk.line_groups, segments))
        take_line(walk, walk.by_length ? item / kSortedLines * kSortedLines + walk.by_length[item] : item);
    }
    pattern = piece.segment / walk.lines.count;
    site = schedule.site(pattern, batch_head, piece.segment % walk.lines.count);
  }

  // Whether its line may have any. Another split may, if this one is empty.
  __device__ bool has_entries() const { return piece.split != kWhole || piece.begin < piece.end; }

  __device__ void take_split(const Walk& walk, u32 split) {
    if (walk.parts || walk.has_limit()) {
      const int segment = walk.parts ? split / walk.parts : walk.segment_with(split);
      const Siblings siblings = walk.siblings_of(segment, split);
      active = split - siblings.first < siblings.count;
      if (active) piece = split_of(walk.lines.whole(kReading, segment), siblings, split - siblings.first);
    } else if ((active = split < __ldg(&walk.cuts->split_count))) piece = walk.pieces[split];
  }

  __device__ void take_line(const Walk& walk, u32 segment) {
    piece = walk.lines.whole(kReading, segment);
    const int limit = walk.cuts ? __ldg(&walk.cuts->limit) : walk.limit;
    active = !limit || piece.end - piece.begin <= limit;
    if (!active) piece.end = piece.begin;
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
        first(i64(task.pattern) * walk.lines.slots + begin),
        columns(opaque(walk.lines.columns + first)) {}

  __device__ void read(Entry (&batch)[kUnroll], int done, int length) {
#pragma unroll
    for (int i = 0; i < kUnroll; i++) {
      batch[i] = {0, begin + done + i, done + i < length};
      if (batch[i].listed) batch[i].other = __ldg(columns + done + i);
      if (kNeedsPositions && batch[i].listed && walk.lines.order)
        batch[i].position = walk.lines.order[first + done + i];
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
    const RowRuns line(walk.lines.runs, task.pattern, task.site.line);
    run = line.run_at(task.piece.begin);
    first_position = line.first_position() + task.piece.begin;
    if (task.piece.begin == task.piece.end) return;
    other = walk.lines.runs.starts[run] + (task.piece.begin - line.rank_of(run)), stop = walk.lines.runs.stops[run];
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
        run++, other = __ldg(walk.lines.runs.starts + run), stop = __ldg(walk.lines.runs.stops + run);
      batch[i].other = other++;
    }
  }
};

template <typename Reader, typename Row>
__device__ inline void walk_entries(Row& row, const Walk& walk, const Task& task) {
  Reader reader(walk, task);
  const int length = task.piece.end - task.piece.begin;

  Entry next[kUnroll];
  reader.read(next, 0, length);
  const int longest = warp_max(length);
#pragma unroll 1
  for (int done = 0; done < longest; done += kUnroll) {
    Entry entries[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; i++) entries[i] = next[i];
    reader.read(next, done + kUnroll, length);  // a batch ahead, so that rows never wait for their indices
    row.add(entries);
  }
}

// Which of the 64 rows at a marked place list the task's key. The subwarp's lanes share them out.
__device__ inline u64 rows_listing(const Walk& walk, const Task& task, int place, bool must_look) {
  u32 halves[2] = {0, 0};
  for (int slot = lane_in_subwarp(); must_look && slot < kTileSize; slot += kLanes) {
    const u32 bit = u32(RowRuns(walk.untransposed, task.pattern, place * kTileSize + slot).lists(task.site.line));
    halves[0] |= slot < 32 ? bit << slot : 0, halves[1] |= slot < 32 ? 0 : bit << (slot - 32);
  }
  return lane_sum<kLanes>(halves[0]) | u64(lane_sum<kLanes>(halves[1])) << 32;
}

// For runs that were never transposed, since that takes memory which only their values can tell.
template <typename Row>
__device__ inline void walk_marks(Row& row, const Walk& walk, const Task& task) {
  const MarkedTiles& marked = walk.lines.marked;
  const int window = walk.lines.window_of(task.pattern, task.site.line);
  const int first = task.piece.begin / kTileSize, end = task.piece.end / kTileSize;
  int place = 0;
#pragma unroll 1
  for (int tile = first; __any_sync(kWholeWarp, tile < end); tile++) {
    if (tile < end) place = tile == first ? marked.place_of(window, tile) : marked.place_of(window, tile, place);
    const bool is_full = tile < end && marked.is_full(window, place);
    u64 rows = rows_listing(walk, task, place, tile < end && !is_full) | (is_full ? ~0ull : 0);
#pragma unroll 1
    while (__any_sync(kWholeWarp, rows != 0)) {
      Entry entries[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; i++, rows &= rows - 1) {
        entries[i] = {rows ? place * kTileSize + __ffsll(rows) - 1 : 0, 0, rows != 0};
        if (kNeedsPositions && rows)
          entries[i].position = RowRuns(walk.untransposed, task.pattern, entries[i].other).position(task.site.line);
      }
      row.add(entries);
    }
  }
}
