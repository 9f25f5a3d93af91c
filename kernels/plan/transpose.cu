// Prepares a finished plan to be the source of its transpose's: see plan/tiles.cu.
#include "common/bits.cuh"
#include "plan/counts.cuh"

constexpr int kThreads = 256;

struct Tiles {
  const int* first_tiles;  // [windows + 1]
  const int* columns;
  const u64* bits;
  i64 total;
  alignas(8) int windows;
  alignas(8) int windows_per_pattern;
  alignas(8) int bands;
  alignas(8) int band_lines;
  alignas(8) int keys;  // in each pattern

  __device__ int window_of(int tile) const { return segment_of(first_tiles, windows, tile); }
};

// Where each of `keys` keys starts among the sorted ones.
extern "C" __global__ void __launch_bounds__(kThreads)
    find_starts(const int* sorted_keys, i64 count, i64 keys, int* starts) {
  const i64 key = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (key < keys) starts[key] = count_below(sorted_keys, count, key);
}

// A warp takes one tile. It writes, for each slot, a key to sort by and a mask of the lines in each band that list it;
// and for each tile, the position of its window's first line.
extern "C" __global__ void __launch_bounds__(kThreads)
    transpose_bits(const __grid_constant__ Tiles tiles, int* sort_keys, u64* masks, int* first_positions) {
  const i64 tile = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize;
  if (tile >= tiles.total) return;
  const bool is_spare = tile >= tiles.first_tiles[tiles.windows];  // its slots sort after every key
  const int lane = lane_in_warp(), window = is_spare ? tiles.windows : tiles.window_of(tile);
  for (i64 slot = tile * kTileSize + lane; slot < (tile + 1) * kTileSize; slot += kWarpSize)
    sort_keys[slot] = window / tiles.windows_per_pattern * tiles.keys + (is_spare ? 0 : tiles.columns[slot]);
  if (is_spare) return;
  if (lane == 0) first_positions[tile] = window % tiles.windows_per_pattern * tiles.bands * tiles.band_lines;

  for (i64 band = tile * tiles.bands; band < (tile + 1) * tiles.bands; band++) {
    const auto word = [&](int line) {
      return line < tiles.band_lines ? tiles.bits[band * tiles.band_lines + line] : 0;
    };
    const u64 upper = word(lane), lower = word(lane + kWarpSize);
    masks[band * kTileSize + lane] = transpose_square(upper) | u64(transpose_square(lower)) << 32;
    masks[band * kTileSize + lane + kWarpSize] = transpose_square(upper >> 32) | u64(transpose_square(lower >> 32))
                                                                                     << 32;
  }
}
