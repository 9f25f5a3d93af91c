// The lines that a pass of the gather engine walks: a pattern's rows, or its keys in the key pass.
#pragma once
#include "common/pieces.cuh"
#include "common/runs.cuh"
#include "plan/marks.cuh"

constexpr u32 kSortedLines = 4096;

// A line is read from entries, from runs, or, for a key, from the marks of its 64 keys and then from the rows' runs.
enum Reading { kEntries, kRuns, kMarks };

struct Lines {
  alignas(8) u32 patterns;
  alignas(8) u32 count;  // in each pattern. A segment is pattern * count + line
  const int* offset;     // [pattern, count + 1]
  const int* columns;    // [pattern, slots]
  const i64* order;      // [pattern, slots]: positions in the untransposed pattern, if they are needed
  alignas(8) int slots;
  Runs runs;
  MarkedTiles marked;

  __device__ Reading reading() const { return offset ? kEntries : runs.offset ? kRuns : kMarks; }
  __device__ int window_of(u32 pattern, u32 line) const {
    return pattern * ceil_div(count, kTileSize) + line / kTileSize;
  }

  // A line's entries: their places in `columns`, or their ranks within the line. With marks, 64 for each tile.
  __device__ Piece whole(Reading reading, int segment) const {
    const u32 pattern = segment / count, line = segment % count;
    if (reading == kEntries) return {segment, offset[segment + pattern], offset[segment + pattern + 1], kWhole};
    if (reading == kRuns) return {segment, 0, RowRuns(runs, pattern, line).length(), kWhole};
    return {segment, 0, kTileSize * marked.tiles_before(window_of(pattern, line), marked.words), kWhole};
  }
};

// The limits that planning tries are the shortest piece times the powers of two.
constexpr int kLimits = 31;

// Lines longer than `limit` are cut. It starts as zeros.
struct Cuts {
  int limit, split_count;
  u64 splits_at[kLimits];
};
