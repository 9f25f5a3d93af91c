// Sorts a plan's slots by key, so that it can be the source of its transpose's: see plan/tiles.cu.
//
// `count_keys` counts each key's slots, `sum_counts` sums the counts up, and `place_slots` deals the slots out. Their
// order within a key is left to chance, and no result depends on it.
#include "common/bits.cuh"
#include "common/grid.cuh"
#include "common/scan.cuh"
#include "plan/chain.cuh"
#include "plan/counts.cuh"

struct Tiles {
  const int* first_tiles;  // [windows + 1]
  const int* columns;
  const u64* bits;
  alignas(8) int room;  // a draft that needs more has not been written
  alignas(8) int windows;
  alignas(8) int windows_per_pattern;
  alignas(8) int bands;
  alignas(8) int band_lines;
  alignas(8) int keys;  // in each pattern
};

// A warp takes one tile.
struct OwnTile {
  const Tiles& all;
  const i64 number;
  const bool exists;
  const int window;

  __device__ explicit OwnTile(const Tiles& all)
      : all(all),
        number(warp_in_grid()),
        exists(number < all.first_tiles[all.windows] && all.first_tiles[all.windows] <= all.room),
        window(exists ? segment_of(all.first_tiles, all.windows, number) : 0) {}

  // Counting through all patterns.
  __device__ i64 key(int slot) const {
    return i64(window / all.windows_per_pattern) * all.keys + all.columns[number * kTileSize + slot];
  }

  __device__ u64 word(int band, int line) const {
    return band < all.bands && line < all.band_lines ? all.bits[(number * all.bands + band) * all.band_lines + line]
                                                     : 0;
  }
};

// `starts` begins as zeros. A key counts two places up, so that the sums leave its start one place up.
extern "C" __global__ void __launch_bounds__(kThreads) count_keys(const __grid_constant__ Tiles tiles, int* starts) {
  const OwnTile tile(tiles);
  if (!tile.exists) return;
  for (int slot = lane_in_warp(); slot < kTileSize; slot += kWarpSize) atomicAdd(starts + tile.key(slot) + 2, 1);
}

// In place, with four for each thread.
extern "C" __global__ void __launch_bounds__(kThreads) sum_counts(int* posts, i64 quads, int4* counts) {
  const Chain chain(posts);
  const i64 quad = i64(chain.place) * kThreads + threadIdx.x;
  int4 sums = quad < quads ? counts[quad] : int4{};
  sums.y += sums.x, sums.z += sums.y, sums.w += sums.z;
  int in_block = 0, before = exclusive_scan<kThreads>(sums.w, in_block);
  chain.post(in_block);
  before += chain.sum_before(in_block);
  if (quad < quads) counts[quad] = {before + sums.x, before + sums.y, before + sums.z, before + sums.w};
}

// A slot is two vectors. Neighbouring lanes swap one, so that each store fills whole sectors.
__device__ inline void store_in_pairs(KeySlot* slots, int place, const KeySlot& slot) {
  const auto swapped = [](auto value) { return __shfl_xor_sync(kWholeWarp, value, 1); };
  const bool is_odd = lane_in_warp() % 2;
  ulonglong2 halves[2];
  memcpy(halves, &slot, sizeof slot);
  const auto [front, back] = halves;
  const ulonglong2 given = is_odd ? front : back, taken = {swapped(given.x), swapped(given.y)};
  const int other_place = swapped(place);
  reinterpret_cast<ulonglong2*>(slots + (is_odd ? other_place : place))[is_odd] = is_odd ? taken : front;
  reinterpret_cast<ulonglong2*>(slots + (is_odd ? place : other_place))[is_odd] = is_odd ? back : taken;
}

// Dealing moves each key's start on to its end, which is the next key's start.
extern "C" __global__ void __launch_bounds__(kThreads)
    place_slots(const __grid_constant__ Tiles tiles, int* starts, KeySlot* slots) {
  const OwnTile tile(tiles);
  if (!tile.exists) return;
  const int lane = lane_in_warp(),
            first_position = tile.window % tiles.windows_per_pattern * tiles.bands * tiles.band_lines;
  const int low_place = atomicAdd(starts + tile.key(lane) + 1, 1);
  const int high_place = atomicAdd(starts + tile.key(lane + kWarpSize) + 1, 1);
  KeySlot low = {first_position, int(tile.number * kTileSize) + lane}, high = {first_position, low.number + kWarpSize};
#pragma unroll
  for (int band = 0; band < kMostBands; band++) {
    if (band >= tiles.bands) break;
    const u64 upper = tile.word(band, lane), lower = tile.word(band, lane + kWarpSize);
    low.masks[band] = transpose_square(upper) | u64(transpose_square(lower)) << 32;
    high.masks[band] = transpose_square(upper >> 32) | u64(transpose_square(lower >> 32)) << 32;
  }
  store_in_pairs(slots, low_place, low), store_in_pairs(slots, high_place, high);
}

// The median of the numbers of each key's slots, found bit by bit. Keys without any get the largest.
extern "C" __global__ void __launch_bounds__(kThreads)
    find_middles(const int* starts, const KeySlot* slots, i64 keys, i64 bits, int* middles) {
  const i64 key = thread_in_grid();
  if (key >= keys) return;
  const int begin = starts[key], end = starts[key + 1];
  int middle = 0;
  for (int bit = 1 << bits - 1; bit; bit /= 2) {
    int below = 0;
#pragma unroll 4
    for (int i = begin; i < end; i++) below += __ldg(&slots[i].number) < middle + bit;
    if (below <= (end - begin) / 2) middle += bit;
  }
  middles[key] = middle;
}
