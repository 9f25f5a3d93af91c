// The tiles of a plan that is marked on a grid. engines/fused/tile/plan.py has the format.
#pragma once
#include "common/base.cuh"

constexpr int kWordTiles = 32;

// For 32 consecutive places of a window: whether the tile there holds an entry, and whether it holds nothing else.
struct alignas(8) Marks {
  u32 listed, full;

  __device__ u32 partial() const { return listed & ~full; }
};

struct MarkedTiles {
  const Marks* marks;     // [window, words]
  const int* before;      // [window * words + 1]: the tiles of all earlier words
  const int* first_bits;  // [window, words]: which of the plan's bits the word's first partial tile has
  alignas(8) int words;

  __device__ Marks at(int window, int place) const {
    const uint2 both = __ldg(reinterpret_cast<const uint2*>(marks) + (window * words + u32(place) / kWordTiles));
    return {both.x, both.y};
  }

  // Full tiles share the first bits.
  __device__ int bits_of(int window, int place) const {
    const u32 partial = at(window, place).partial(), bit = 1u << u32(place) % kWordTiles;
    return partial & bit ? __ldg(first_bits + (window * words + u32(place) / kWordTiles)) + __popc(partial & (bit - 1))
                         : 0;
  }

  __device__ int place_of(int window, int tile) const {
    const int word = segment_of(before + window * words, words, tile);
    u32 listed = at(window, word * kWordTiles).listed;
#pragma unroll 1
    for (int earlier = tile - __ldg(before + window * words + word); earlier > 0; earlier--) listed &= listed - 1;
    return word * kWordTiles + __ffs(listed) - 1;
  }

  // The same but quicker, given the place of the tile before.
  __device__ int place_of(int window, int tile, int previous) const {
    const u32 later = at(window, previous).listed >> u32(previous) % kWordTiles >> 1;
    return later ? previous + __ffs(later) : place_of(window, tile);
  }

  // The number of the first tile at or after a place, which may lie past the window's last.
  __device__ int tile_from(int window, u32 place) const {
    if (place / kWordTiles >= words) return __ldg(before + (window + 1) * words);
    const u32 earlier = at(window, place).listed & ((1u << place % kWordTiles) - 1);
    return __ldg(before + window * words + place / kWordTiles) + __popc(earlier);
  }
};
