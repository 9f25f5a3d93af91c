// What the planner's kernels have in common.
#pragma once
#include "common/base.cuh"

constexpr int kMostBands = 3;

// Flaws: some line's columns fail to ascend; some line lists a column twice.
constexpr int kUnsorted = 1, kRepeats = 2;

// One window's tiles; in a marked plan, how many of those are partial; and in a condensed one, its flaws.
struct Count {
  int tiles, partial, flaws;
};

// Lines that form a row-major grid, to be walked in vertical strips. A side of 0 says that there is none.
struct Grid {
  int side, strip_width;
};

// A slot of a plan, as its transpose sees it.
struct alignas(16) KeySlot {
  int first_position;     // of its window's lines
  int number;             // 64 tile + slot
  u64 masks[kMostBands];  // of the lines in each band that list it
};
