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

// A stride in bytes has 32 bits, which makes an address one instruction.
template <typename Scalar>
__device__ inline Scalar* entry_of(Scalar* head, const View<Scalar>& tensor, u32 position) {
  return (Scalar*)((char*)head + u64(position) * u32(tensor.row_stride * sizeof(Scalar)));
}

class CellBias {
#ifndef FEW_CELLS
#define FEW_CELLS 3
#endif
  static constexpr int kFewCells = FEW_CELLS;
  Cells& cells;
  const Consumer& consumer;
  const float* heads[2];
  float values[kCells];  // they mean nothing for cells that are not visible

 public:
  // Meant to run while the first products do.
  __device__ explicit CellBias(Cells& cells) : cells(cells), consumer(cells.own.consumer) {
    for (int side = 0; side < 2; side++)
      heads[side] = cells.own.problem.bias.at(consumer.task().batch, cells.head(side));
    if (are_few(cells.visible_bits())) load_few();
    else load_all();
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

  // Of every listed cell, so that the host need not zero those that are hidden.
  __device__ void store_gradients(const View<float>& to, float (&grads)[kCells]) const {
    cells.hide(grads, 0);
    const u32 listed = cells.listed_bits();
    if (are_few(listed)) store_few(to, grads, listed);
    else if (is_indirect(cells.own.plan)) store_rows<true>(to, grads);
    else store_rows<false>(to, grads);
  }

 private:
  // A load or a store takes its time even if no lane wants it, so a thin tile visits its cells one by one.
  __device__ static bool are_few(u32 bits) { return kFewCells && __all_sync(kWholeWarp, __popc(bits) <= kFewCells); }

  struct Entry {
    int side;
    u32 position;
  };

  __device__ Entry lowest_of(u32 bits) const {
    const int cell = Cells::cell_at(max(__ffs(bits) - 1, 0));
    const u32 number = number_of(consumer, own_row(side_of(cell)), cells.slot_of(cell));
    return {side_of(cell), position_of(number, bits && is_indirect(cells.own.plan))};
  }

  __device__ u32 position_of(u32 number, u32 wanted) const {
    return load_word_if(cells.own.plan.positions + number, wanted, number);
  }

  __device__ float load(int side, u32 position, u32 wanted) const {
    const float* const head = side ? heads[1] : heads[0];
    return __uint_as_float(load_word_if(entry_of(head, cells.own.problem.bias, position), wanted, position));
  }

  __device__ void load_few() {
    u32 rest = cells.visible_bits();
#pragma unroll
    for (int i = 0; i < kFewCells; i++, rest &= rest - 1) {
      const auto [side, position] = lowest_of(rest);
      Cells::set_where(values, i == 0 ? ~0u : rest, load(side, position, rest));
    }
  }

  __device__ void load_all() {
    u32 positions[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) positions[cell] = number_of_own(cell);
    if (is_indirect(cells.own.plan)) {
#pragma unroll
      for (int cell = 0; cell < kCells; cell++) positions[cell] = position_of(positions[cell], cells.is_visible(cell));
    }
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      values[cell] = load(side_of(cell), positions[cell], cells.is_visible(cell));
  }

  // As `number_of`, with one count for each pair of cells.
  __device__ u32 number_of_own(int cell) const {
    const int row = own_row(side_of(cell));
    if (kIsKeyPass && kIsMarked) return number_of(consumer, row, cells.slot_of(cell));
    const u32 bits = cells.own.listed(side_of(cell)) >> cells.tile.first_slot >> cell / 16 * 32;
    const u32 through_first = bits << (31 - column_of(cell / 2 * 2) % 32);
    return number_of(consumer, row, cells.tile.first_slot + cell / 16 * 32) + __popc(through_first) - 1 + cell % 2;
  }

  __device__ void store_few(const View<float>& to, const float (&grads)[kCells], u32 rest) const {
#pragma unroll 1
    for (; __any_sync(kWholeWarp, rest); rest &= rest - 1) {
      const auto [side, position] = lowest_of(rest);
      float* const head = to.at(consumer.task().batch, cells.head(side));
      store_word_if(head + position, Cells::pick(grads, rest & -rest), rest);
    }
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
