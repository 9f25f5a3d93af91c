// The tiles of a plan that is marked on a grid. engines/fused/tile/plan.py has the format.
#pragma once
#include "common/runs.cuh"

constexpr int kWordTiles = 32;
constexpr u32 kAllBits = ~0u;  // what a full tile has in place of a number

// For 32 consecutive places of a window: whether the tile there holds an entry, and whether it holds nothing else.
struct alignas(8) Marks {
  u32 listed, full;

  __device__ u32 partial() const { return listed & ~full; }
};

// A window's tiles are numbered from 0.
struct MarkedTiles {
  const Marks* marks;     // [window, words]
  const int* before;      // [window, words + 1]: the tiles of the window's earlier words
  const int* first_bits;  // [window, words]: the number of the word's first partial tile
  alignas(8) int words;

  __device__ Marks at(int window, int place) const {
    const uint2 both = __ldg(reinterpret_cast<const uint2*>(marks) + (window * words + u32(place) / kWordTiles));
    return {both.x, both.y};
  }

  __device__ bool is_full(int window, int place) const { return at(window, place).full >> u32(place) % kWordTiles & 1; }

  // The number of a tile's bits.
  __device__ u32 bits_of(int window, int place) const {
    const u32 partial = at(window, place).partial(), bit = 1u << u32(place) % kWordTiles;
    const int word = window * words + u32(place) / kWordTiles;
    return partial & bit ? __ldg(first_bits + word) + __popc(partial & (bit - 1)) : kAllBits;
  }

  __device__ int tiles_before(int window, int word) const { return __ldg(before + (window * (words + 1) + word)); }

  // What numbers the tiles of the word that has a place.
  struct Word {
    u32 listed;
    int earlier;

    // Of the word's first `places`, and of all earlier words.
    __device__ int tiles_before(int places) const { return earlier + __popc(listed & u32(lowest_bits(places))); }
  };

  __device__ Word word_at(int window, u32 place) const {
    return {at(window, place).listed, tiles_before(window, place / kWordTiles)};
  }

  __device__ int word_of(int window, int tile) const { return segment_of(before + window * (words + 1), words, tile); }

  __device__ int place_of(int window, int tile) const {
    const int word = word_of(window, tile);
    u32 listed = at(window, word * kWordTiles).listed;
#pragma unroll 1
    for (int earlier = tile - tiles_before(window, word); earlier > 0; earlier--) listed &= listed - 1;
    return word * kWordTiles + __ffs(listed) - 1;
  }

  // The same but quicker, given the place of the tile before.
  __device__ int place_of(int window, int tile, int previous) const {
    const u32 later = at(window, previous).listed >> u32(previous) % kWordTiles >> 1;
    return later ? previous + __ffs(later) : place_of(window, tile);
  }

  // Or given the place of the tile after, or 0 if there is none.
  __device__ int place_before(int window, int tile, int next) const {
    const u32 earlier = at(window, next).listed << (kWordTiles - 1 - u32(next) % kWordTiles) << 1;
    return earlier ? next - 1 - __clz(earlier) : place_of(window, tile);
  }

  // The number of the first tile at or after a place, which may lie past the window's last.
  __device__ int tile_from(int window, u32 place) const {
    if (place / kWordTiles >= words) return tiles_before(window, words);
    return word_at(window, place).tiles_before(place % kWordTiles);
  }
};

// Writes the bits of line `i` in the tile at `place`, for the window that starts at `first_line`. Runs lie along rows,
// so in a transposed window a warp finds half of a band's columns, and transposes them.
__device__ inline void find_bits(u64* bits, const Runs& runs, int pattern, int first_line, int place, u32 i,
                                 bool is_transposed) {
  if (!is_transposed) {
    bits[i] = RowRuns(runs, pattern, first_line + i).word(kTileSize * place);
    return;
  }
  const u32 slot = i % kTileSize, band_start = i - slot;
  const u64 keys = RowRuns(runs, pattern, kTileSize * place + slot).word(first_line + band_start);
  u32* half = reinterpret_cast<u32*>(bits + band_start + slot % kWarpSize) + slot / kWarpSize;
  half[0] = transpose_square(keys), half[2 * kWarpSize] = transpose_square(keys >> 32);
}
