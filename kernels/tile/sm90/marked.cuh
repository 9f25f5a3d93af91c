// What a marked plan leaves to the kernels: a window's lines, and a tile's columns and positions.
#pragma once
#include "tile/sm90/pipeline.cuh"

// Its lines are consecutive, and the tile at each place has the 64 columns from 64 times that on.
struct MarkedWindow {
  const TilePlan& plan;
  const int window;

  __device__ int pattern() const { return u32(window) / plan.windows_per_pattern; }
  __device__ int first_line() const { return u32(window) % plan.windows_per_pattern * kWindowLines; }

  // -1 is padding.
  __device__ int line(int i) const {
    return u32(first_line()) + i < (kIsKeyPass ? plan.runs.keys : plan.runs.rows) ? first_line() + i : -1;
  }

  // Slots past the last column repeat it, and have no bits.
  __device__ int column(int place, int slot) const {
    return min(place * kTileSize + slot, (kIsKeyPass ? plan.runs.rows : plan.runs.keys) - 1);
  }

  // The tiles of `piece` that are not wholly hidden, when no key may lie more than `reach` past its row.
  __device__ Piece within_reach(Piece piece, int reach) const {
    const i64 edge = kIsKeyPass ? i64(first_line()) - reach : i64(first_line()) + reach + kWindowLines + kTileSize - 1;
    const int tile = plan.marked.tile_from(window, max(edge, 0ll) / kTileSize);
    (kIsKeyPass ? piece.begin : piece.end) = min(max(tile, piece.begin), piece.end);
    return piece;
  }

  // The producer's threads fill in what options need to know of the tile at `place`.
  __device__ void describe(StageMetadata& metadata, int place, int thread) const {
    if constexpr (kNeedsColumns)
      for (int slot = thread; slot < kTileSize; slot += kProducerThreads) metadata.columns[slot] = column(place, slot);
#if READS_RUNS && (HAS_BIAS || HAS_DROPOUT)
#pragma unroll 1
    for (u32 i = thread; i < kWindowLines; i += kProducerThreads) {
      const int row = kIsKeyPass ? place * kTileSize + i % kTileSize : first_line() + i;
      const int key = kIsKeyPass ? first_line() + i / kTileSize * kTileSize : place * kTileSize;
      const RowRuns runs(plan.runs, pattern(), row);
      metadata.first_positions[i] = runs.first < runs.end ? runs.position(key) : 0;
      if (kIsKeyPass) metadata.row_bits[i] = runs.word(key);
    }
#endif
  }
};
