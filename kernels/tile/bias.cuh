// A bias for each entry: where the cells of a tile lie in it, and in its gradient.
#pragma once
#include "tile/cells.cuh"

#if HAS_BIAS
__device__ inline int rank(u64 bits, int slot) { return __popcll(bits & lowest_bits(slot)); }

class CellBias {
  Cells& cells;
  const Consumer& consumer;
  const StageEntries& entries;
  float values[kCells];  // they mean nothing for cells that are not visible

 public:
  // Meant to run while the first products do.
  __device__ explicit CellBias(Cells& cells)
      : cells(cells), consumer(cells.own.consumer), entries(consumer.metadata().entries) {
    if (is_thin()) read_staged();
    else load();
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
    float* const first_head = opaque(to.at(consumer.task().batch, head_of(consumer.task().unit, 0)));
    if (is_thin()) store_cells(first_head, grads);
    else store_rows(first_head, to.head_stride, grads);
  }

 private:
  __device__ bool is_thin() const { return kListsThinTiles && uniform(entries.thin_starts[0]) <= kThinEntries; }

  // How many entries the row has in the tile before the cell, if that is listed. One count serves each pair of cells.
  __device__ int rank_in_row(int cell) const {
    const u64 listed = cells.own.listed(side_of(cell));
    const int slot = cells.tile.first_slot + cell / 16 * 32;
    const u32 through_first = u32(listed >> slot) << (31 - column_of(cell / 2 * 2) % 32);
    return rank(listed, slot) + __popc(through_first) - 1 + cell % 2;
  }

  // That of a cell that is not listed is at most one off the list, and so within the metadata.
  __device__ int place_in_thin(int cell) const {
    return entries.thin_starts[own_row(side_of(cell))] + rank_in_row(cell);
  }

  __device__ u32 number_of(int cell) const {
    const u32 line = consumer.window_line(own_row(side_of(cell)));
    if (!kFindsByColumn) return entries.first[line] + rank_in_row(cell);
    const u32 word = consumer.window_line(own_row(0)) / kWordKeys;
    return entries.by_column[word * kTileSize + cells.slot_of(cell)].position_at(line);
  }

  __device__ u32 position_of(u32 number, u32 wanted) const {
    return kIsIndirect ? load_bits_if<4>(cells.own.plan.positions.entries + number, wanted, number) : number;
  }

  __device__ void read_staged() {
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) values[cell] = entries.thin.bias[place_in_thin(cell)];
  }

  // Only visible cells load anything.
  __device__ void load() {
    const u32 with_positions = kIsIndirect ? cells.visible_anew() : 0, with_values = cells.visible_anew();
    u32 positions[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      positions[cell] = position_of(number_of(cell), with_positions & Cells::bit_of(cell));
    const View<const float>& bias = cells.own.problem.bias;
    const HeadRows<const float> heads[2] = {{bias, consumer.task().batch, cells.head(0), 0},
                                            {bias, consumer.task().batch, cells.head(1), 0}};
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) {
      const float* const entry = heads[kPack > 8 ? side_of(cell) : 0][positions[cell]];
      values[cell] = __uint_as_float(load_bits_if<4>(entry, with_values & Cells::bit_of(cell), positions[cell]));
    }
  }

  __device__ void store_cells(float* head, const float (&grads)[kCells]) const {
    const u32 listed = cells.listed();
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      store_word_if(head + u32(entries.thin.positions[place_in_thin(cell)]), grads[cell], listed & Cells::bit_of(cell));
  }

  // Stores cost by the sector, so each instruction takes neighbouring entries of one row.
  __device__ void store_rows(float* first_head, i64 head_stride, float (&grads)[kCells]) const {
    constexpr int kAtOnce = kStageLines < kWarpSize ? kStageLines : kWarpSize;
#pragma unroll
    for (int side = 0; side < 2; side++) {
#pragma unroll
      for (int first = 0; first < kStageLines; first += kAtOnce) {
        spread_rows<kAtOnce>(grads + first / 2 + 2 * side, [&](int quad, int column, float grad) {
          const u32 row = own_row(side) / 8 * 8 + quad, slot = cells.tile.first_slot + first;
          const u64 listed = consumer.metadata().bits[consumer.window_line(row)];
          const u32 bits = listed >> slot, is_listed = bits & 1u << column;
          const u32 number =
              entries.first[consumer.window_line(row)] + rank(listed, slot) + __popc(bits & ~(~0u << column));
          store_word_if(first_head + row % kPack * head_stride + position_of(number, is_listed), grad, is_listed);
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
