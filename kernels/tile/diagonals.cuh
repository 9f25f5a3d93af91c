// The diagonals of a tile whose lines and columns are consecutive: all along one, a row is as far from its key.
#pragma once
#include "tile/sums.cuh"

constexpr bool kHasDiagonals = kIsMarked && kPack == 1;

// The first of a thread's cells on the diagonal of this one: eight rows up and eight columns back, or itself.
__device__ constexpr int first_on_diagonal(int cell) { return side_of(cell) == 1 && cell >= 4 ? cell - 6 : cell; }

// Adds up each diagonal of a warp's cells, and calls `visit(column, sum)` in one lane, with the column of the stage at
// which it crosses the warp's first row.
template <typename Visit>
__device__ inline void sum_diagonals(const float (&cells)[kCells], Visit visit) {
  constexpr int kGroups = kCells / 4;
  // Quad r collects the diagonals at the columns 8 (n - 1) - r, each lane from its own place in other quads.
  const int quad = lane_in_warp() / 4;
  float sums[ceil_div(kGroups + 2, 4) * 4] = {};
#pragma unroll
  for (int odd = 0; odd < 2; odd++) {
    const int source_row = quad + column_of(odd);
#pragma unroll
    for (int n = 0; n <= kGroups; n++) {
      const float own = (n > 0 ? cells[4 * (n - 1) + odd] : -0.f) + (n < kGroups ? cells[4 * n + 2 + odd] : -0.f);
      const float received = __shfl_sync(kWholeWarp, own, source_row % 8 * 4 + lane_in_quad());
      if (source_row < 8) sums[n] += received;
      else sums[n + 1] += received;
    }
  }
  // Its lanes then add up their shares, and end with every fourth each.
#pragma unroll
  for (int first = 0; first < kGroups + 2; first += 4) {
    float* const x = sums + first;
    trade(x[0], x[1], 1), trade(x[2], x[3], 1);
    x[0] += x[1], x[2] += x[3];
    trade(x[0], x[2], 2);
    visit(8 * (first + lane_in_quad() - 1) - quad, x[0] + x[2]);
  }
}
