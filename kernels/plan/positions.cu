// Fills in a condensed plan's `Positions`.
#include "common/grid.cuh"
#include "common/scan.cuh"
#include "plan/positions.cuh"

struct PlanBits {
  const int* first_tiles;  // [windows + 1]
  const int* columns;
  const u64* bits;
  i64 tiles;
  alignas(8) int windows;
  alignas(8) int windows_per_pattern;
  alignas(8) int height;
};

// A pattern whose rows ascend.
struct SortedRows {
  const int* offset;   // [pattern, rows + 1]
  const int* columns;  // [pattern, entries]
  i64 rows, entries;

  // Where the row's entries from `key` on begin.
  __device__ u32 position(int pattern, int row, int key) const {
    const int* range = offset + pattern * (rows + 1) + row;
    return range[0] + count_below(columns + pattern * entries + range[0], range[1] - range[0], key);
  }
};

// For a transposed plan that keeps the order of the keys. A warp takes kWordKeys lines of a tile.
extern "C" __global__ void __launch_bounds__(kThreads)
    find_column_words(const __grid_constant__ PlanBits plan, const __grid_constant__ SortedRows rows,
                      ColumnWord* words) {
  const i64 first_word = warp_in_grid() * kWordKeys, tile = first_word / plan.height;
  if (tile >= plan.tiles) return;
  const int window = segment_of(plan.first_tiles, plan.windows, tile), pattern = window / plan.windows_per_pattern;
  const int first_key = window % plan.windows_per_pattern * plan.height + first_word % plan.height;
  for (int first = 0; first < kTileSize; first += kWarpSize) {
    const u32 bits = transpose_square(plan.bits[first_word + lane_in_warp()] >> first), slot = first + lane_in_warp();
    const u32 position = bits ? rows.position(pattern, plan.columns[tile * kTileSize + slot], first_key) : 0;
    words[warp_in_grid() * kTileSize + slot] = {bits, position};
  }
}

// A warp takes a tile, and a lane two of its 64 lines.
extern "C" __global__ void __launch_bounds__(kThreads)
    list_thin_tiles(const __grid_constant__ PlanBits plan, const __grid_constant__ Positions positions) {
  const i64 tile = warp_in_grid();
  if (tile >= plan.tiles) return;
  const int first_line = 2 * lane_in_warp();
  const u64* const words = plan.bits + tile * kTileSize;
  const int own = __popcll(words[first_line]) + __popcll(words[first_line + 1]), total = warp_sum(own);
  const bool is_thin = total <= kThinEntries;
  ThinTile& thin = positions.thin[tile];
  int start = inclusive_warp_scan(own) - own;
  for (int line = first_line; line < first_line + 2; line++) {
    thin.starts[line] = is_thin ? start : ThinTile::kThick;
    int rank = 0;
    for (u64 bits = is_thin ? words[line] : 0; bits; bits &= bits - 1)
      thin.positions[start++] = positions.of_cell(tile, kTileSize, line, __ffsll(bits) - 1, rank++);
  }
  for (int i = (is_thin ? total : 0) + lane_in_warp(); i < kThinEntries; i += kWarpSize)
    thin.positions[i] = is_thin ? ThinTile::kSpare : ThinTile::kThick;
}
