// A bias for each entry: where a thread's cells of a tile lie in it, and in its gradient.
#pragma once
#include "tile/cells.cuh"

#if HAS_BIAS
// Each cell's place in its head's `columns`. It means nothing for a cell that is not visible.
class CellPositions {
  u32 positions[kCells];

 public:
  u32 ends[2];  // of the entries of this thread's lines, in the plan's order

  __device__ explicit CellPositions(const Cells& cells) {
    const Consumer& consumer = cells.own.consumer;
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (kIsKeyPass && kIsMarked) rank_in_columns(cells, side, consumer.metadata());
      else rank_in_line(cells, side, opaque(consumer.metadata().first_positions[consumer.window_line(own_row(side))]));
    }
    if (is_indirect(cells.own.plan)) {
#pragma unroll
      for (int cell = 0; cell < kCells; cell++)
        positions[cell] =
            load_word_if(cells.own.plan.positions + positions[cell], cells.is_visible(cell), positions[cell]);
    }
  }

  __device__ static bool is_indirect(const TilePlan& plan) { return kIsCondensed && (kIsKeyPass || plan.positions); }
  __device__ u32 operator[](int cell) const { return positions[cell]; }

 private:
  __device__ static int rank(u64 bits, int bit) { return __popcll(bits & lowest_bits(bit)); }

  // The line's entries in this tile are numbered from `first`, in the order of their slots.
  __device__ void rank_in_line(const Cells& cells, int side, u32 first) {
    const u64 listed = cells.own.listed(side), bits = listed >> cells.tile.first_slot;
    const u32 start = first + rank(listed, cells.tile.first_slot), before[2] = {start, start + __popc(bits)};
#pragma unroll
    for (int cell = 2 * side; cell < kCells; cell += 4) {
      const u32 through_own = u32(bits >> cell / 16 * 32) << (31 - column_of(cell) % 32);
      positions[cell + 1] = before[cell / 16] + __popc(through_own);
      positions[cell] = positions[cell + 1] - 1;
    }
    ends[side] = before[1] + __popc(bits >> 32);
  }

  // In the key pass, each column is a row of the pattern, and this thread's line is one of its keys.
  __device__ void rank_in_columns(const Cells& cells, int side, const StageMetadata& metadata) {
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) {
      const int row = cells.own.consumer.band * kTileSize + cells.slot_of(cell);
      if (side_of(cell) == side)
        positions[cell] = metadata.first_positions[row] + rank(metadata.row_bits[row], own_row(side));
    }
  }
};

// The entries of a tensor, for this thread's two heads.
template <typename Scalar>
struct OwnEntries {
  Scalar* heads[2];
  const u32 stride_bytes;

  __device__ OwnEntries(const View<Scalar>& tensor, const Cells& cells)
      : stride_bytes(tensor.row_stride * sizeof(Scalar)) {
    for (int side = 0; side < 2; side++) heads[side] = tensor.at(cells.own.consumer.task().batch, cells.head(side));
  }

  __device__ Scalar* at(int side, u32 position) const {
    return (Scalar*)((char*)heads[side] + u64(position) * stride_bytes);
  }
};

class CellBias {
  static constexpr int kPrefetchFloats = 16;  // for each thread of a quad
  Cells& cells;
  float values[kCells];

 public:
  // Only visible cells load anything, so a thin tile costs little. Meant to run while the first products do.
  __device__ explicit CellBias(Cells& cells) : cells(cells) {
    const CellPositions positions(cells);
    const OwnEntries<const float> bias(cells.own.problem.bias, cells);
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      values[cell] = __uint_as_float(
          load_word_if(bias.at(side_of(cell), positions[cell]), cells.is_visible(cell), positions[cell]));
#if !NO_PREFETCH
    if (kIsKeyPass || CellPositions::is_indirect(cells.own.plan)) return;
#pragma unroll
    for (int side = 0; side < 2; side++)  // a row's next tile goes on where this one ends
      prefetch(bias.at(side, positions.ends[side] + (lane_in_quad() + 1) * kPrefetchFloats - 1));
#endif
  }

  // From dot products to scores. A NaN under a bias of -inf may be left to the repair, unless a cell's own gradient
  // leaves the tile, or a function may turn -inf into something else.
  __device__ void add_to(float (&products)[kCells], bool stores_gradients = false) const {
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      products[cell] = masked_score(products[cell], cells.own.problem.scale, values[cell], true);
    if (!(kScatter || kHasScoreMod || stores_gradients)) return;
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) cells.hide_if(cell, values[cell] == -infinity());
  }

  // The positions are found again, since they have no registers to wait in.
  __device__ void store_gradients(const View<float>& to, const float (&grads)[kCells]) const {
    const CellPositions positions(cells);
    const OwnEntries<float> entries(to, cells);
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      store_word_if(entries.at(side_of(cell), positions[cell]), grads[cell], cells.is_visible(cell));
  }
};
#else
struct CellBias {
  __device__ explicit CellBias(Cells&) {}
  __device__ void add_to(float (&)[kCells], bool = false) const {}
  __device__ void store_gradients(const View<float>&, const float (&)[kCells]) const {}
};
#endif
