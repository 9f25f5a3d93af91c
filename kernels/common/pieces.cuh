// Long segments (rows of entries, or windows of tiles) are cut into pieces, so that none holds up a launch.
#pragma once
#include "common/base.cuh"

// A range of entries or tiles: a whole segment, or split number `split` among those of all the cut ones.
struct alignas(16) Piece {
  int segment, begin, end, split;
};
constexpr int kWhole = -1;

// For each split, the run of splits that its segment was cut into.
struct alignas(8) Siblings {
  int first, count;
};

// Pieces of at least the square root of the length balance their own work against the merge's.
__device__ inline int piece_count(int length, int limit) {
  return length <= limit ? 1 : (length - 1) / max(limit, int(sqrtf(length))) + 1;
}

// Writes a segment's nearly equal pieces. Split numbers are also places in both arrays.
__device__ inline void cut(Piece* pieces, Siblings* siblings, const Piece& whole, const Siblings& run) {
  const i64 length = whole.end - whole.begin;
  for (int i = 0; i < run.count; i++) {
    const int begin = whole.begin + length * i / run.count, end = whole.begin + length * (i + 1) / run.count;
    pieces[run.first + i] = {whole.segment, begin, end, run.first + i};
    siblings[run.first + i] = run;
  }
}
