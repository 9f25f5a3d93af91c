// Sets a bit for each entry of a window, in the word of its tile and line.
#pragma once
#include "plan/window.cuh"

// A window's part of a plan's bits.
struct StoredCells {
  u64* const words;
  const int tiles, height;

  __device__ u64& at(u32 tile, int line) const { return words[u64(tile) * u32(height) + line]; }
  __device__ void merge(u32 tile, int line, u64 bits) const { atomicOr(&at(tile, line), bits); }
};

// The same in shared memory, where scattered atomics cost far less. They lie line by line, an odd number apart.
struct StagedCells {
  const int tiles, height;

  __device__ bool fit(i64 words) const { return i64(tiles | 1) * height <= words; }

  __device__ u64& at(u32 tile, int line) const {
    extern __shared__ u64 staged[];
    return staged[line * (tiles | 1) + tile];
  }

  __device__ void merge_half(u32 half, int line, u32 bits) const {
    atomicOr(reinterpret_cast<u32*>(&at(0, line)) + half, bits);
  }

  __device__ void merge(u32 tile, int line, u64 bits) const {
    merge_half(2 * tile, line, bits), merge_half(2 * tile + 1, line, bits >> 32);
  }
};

// Sets every word to `word_of(tile, line)`.
template <typename Cells, typename WordOf>
__device__ inline void set_all(const Cells& cells, WordOf word_of) {
  const int line = threadIdx.x % cells.height, at_once = blockDim.x / cells.height;
  if (threadIdx.x >= at_once * cells.height) return;
  for (int tile = threadIdx.x / cells.height; tile < cells.tiles; tile += at_once)
    cells.at(tile, line) = word_of(tile, line);
}

// Adds a batch's columns, as far as the sweep has them.
__device__ inline void add(const StoredCells& cells, const Window& window, int line, const ColumnBatch& batch) {
  const auto slot_of = [&](u32 column) {
    const int slot = window.slot_of(column);  // in any case, to save a branch
    return window.is_swept(column / 64) ? slot : -1;
  };
  batch.gather<u64>(slot_of, [&](u32 tile, u64 bits) {
    if (tile < cells.tiles) cells.merge(tile, line, bits);
  });
}

// Only narrow windows are staged.
__device__ inline void add(const StagedCells& cells, const Window& window, int line, const ColumnBatch& batch) {
  const auto slot_of = [&](u32 column) { return window.slot_of(column); };
  batch.gather<u32>(slot_of, [&](u32 half, u32 bits) { cells.merge_half(half, line, bits); });
}

// The bits of `mask`, moved down over the places that `kept` lacks.
__device__ inline u64 compress(u64 mask, u64 kept) {
  if (kept == ~0ull) return mask;
  u64 compressed = 0;
  for (; mask; mask &= mask - 1) compressed |= 1ull << __popcll(kept & ~mask & (mask - 1));
  return compressed;
}

template <typename Cells, typename Masks>
__device__ inline void add(const Cells& cells, const Window& window, int line, const Masks& batch) {
  batch.for_each_word([&](int word, u64 mask) {
    if (!window.is_swept(word)) return;
    const u64 slots = compress(mask, window.marked(word));
    const int tile = window.first_slot(word) / kTileSize, shift = window.first_slot(word) % kTileSize;
    if (slots << shift) cells.merge(tile, line, slots << shift);
    if (shift && slots >> (kTileSize - shift)) cells.merge(tile + 1, line, slots >> (kTileSize - shift));
  });
}
