// How the cells of a condensed plan lead to their entries, for a bias. engines/fused/tile/plan.py has the format.
#pragma once
#include "common/bits.cuh"

constexpr int kWordKeys = 32, kThinEntries = 128;

// The entries that a column of a transposed tile has among kWordKeys lines, and the position of the first.
struct alignas(8) ColumnWord {
  u32 bits, first;

  __device__ u32 position_at(u32 line) const { return first + __popc(bits & ~(~0u << line % kWordKeys)); }
};

// The entries of a tile of 64 lines, if it has few. If not, all its positions are kThick, and all its starts too.
struct ThinTile {
  static constexpr int kSpare = -1, kThick = -2;

  int positions[kThinEntries];      // line by line
  unsigned char starts[kTileSize];  // of each line's
};

struct Positions {
  const u32* first;
  const int* entries;
  const ColumnWord* by_column;
  ThinTile* thin;

  // Of a listed cell, which has `rank` others before it in its line of the tile.
  __device__ int of_cell(i64 tile, int height, int line, int slot, int rank) const {
    if (by_column) return by_column[(tile * height + line) / kWordKeys * kTileSize + slot].position_at(line);
    const u32 number = first[tile * height + line] + rank;
    return entries ? entries[number] : number;
  }
};
