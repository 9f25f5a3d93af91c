// What the planner's kernels have in common.
#pragma once

constexpr int kTileSize = 64;

// One window's tiles, its entries (or slots of the source plan), and whether some line's columns fail to ascend.
struct Count {
  int tiles, items, unsorted;
};
