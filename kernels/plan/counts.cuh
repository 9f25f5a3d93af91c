// What the planner's kernels have in common.
#pragma once
#include "common/base.cuh"

constexpr int kTileSize = 64;
constexpr int kMostBands = 3;

// One window's tiles, its entries (or slots of the source plan), and whether some line's columns fail to ascend.
struct Count {
  int tiles, items, unsorted;
};

// Lines that form a row-major grid, to be walked in vertical strips. A side of 0 says that there is none.
struct Grid {
  int side, strip_width;
};

// What the host may want to know of a plan. `repeats` is whether a line lists a column twice.
struct Totals {
  int tiles, pieces, splits, longest, unsorted, repeats;
};

// A slot of a plan, as its transpose sees it.
struct alignas(16) KeySlot {
  int first_position;     // of its window's lines
  int number;             // 64 tile + slot
  u64 masks[kMostBands];  // of the lines in each band that list it
};
