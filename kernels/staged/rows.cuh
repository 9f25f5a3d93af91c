// The rows of a pattern, for all the heads of a call. kLanes threads take each.
//
// Compile with REAL (float or double) and LANES.
#pragma once
#include "common/base.cuh"

using Real = REAL;
constexpr int kLanes = LANES;  // short rows share a warp
static_assert(kLanes >= 1 && kWarpSize % kLanes == 0, "subwarps must fill a warp exactly");
constexpr int kThreads = 128;

struct Rows {
  const int* offset;   // [pattern batch, pattern head, rows + 1]
  const int* columns;  // [pattern batch, pattern head, entries]
  alignas(8) int batches;
  alignas(8) int heads;
  alignas(8) int rows;
  alignas(8) int entries;
  alignas(8) int pattern_batches;
  alignas(8) int pattern_heads;
  double scale;
};

// The calling thread's row. Threads past the last row get an empty one, so that whole warps reach the reductions.
struct Row {
  int batch = 0, head = 0, index = 0;
  int begin = 0, end = 0;        // this lane's first entry, and the end of the row
  i64 first_value = 0;           // where the head starts in a [batch, head, entry] tensor
  const int* columns = nullptr;  // the head's
  i64 id;                        // the row's place in a [batch, head, row] tensor
  bool exists;

  __device__ explicit Row(const Rows& all) {
    id = (i64(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
    exists = id < i64(all.batches) * all.heads * all.rows;
    if (!exists) return;
    const int slice = int(id) / all.rows;
    batch = slice / all.heads, head = slice % all.heads, index = int(id) % all.rows;
    const i64 pattern = batch % all.pattern_batches * all.pattern_heads + head / (all.heads / all.pattern_heads);
    const int* offset = all.offset + pattern * (all.rows + 1) + index;
    begin = offset[0] + threadIdx.x % kLanes, end = offset[1];
    first_value = i64(slice) * all.entries;
    columns = all.columns + pattern * all.entries;
  }
};
