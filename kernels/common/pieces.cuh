// Long segments (rows of entries, or windows of tiles) are cut into pieces, so that none holds up a launch.
#pragma once
#include "common/base.cuh"

// A range of entries or tiles: a whole segment, or split number `split` among those of all the cut ones.
struct alignas(16) Piece {
  int segment, begin, end, split;
};
constexpr int kWhole = -1;
constexpr int kNoSegment = -1;  // fills up a list whose length the host had to guess

// For each split, the run of splits that its segment was cut into.
struct alignas(8) Siblings {
  int first, count;
};

// None for a segment within the limit. Splits of at least the square root of the length balance their own work against
// the merge's.
__device__ inline int splits_needed(int length, int limit) {
  return length <= limit ? 0 : (length - 1) / max(limit, int(sqrtf(length))) + 1;
}

// Number `i` of a segment's nearly equal splits.
__device__ inline Piece split_of(const Piece& whole, const Siblings& run, int i) {
  const i64 length = whole.end - whole.begin;
  const int begin = whole.begin + length * i / run.count, end = whole.begin + length * (i + 1) / run.count;
  return {whole.segment, begin, end, run.first + i};
}

// Writes them all. Split numbers are also places in both arrays.
__device__ inline void cut(Piece* pieces, Siblings* siblings, const Piece& whole, const Siblings& run) {
  for (int i = 0; i < run.count; i++) pieces[run.first + i] = split_of(whole, run, i), siblings[run.first + i] = run;
}
