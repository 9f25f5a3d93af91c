// Which of a thread's cells of a tile are visible entries, and the options that apply to them.
#pragma once
#include "tile/back_end.cuh"

// The factor from a cell, after `add_bias`, to its score.
__device__ inline float cell_scale(const Problem& problem) { return kHasBias ? 1 : problem.scale; }

// A listed plan's bits already allow for its masks, which do not include an attention mask.
constexpr bool kMasksCells = kHasMasks && !kIsListed;

class Cells {
  static constexpr u32 kSpareBits = kParts == 1 ? 0 : kParts == 2 ? 0xf0f0f0f0 : 0xfffff0f0;  // see `bit_of`

  const Problem& problem;
  const TilePlan& plan;
  const Consumer& consumer;
  const Tile& tile;
  u64 listed[2];  // the plan's words for this thread's two rows
  int first_position[2];
  u32 visible, undropped = 0;  // a bit for each cell

 public:
  // Meant to run while the tile's first products do.
  __device__ Cells(const Problem& problem, const TilePlan& plan, const Consumer& consumer, const Tile& tile)
      : problem(problem), plan(plan), consumer(consumer), tile(tile) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int line = consumer.window_line(own_row(side));
      listed[side] = consumer.metadata().bits[line];
      if (kNeedsPositions && !kPositionsFromRuns)
        first_position[side] = __ldg(plan.first_positions + i64(tile.index) * kWindowLines + line);
    }
    const auto part = [&](int side) { return (listed[side] & kept_keys(side)) >> tile.first_slot; };
    visible = own_bits(part(0), part(1)) | kSpareBits;
    if (kMasksCells && problem.masks.is_causal) hide_later_keys();
    if (kMasksCells && problem.masks.attention.data) hide_masked_pairs();
    if (kHasDropout) draw_dropout();
  }

  __device__ bool is_visible(int cell) const { return visible & bit_of(cell); }
  __device__ bool is_kept(int cell) const { return !kHasDropout || undropped & bit_of(cell); }
  __device__ float dropout(int cell) const { return is_kept(cell) ? problem.gain() : 0; }

  __device__ void add_bias(float (&cells)[kCells]) {
    const PerEntry<const float> biases = per_entry(problem.bias);
#pragma unroll
    for (int cell = 0; kHasBias && cell < kCells; cell++) {
      const float bias = __ldg(biases[cell]);
      cells[cell] = masked_score(cells[cell], problem.scale, bias, true);
      if (bias == -infinity()) visible &= ~bit_of(cell);
    }
  }

  // Sets the cells that are not visible to `value`. Full tiles skip the work.
  __device__ void hide(float (&cells)[kCells], float value) const {
    if (__all_sync(kWholeWarp, visible == ~0u)) return;
#pragma unroll
    for (int bit = 0; bit < 32; bit++) {  // in the order of the bits, which then load seven predicates at a time
      const int cell = bit / 8 * 4 + bit / 4 % 2 * 16 + bit % 4;
      if (cell < kCells) cells[cell] = is_visible(cell) ? cells[cell] : value;
    }
  }

  // A [batch, head, entry] tensor by cell. Cells that are not entries get some valid place, so loads need no branch.
  template <typename Scalar>
  struct PerEntry {
    const Cells& cells;
    Scalar* heads[2];
    i64 stride;

    __device__ Scalar* operator[](int cell) const {
      return heads[side_of(cell)] + cells.position(cell, side_of(cell)) * stride;
    }
  };

  template <typename Scalar>
  __device__ PerEntry<Scalar> per_entry(const View<Scalar>& tensor) const {
    return {*this,
            {tensor.at(consumer.task().batch, head(0)), tensor.at(consumer.task().batch, head(1))},
            tensor.row_stride};
  }

 private:
  // A thread's cells are two bits from each byte of its rows' words. Four rotations interleave them in one register.
  __device__ static constexpr u32 bit_of(int cell) { return 1u << (cell / 4 % 4 * 8 + cell / 16 * 4 + cell % 4); }

  __device__ static u32 own_bits(u64 first_row, u64 second_row) {
    const auto pairs = [](u32 half, int place) { return __funnelshift_r(half, half, 2 * lane_in_quad() - place); };
    const u32 early = blend(pairs(first_row, 0), pairs(second_row, 2), 0x33333333);
    const u32 late = blend(pairs(first_row >> 32, 4), pairs(second_row >> 32, 6), 0x33333333);
    return blend(early, late, 0x0f0f0f0f);
  }

  __device__ int slot_of(int cell) const { return tile.first_slot + column_of(cell); }
  __device__ int line(int side) const { return max(consumer.site(own_row(side)).line, 0); }

  __device__ int head(int side) const {
    const Task& task = consumer.task();
    return kIsKeyPass ? task.unit * task.repeats + tile.repeat : head_of(task.unit, own_row(side));
  }

  __device__ static int rank(u64 bits, int bit) { return __popcll(bits & ((1ull << bit) - 1)); }

  __device__ int position(int cell, int side) const {
#if POSITIONS_FROM_RUNS
    const StageMetadata& metadata = consumer.metadata();
    const int row = kIsKeyPass ? consumer.band * kTileSize + slot_of(cell) : consumer.window_line(own_row(side));
    const int earlier = kIsKeyPass ? rank(metadata.row_bits[row], own_row(side)) : rank(listed[side], slot_of(cell));
    const u32 position = metadata.first_positions[row] + earlier;
    return kHasBias ? min(position, plan.runs.last_position) : position;
#else
    return __ldg(plan.positions + (first_position[side] + rank(listed[side], slot_of(cell))));
#endif
  }

  // Key padding, as a word like the plan's.
  __device__ u64 kept_keys(int side) const {
    if (!kMasksCells || !problem.masks.key_padding) return ~0ull;
    const auto keeps = [&](int key) { return problem.masks.keeps_key(consumer.task().batch, key); };
    if (kIsKeyPass) return keeps(line(side)) ? ~0ull : 0;
    const int* keys = consumer.metadata().columns + lane_in_warp();
    return __ballot_sync(kWholeWarp, keeps(keys[0])) | u64(__ballot_sync(kWholeWarp, keeps(keys[kWarpSize])))
                                                           << kWarpSize;
  }

  // Calls `visit(cell, side, row, key)` for every cell. Only cheap visits are worth unrolling all the way.
  template <int kUnroll, typename Visit>
  __device__ void for_each_cell(Visit visit) const {
    const int own[2] = {line(0), line(1)};
#pragma unroll kUnroll
    for (int first = 0; first < kCells; first += 4) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int other = kMasksCells ? consumer.metadata().columns[slot_of(first + i)] : 0;
        visit(first + i, side_of(i), kIsKeyPass ? other : own[side_of(i)], kIsKeyPass ? own[side_of(i)] : other);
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
    for_each_cell<8>([&](int cell, int, int row, int key) { visible &= key - row <= reach ? ~0u : ~bit_of(cell); });
  }

  __device__ void hide_masked_pairs() {
    const int batch = consumer.task().batch, heads[2] = {head(0), head(1)};
    for_each_cell<2>([&](int cell, int side, int row, int key) {
      visible &= problem.masks.keeps_pair(batch, heads[side], row, key) ? ~0u : ~bit_of(cell);
    });
  }

  __device__ void draw_dropout() {
    const int first = consumer.task().batch * problem.heads, slices[2] = {first + head(0), first + head(1)};
    for_each_cell<4>([&](int cell, int side, int, int) {
      undropped |= problem.dropout.keeps(slices[side], position(cell, side)) ? bit_of(cell) : 0;
    });
  }
};
