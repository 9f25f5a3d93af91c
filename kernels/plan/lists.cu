// For runs of whole tiles: lists, for each tile of keys, the rows that have it. engines/fused/tile/plan.py has the
// format.
//
// A block takes a chunk of one pattern's rows, and sorts them into that chunk's lists by counting. Their order within a
// list varies, as does that of the atomics which they lead to.
#include "common/pieces.cuh"
#include "common/runs.cuh"
#include "common/scan.cuh"

constexpr int kThreads = 1024;

struct Listing {
  int* cursors;   // [chunk, windows]
  int* rows;      // [chunk, tiles, tile_rows]
  Piece* pieces;  // [chunk, most_pieces]
  alignas(8) int chunks_per_pattern;
  alignas(8) int chunk_rows;
  alignas(8) int windows;  // of 64 keys, in a pattern
  alignas(8) int tiles;
  alignas(8) int tile_rows;
  alignas(8) int most_pieces;
  alignas(8) int longest_piece;
};

// Calls `visit(row, window)` for all that the block's rows have picked, between two barriers.
template <typename Visit>
__device__ inline void for_each_pick(const Runs& runs, const Listing& listing, Visit visit) {
  const int pattern = blockIdx.x / listing.chunks_per_pattern;
  const int first_row = blockIdx.x % listing.chunks_per_pattern * listing.chunk_rows;
  __syncthreads();
  for (int row = first_row + threadIdx.x; row - first_row < listing.chunk_rows; row += kThreads) {
    RowRuns(runs, pattern, row).for_each_run(0, runs.keys, [&](int start, int stop) {
      for (int window = start / kTileSize; window < ceil_div(stop, kTileSize); window++) visit(row, window);
    });
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads)
    list_rows(const __grid_constant__ Runs runs, const __grid_constant__ Listing listing) {
  const int chunk = blockIdx.x, pattern = chunk / listing.chunks_per_pattern;
  int* const cursors = listing.cursors + i64(chunk) * listing.windows;
  Piece* const pieces = listing.pieces + i64(chunk) * listing.most_pieces;

  for (int window = threadIdx.x; window < listing.windows; window += kThreads) cursors[window] = 0;
  for_each_pick(runs, listing, [&](int, int window) { atomicAdd(cursors + window, 1); });

  int all_tiles = chunk * listing.tiles, all_pieces = 0;
  for (int window = threadIdx.x; window - int(threadIdx.x) < listing.windows; window += kThreads) {
    const int count = window < listing.windows ? __ldcg(cursors + window) : 0;
    const int tiles = ceil_div(count, listing.tile_rows), parts = ceil_div(tiles, listing.longest_piece);
    const int first_tile = exclusive_scan<kThreads>(tiles, all_tiles);
    const int first_piece = exclusive_scan<kThreads>(parts, all_pieces);
    if (count == 0) continue;
    const int first = cursors[window] = first_tile * listing.tile_rows;
    for (int spare = count; spare < tiles * listing.tile_rows; spare++) listing.rows[first + spare] = -1;
    for (int i = 0; i < parts; i++) {
      Piece piece = split_of({pattern * listing.windows + window, first_tile, first_tile + tiles}, {0, parts}, i);
      piece.split = kWhole, pieces[first_piece + i] = piece;
    }
  }
  for (int spare = all_pieces + threadIdx.x; spare < listing.most_pieces; spare += kThreads)
    pieces[spare] = {kNoSegment};
  for_each_pick(runs, listing, [&](int row, int window) { listing.rows[atomicAdd(cursors + window, 1)] = row; });
}
