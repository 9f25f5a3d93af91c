// Which of a thread's cells of a tile are visible entries, and the options that apply to them.
#pragma once
#include "tile/back_end.cuh"

// A listed plan's bits already allow for its masks, which do not include an attention mask.
constexpr bool kMasksCells = kHasMasks && !kIsListed;

// A thread's two lines, and what the options make of them, for a whole task.
struct OwnLines {
  const Problem& problem;
  const TilePlan& plan;
  const Consumer& consumer;
  u32 dropout_words[2];

  __device__ OwnLines(const Problem& problem, const TilePlan& plan, const Consumer& consumer)
      : problem(problem), plan(plan), consumer(consumer) {
#pragma unroll
    for (int side = 0; kHasDropout && side < 2; side++) {
      const auto [batch, head, line] = consumer.site(own_row(side));
      const Dropout& dropout = problem.dropout;
      dropout_words[side] = kIsKeyPass ? dropout.key_word(line) : dropout.row_word(batch * problem.heads + head, line);
    }
  }

  // These are of the current stage.
  __device__ u64 listed(int side) const { return consumer.metadata().bits[consumer.window_line(own_row(side))]; }

  __device__ bool is_kept(int cell) const {
#if HAS_DROPOUT
    const uint2 pair = *reinterpret_cast<const uint2*>(consumer.metadata().dropout_words + column_of(cell / 2 * 2));
    return problem.dropout.keeps(dropout_words[side_of(cell)], cell % 2 ? pair.y : pair.x);
#else
    return true;
#endif
  }

  __device__ float dropout(int cell) const { return is_kept(cell) ? problem.gain() : 0; }
};

class Cells {
  static constexpr u32 kSpareBits = kParts == 1 ? 0 : kParts == 2 ? 0xf0f0f0f0 : 0xfffff0f0;  // see `bit_of`

  const Problem& problem;
  const Consumer& consumer;
  u32 visible;                 // a bit for each cell
  int lines[2], first_column;  // read for each tile, or what follows from them would hold registers all along

 public:
  const OwnLines& own;
  const Tile& tile;

  // Meant to run while the tile's first products do.
  __device__ Cells(const OwnLines& own, const Tile& tile)
      : problem(own.problem), consumer(own.consumer), own(own), tile(tile) {
    lines[0] = line(0), lines[1] = line(1);
    first_column = kNeedsColumns ? consumer.metadata().columns[0] + slot_of(0) : 0;
    const auto part = [&](int side) { return (own.listed(side) & kept_keys(side)) >> tile.first_slot; };
    visible = own_bits(part(0), part(1)) | kSpareBits;
    if (kMasksCells && problem.masks.is_causal) hide_later_keys();
    if (kMasksCells && problem.masks.attention.data) hide_masked_pairs();
  }

  // A thread's cells are two bits from each byte of its rows' words. Four rotations interleave them in one register.
  __device__ static constexpr u32 bit_of(int cell) { return 1u << (cell / 4 % 4 * 8 + cell / 16 * 4 + cell % 4); }

  __device__ u32 listed() const { return own_bits(own.listed(0) >> tile.first_slot, own.listed(1) >> tile.first_slot); }
  __device__ u32 is_visible(int cell) const { return visible & bit_of(cell); }
  __device__ void hide_if(int cell, bool is_hidden) { visible &= is_hidden ? ~bit_of(cell) : ~0u; }

  // A copy that ptxas cannot see through. Within a basic block it would test each bit once for all uses, and run out of
  // predicates. The branch for thin tiles ends the block.
  __device__ u32 visible_anew() const {
    return kListsThinTiles ? visible : __shfl_sync(kWholeWarp, visible, lane_in_warp());
  }

  // Sets the cells that are not visible to `value`. Full tiles skip the work.
  __device__ void hide(float (&cells)[kCells], float value) const {
    if (tile.is_full || __all_sync(kWholeWarp, visible == ~0u)) return;
#pragma unroll
    for (int bit = 0; bit < 32; bit++) {  // in the order of the bits, which then load seven predicates at a time
      const int cell = bit / 8 * 4 + bit / 4 % 2 * 16 + bit % 4;
      if (cell < kCells) cells[cell] = is_visible(cell) ? cells[cell] : value;
    }
  }

  __device__ int slot_of(int cell) const { return tile.first_slot + column_of(cell); }

  __device__ int head(int side) const { return consumer.head_of_cell(2 * side, tile.repeat); }

  struct Pair {
    int row, key;
  };

  // It means nothing for a cell that is not listed, and the column only in variants that need columns.
  __device__ Pair pair_at(int cell) const {
    const int listed_column = kNeedsColumns ? consumer.metadata().columns[slot_of(cell)] : 0;
    const int other = kIsMarked ? first_column + (column_of(cell) - column_of(0)) : listed_column;
    return kIsKeyPass ? Pair{other, lines[side_of(cell)]} : Pair{lines[side_of(cell)], other};
  }

 private:
  __device__ static u32 own_bits(u64 first_row, u64 second_row) {
    const auto pairs = [](u32 half, int place) { return __funnelshift_r(half, half, 2 * lane_in_quad() - place); };
    const u32 early = blend(pairs(first_row, 0), pairs(second_row, 2), 0x33333333);
    const u32 late = blend(pairs(first_row >> 32, 4), pairs(second_row >> 32, 6), 0x33333333);
    return blend(early, late, 0x0f0f0f0f);
  }

  __device__ int line(int side) const { return max(consumer.site(own_row(side)).line, 0); }

  // Key padding, as a word like the plan's.
  __device__ u64 kept_keys(int side) const {
    if (!kMasksCells || !problem.masks.key_padding) return ~0ull;
    const auto keeps = [&](int key) { return problem.masks.keeps_key(consumer.task().batch, key); };
    if (kIsKeyPass) return keeps(lines[side]) ? ~0ull : 0;
    const int* keys = consumer.metadata().columns + lane_in_warp();
    return __ballot_sync(kWholeWarp, keeps(keys[0])) | u64(__ballot_sync(kWholeWarp, keeps(keys[kWarpSize])))
                                                           << kWarpSize;
  }

  // Calls `visit(cell, side, row, key)` for every cell. Only cheap visits are worth unrolling all the way.
  template <int kUnroll, typename Visit>
  __device__ void for_each_cell(Visit visit) const {
#pragma unroll kUnroll
    for (int first = 0; first < kCells; first += 4) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int other = kMasksCells ? consumer.metadata().columns[slot_of(first + i)] : 0;
        visit(first + i, side_of(i), kIsKeyPass ? other : lines[side_of(i)], kIsKeyPass ? lines[side_of(i)] : other);
      }
    }
  }

  // How far past its row a cell of the band may lie, where lines and columns are consecutive.
  __device__ i64 furthest_key() const {
    const i64 first_line = consumer.site(0).line, first_column = consumer.metadata().columns[0];
    return (kIsKeyPass ? first_line - first_column : first_column - first_line) + kTileSize - 1;
  }

  __device__ void hide_later_keys() {
    const int reach = problem.masks.reach(consumer.task().batch);
    if (kIsMarked && furthest_key() <= reach) return;
    for_each_cell<8>([&](int cell, int, int row, int key) { hide_if(cell, key - row > reach); });
  }

  __device__ void hide_masked_pairs() {
    const int batch = consumer.task().batch, heads[2] = {head(0), head(1)};
    for_each_cell<2>([&](int cell, int side, int row, int key) {
      hide_if(cell, !problem.masks.keeps_pair(batch, heads[side], row, key));
    });
  }
};
