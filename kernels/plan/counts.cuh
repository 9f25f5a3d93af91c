// What the planner's kernels have in common.
#pragma once

constexpr int kTileSize = 64;

// One window's tiles, its entries (or slots of the source plan), and whether some line's columns fail to ascend.
struct Count {
  int tiles, items, unsorted;
};

// Lines that form a row-major grid, to be walked in vertical strips. A side of 0 says that there is none.
struct Grid {
  int side, strip_width;
};
