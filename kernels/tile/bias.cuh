// A bias for each entry: where a thread's cells of a tile lie in it, and in its gradient.
#pragma once
#include "tile/cells.cuh"

class CellBias {
  Cells& cells;
  u32 positions[kCells];  // in the head's `columns`; they mean nothing for cells that are not visible
  float values[kCells];

 public:
  // Only visible cells load anything, so a thin tile costs little. Meant to run while the first products do.
  __device__ explicit CellBias(Cells& cells) : cells(cells) {
    if constexpr (kHasBias) {
      find_positions();
      for_each_entry(cells.own.problem.bias,
                     [&](int cell, const float* bias) { values[cell] = load_word_if(bias, cells.is_visible(cell)); });
    }
  }

  // From dot products to scores. A NaN under a bias of -inf may be left to the repair, unless a cell's own gradient
  // leaves the tile, or a function may turn -inf into something else.
  __device__ void add_to(float (&products)[kCells]) const {
#pragma unroll
    for (int cell = 0; kHasBias && cell < kCells; cell++) {
      products[cell] = masked_score(products[cell], cells.own.problem.scale, values[cell], true);
      if (kIsQueryPass || kHasScoreMod) cells.hide_if(cell, values[cell] == -infinity());
    }
  }

  __device__ void store_gradients(const View<float>& to, const float (&grads)[kCells]) const {
    if (!kHasBias || !to.data) return;
    for_each_entry(to, [&](int cell, float* grad) { store_word_if(grad, grads[cell], cells.is_visible(cell)); });
  }

 private:
  template <typename Scalar, typename Visit>
  __device__ void for_each_entry(const View<Scalar>& tensor, Visit visit) const {
    const int batch = cells.own.consumer.task().batch;
    Scalar* const heads[2] = {tensor.at(batch, cells.head(0)), tensor.at(batch, cells.head(1))};
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) visit(cell, heads[side_of(cell)] + positions[cell] * tensor.row_stride);
  }

  __device__ static int rank(u64 bits, int bit) { return __popcll(bits & lowest_bits(bit)); }

  __device__ void find_positions() {
    const TilePlan& plan = cells.own.plan;
    const Consumer& consumer = cells.own.consumer;
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int line = consumer.window_line(own_row(side));
#if POSITIONS_FROM_RUNS
      if (kIsKeyPass) rank_in_columns(side, consumer.metadata());
      else rank_in_line(side, consumer.metadata().first_positions[line]);
#else
      rank_in_line(side, __ldg(plan.first_positions + i64(cells.tile.index) * kWindowLines + line));
#endif
    }
    if (kIsCondensed && (kIsKeyPass || plan.positions)) {
#pragma unroll
      for (int cell = 0; cell < kCells; cell++)
        positions[cell] = load_word_if(plan.positions + positions[cell], cells.is_visible(cell));
    }
  }

  // The line's entries in this tile are numbered from `first`, in the order of their slots.
  __device__ void rank_in_line(int side, u32 first) {
    const u64 bits = cells.listed[side] >> cells.tile.first_slot;
    const u32 start = first + rank(cells.listed[side], cells.tile.first_slot),
              before[2] = {start, start + __popc(bits)};
#pragma unroll
    for (int cell = 2 * side; cell < kCells; cell += 4) {
      const u32 through_own = u32(bits >> cell / 16 * 32) << (31 - column_of(cell) % 32);
      positions[cell + 1] = before[cell / 16] + __popc(through_own);
      positions[cell] = positions[cell + 1] - 1;
    }
  }

#if POSITIONS_FROM_RUNS
  // In the key pass, each column is a row of the pattern, and this thread's line is one of its keys.
  __device__ void rank_in_columns(int side, const StageMetadata& metadata) {
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) {
      const int row = cells.own.consumer.band * kTileSize + cells.slot_of(cell);
      if (side_of(cell) == side)
        positions[cell] = metadata.first_positions[row] + rank(metadata.row_bits[row], own_row(side));
    }
  }
#endif
};
