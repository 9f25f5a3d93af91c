// A bias for each entry: where the cells of a tile lie in it, and in its gradient.
#pragma once
#include "tile/cells.cuh"

#if HAS_BIAS
__device__ inline int rank(u64 bits, int slot) { return __popcll(bits & lowest_bits(slot)); }

// The number of a listed cell's entry, in the plan's order.
__device__ inline u32 number_of(const Consumer& consumer, int row, int slot) {
  const StageMetadata& metadata = consumer.metadata();
  if (kIsKeyPass && kIsMarked) {  // each column is a row of the pattern, and the band's lines are its keys
    const int word = consumer.band * kTileSize + slot;
    return metadata.first_positions[word] + rank(metadata.row_bits[word], row);
  }
  return metadata.first_positions[consumer.window_line(row)] + rank(metadata.bits[consumer.window_line(row)], slot);
}

// Whether an entry's number leads to its place in the head's `columns` through the plan, or is that place.
__device__ inline bool is_indirect(const TilePlan& plan) { return kIsCondensed && (kIsKeyPass || plan.positions); }

class CellBias {
  Cells& cells;
  const Consumer& consumer;
  float values[kCells];  // they mean nothing for cells that are not visible

 public:
  // Only visible cells load anything. Meant to run while the first products do.
  __device__ explicit CellBias(Cells& cells) : cells(cells), consumer(cells.own.consumer) {
    u32 positions[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) positions[cell] = number_of_own(cell);
    if (is_indirect(cells.own.plan)) {
#pragma unroll
      for (int cell = 0; cell < kCells; cell++) positions[cell] = position_of(positions[cell], cells.is_visible(cell));
    }
    const View<const float>& bias = cells.own.problem.bias;
    const float* const heads[2] = {bias.at(consumer.task().batch, cells.head(0)),
                                   bias.at(consumer.task().batch, cells.head(1))};
    const u32 stride_bytes = bias.row_stride * sizeof(float);  // in 32 bits, so that an address is one instruction
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) {
      const char* const entry =
          reinterpret_cast<const char*>(heads[side_of(cell)]) + u64(positions[cell]) * stride_bytes;
      values[cell] = __uint_as_float(load_bits_if<4>(entry, cells.is_visible(cell), positions[cell]));
    }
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

  // Of every listed cell, hidden or not.
  __device__ void store_gradients(const View<float>& to, float (&grads)[kCells]) const {
    cells.hide(grads, 0);
    if (is_indirect(cells.own.plan)) store_rows<true>(to, grads);
    else store_rows<false>(to, grads);
  }

 private:
  __device__ u32 position_of(u32 number, u32 wanted) const {
    return load_bits_if<4>(cells.own.plan.positions + number, wanted, number);
  }

  // As `number_of`, with one count for each pair of cells.
  __device__ u32 number_of_own(int cell) const {
    const int row = own_row(side_of(cell));
    if (kIsKeyPass && kIsMarked) return number_of(consumer, row, cells.slot_of(cell));
    const u32 bits = cells.own.listed(side_of(cell)) >> cells.tile.first_slot >> cell / 16 * 32;
    const u32 through_first = bits << (31 - column_of(cell / 2 * 2) % 32);
    return number_of(consumer, row, cells.tile.first_slot + cell / 16 * 32) + __popc(through_first) - 1 + cell % 2;
  }

  // Stores cost by the sector, so each instruction takes neighbouring entries of one row.
  template <bool kIsIndirect>
  __device__ void store_rows(const View<float>& to, float (&grads)[kCells]) const {
    constexpr int kAtOnce = kStageLines < kWarpSize ? kStageLines : kWarpSize;
    float* const first_head = opaque(to.at(consumer.task().batch, head_of(consumer.task().unit, 0)));
#pragma unroll
    for (int side = 0; side < 2; side++) {
#pragma unroll
      for (int first = 0; first < kStageLines; first += kAtOnce) {
        spread_rows<kAtOnce>(grads + first / 2 + 2 * side, [&](int quad, int column, float grad) {
          const u32 row = own_row(side) / 8 * 8 + quad, slot = cells.tile.first_slot + first;
          const u32 bits = consumer.metadata().bits[consumer.window_line(row)] >> slot, is_listed = bits & 1u << column;
          const u32 number = number_of(consumer, row, slot) + __popc(bits & ~(~0u << column));
          float* const head = first_head + row % kPack * to.head_stride;
          store_word_if(head + (kIsIndirect ? position_of(number, is_listed) : number), grad, is_listed);
        });
      }
    }
  }
};
#else
struct CellBias {
  __device__ explicit CellBias(Cells&) {}
  __device__ void add_to(float (&)[kCells], bool = false) const {}
  __device__ void store_gradients(const View<float>&, float (&)[kCells]) const {}
};
#endif
