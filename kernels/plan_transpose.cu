// Prepares a finished plan to be the source of its transpose's: see plan.cu. A thread takes one slot of one tile.
#include "common.cuh"

constexpr int kThreads = 256;
constexpr int kTileSize = 64;

struct Tiles {
  const int* first_tiles;  // [windows + 1]
  const int* columns;
  const u64* bits;
  i64 count;
  alignas(8) int windows;
  alignas(8) int windows_per_pattern;
  alignas(8) int bands;
  alignas(8) int band_lines;
  alignas(8) int keys;  // in each pattern

  __device__ int window_of(int tile) const {
    int low = 0, high = windows;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (first_tiles[middle] <= tile) low = middle;
      else high = middle;
    }
    return low;
  }
};

// Writes, for each slot, a key to sort by and a mask of the lines in each band that list it; and for each tile, the
// position of its window's first line.
extern "C" __global__ void __launch_bounds__(kThreads)
transpose_bits(const __grid_constant__ Tiles tiles, int* sort_keys, u64* masks, int* first_positions) {
  const i64 id = i64(blockIdx.x) * kThreads + threadIdx.x, tile = id / kTileSize;
  if (tile >= tiles.count) return;
  const int slot = id % kTileSize, window = tiles.window_of(tile);
  sort_keys[id] = window / tiles.windows_per_pattern * tiles.keys + tiles.columns[id];
  if (slot == 0) first_positions[tile] = window % tiles.windows_per_pattern * tiles.bands * tiles.band_lines;

  for (i64 band = tile * tiles.bands; band < (tile + 1) * tiles.bands; band++) {
    const u64* words = tiles.bits + band * tiles.band_lines;
    u64 mask = 0;
#pragma unroll 8
    for (int line = tiles.band_lines - 1; line >= 0; line--) mask = mask << 1 | (__ldg(words + line) >> slot & 1);
    masks[band * kTileSize + slot] = mask;
  }
}
