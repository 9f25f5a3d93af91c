// The tiles of a plan that is marked on a grid. engines/fused/tile/plan.py has the format.
#pragma once
#include "common/base.cuh"

constexpr int kWordTiles = 32;

// For 32 consecutive places of a window: whether the tile there holds an entry, and whether it holds nothing else.
struct alignas(8) Marks {
  u32 listed, full;
};

// A window's tiles are numbered from 0.
struct MarkedTiles {
  const Marks* marks;  // [window, words]
  const int* before;   // [window, words + 1]: the tiles of the window's earlier words
  alignas(8) int words;

  __device__ Marks at(int window, int place) const {
    const uint2 both = __ldg(reinterpret_cast<const uint2*>(marks) + (window * words + u32(place) / kWordTiles));
    return {both.x, both.y};
  }

  __device__ bool is_full(int window, int place) const { return at(window, place).full >> u32(place) % kWordTiles & 1; }
  __device__ int tiles_before(int window, int word) const { return __ldg(before + (window * (words + 1) + word)); }

  __device__ int place_of(int window, int tile) const {
    const int word = segment_of(before + window * (words + 1), words, tile);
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

  // The number of the first tile at or after a place, which may lie past the window's last.
  __device__ int tile_from(int window, u32 place) const {
    if (place / kWordTiles >= words) return tiles_before(window, words);
    const u32 earlier = at(window, place).listed & ((1u << place % kWordTiles) - 1);
    return tiles_before(window, place / kWordTiles) + __popc(earlier);
  }
};
