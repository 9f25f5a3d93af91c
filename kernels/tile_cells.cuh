// Which of a thread's 32 cells of a tile are visible entries, and the options that apply to them.
#pragma once
#include "tile_consumer.cuh"

// The factor from a cell, after `add_bias`, to its score.
__device__ inline float cell_scale(const Problem& problem) { return kHasBias ? 1 : problem.scale; }

class Cells {
  const Problem& problem;
  const Plan& plan;
  const Consumer& consumer;
  const Tile& tile;
  u64 listed[2];  // the plan's words for this thread's two rows
  int first_position[2];
  u32 visible, undropped = 0;  // a bit for each cell

 public:
  // Meant to run while the tile's first products do.
  __device__ Cells(const Problem& problem, const Plan& plan, const Consumer& consumer, const Tile& tile)
      : problem(problem), plan(plan), consumer(consumer), tile(tile) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int line = consumer.window_line(own_row(side));
      listed[side] = consumer.notes().bits[line];
      if (kNeedsPositions) first_position[side] = __ldg(plan.first_positions + i64(tile.index) * kWindowLines + line);
    }
    visible = own_bits(listed[0] & kept_keys(0), listed[1] & kept_keys(1));
    if (kHasMasks && problem.masks.depends_on_row()) hide_masked_pairs();
    if (kHasDropout) draw_dropout();
  }

  __device__ bool is_visible(int cell) const { return visible & bit_of(cell); }
  __device__ float dropout(int cell) const { return !kHasDropout ? 1 : undropped & bit_of(cell) ? problem.dropout.gain : 0; }

  __device__ void add_bias(float (&cells)[kCells]) {
#pragma unroll
    for (int cell = 0; kHasBias && cell < kCells; cell++) {
      const float bias = __ldg(per_entry(problem.bias, cell));
      cells[cell] = masked_score(cells[cell], problem.scale, bias, true);
      if (bias == -infinity()) visible &= ~bit_of(cell);
    }
  }

  // Sets the cells that are not visible to `value`. Full tiles skip the work.
  __device__ void hide(float (&cells)[kCells], float value) const {
    if (__all_sync(kWholeWarp, visible == ~0u)) return;
#pragma unroll
    for (int bit = 0; bit < kCells; bit++) {  // in the order of the bits, which then load seven predicates at a time
      const int cell = bit / 8 * 4 + bit / 4 % 2 * 16 + bit % 4;
      cells[cell] = is_visible(cell) ? cells[cell] : value;
    }
  }

  // A visible cell's place in a [batch, head, entry] tensor. The others get a valid one, so loads need no branch.
  template <typename Scalar>
  __device__ Scalar* per_entry(const View<Scalar>& tensor, int cell) const {
    return tensor.at(consumer.task().batch, head(side_of(cell)), position(cell));
  }

 private:
  // A thread's cells are two bits from each byte of its rows' words. Four shifts interleave them in one register.
  __device__ static constexpr u32 bit_of(int cell) { return 1u << (cell / 4 % 4 * 8 + cell / 16 * 4 + cell % 4); }

  __device__ static u32 own_bits(u64 first_row, u64 second_row) {
    const auto pairs = [](u32 half) { return half >> 2 * lane_in_quad() & 0x03030303u; };
    return pairs(first_row) | pairs(second_row) << 2 | pairs(first_row >> 32) << 4 | pairs(second_row >> 32) << 6;
  }

  __device__ int line(int side) const { return consumer.site(own_row(side)).line; }

  __device__ int head(int side) const {
    const Task& task = consumer.task();
    return kIsKeyPass ? task.unit * task.repeats + tile.repeat : head_of(task.unit, own_row(side));
  }

  __device__ int position(int cell) const {
    const int side = side_of(cell);
    const int rank = __popcll(listed[side] & ((1ull << column_of(cell)) - 1));
    return is_visible(cell) ? __ldg(plan.positions + first_position[side] + rank) : 0;
  }

  // Key padding, as a word like the plan's.
  __device__ u64 kept_keys(int side) const {
    if (!kHasMasks || !problem.masks.key_padding) return ~0ull;
    const auto keeps = [&](int key) { return problem.masks.keeps_key(consumer.task().batch, key); };
    if (kIsKeyPass) return keeps(max(line(side), 0)) ? ~0ull : 0;
    const int* keys = consumer.notes().columns + lane_in_warp();
    return __ballot_sync(kWholeWarp, keeps(keys[0])) | u64(__ballot_sync(kWholeWarp, keeps(keys[kWarpSize]))) << kWarpSize;
  }

  __device__ void hide_masked_pairs() {
    const int batch = consumer.task().batch;
    const int own[2] = {max(line(0), 0), max(line(1), 0)}, heads[2] = {head(0), head(1)};
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) {
      const int side = side_of(cell), other = consumer.notes().columns[column_of(cell)];
      const int row = kIsKeyPass ? other : own[side], key = kIsKeyPass ? own[side] : other;
      if (!problem.masks.keeps_pair(batch, heads[side], row, key)) visible &= ~bit_of(cell);
    }
  }

  __device__ void draw_dropout() {
    const int first_slice = consumer.task().batch * problem.heads;
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      if (problem.dropout.keeps(first_slice + head(side_of(cell)), position(cell))) undropped |= bit_of(cell);
  }
};
