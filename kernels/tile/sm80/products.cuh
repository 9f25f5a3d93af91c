// The three products, by mma.sync. Each warp multiplies its own 16 rows, and is done when a function returns.
#pragma once
#include "ptx/mma.cuh"
#include "tile/matrix.cuh"
#include "tile/sums.cuh"

constexpr int kStepVectors = 2;  // the depth of one instruction

__device__ inline void begin_products() {}
__device__ inline void commit_products() {}
template <int kBatchesLeft = 0>
__device__ inline void wait_for_products() {}
template <typename Registers>
__device__ inline void pin(Registers&) {}
__device__ inline void publish_stores() {}

// A thread's sums for rows of `dim` channels.
__device__ constexpr int sums_for(int dim) { return ceil_div(dim, 32) * 16; }

// Rounds floats to TF32.
template <int kCount>
__device__ inline void make_operands(u32 (&words)[kCount]) {
#pragma unroll
  for (int i = 0; kIsTf32 && i < kCount; i++) words[i] = round_to_tf32(__uint_as_float(words[i]));
}

// A warp's 16 held lines, as left operands that stay in registers.
template <int kDim>
struct Operands {
  u32 steps[ceil_div(kDim, 4 * kVector) * 2][4];

  __device__ void load(const Element* row, int side) {
#pragma unroll
    for (int step = 0; step * kStepVectors * kVector < kDim; step += 2) {
      const int channel = (step * kStepVectors + opaque(lane_in_quad())) * kVector;
      const uint4 vector = transposed_in_quad(load_vector_if(row + channel, channel < kDim));
      u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
      make_operands(words);
#pragma unroll
      for (int i = 0; i < 4; i++) steps[step + i / 2][i % 2 * 2 + side] = words[i];
    }
  }
};

template <int kDim>
__device__ inline void get_left(u32 (&words)[4], const Operands<kDim>& held, int step) {
#pragma unroll
  for (int i = 0; i < 4; i++) words[i] = held.steps[step][i];
}

template <int kDim>
__device__ inline void get_left(u32 (&words)[4], const Matrix<kDim, kTileSize>& held, int step) {
  load_matrices(words, held.moved(down_first(held, own_row(0) / 16 * 16), 0, step * kStepVectors));
  make_operands(words);
}

// cells = left x right^T
template <typename Held, int kDim>
__device__ inline void issue_dot_products(float (&cells)[kCells], const Held& left,
                                          const Matrix<kDim, kStageLines>& right) {
  const u32 start = along_first(right);
#pragma unroll
  for (int cell = 0; cell < kCells; cell++) cells[cell] = 0;
#pragma unroll
  for (int step = 0; step * kStepVectors * kVector < kDim; step++) {
    u32 rows[4], columns[4];
    get_left(rows, left, step);
#pragma unroll
    for (int line = 0; line < kStageLines; line += 16) {
      load_matrices(columns, right.moved(start, line, step * kStepVectors));
      make_operands(columns);
      multiply_add(cells + line / 2, rows, columns), multiply_add(cells + line / 2 + 4, rows, columns + 2);
    }
  }
}

// sums += left x 16 lines of 16-bit values
template <int kSums, int kDim, int kLines>
__device__ inline void add_lines(float (&sums)[kSums], const u32* left, const Matrix<kDim, kLines>& lines, int first) {
#pragma unroll
  for (int channel = 0; channel < kDim; channel += 16) {
    u32 right[4];
    load_transposed(right, lines.moved(down_first(lines), first, channel / kVector));
    multiply_add(sums + channel / 2, left, right), multiply_add(sums + channel / 2 + 4, left, right + 2);
  }
}

// sums += cells x 8 lines of floats. A thread has the cells of two neighbouring lines where the instruction expects
// lines four apart, so it reads just those lines for the other operand too.
template <int kSums, int kDim, int kLines>
__device__ inline void add_floats(float (&sums)[kSums], const u32* cells, const Matrix<kDim, kLines>& lines,
                                  int first) {
  const u32 left[4] = {cells[0], cells[2], cells[1], cells[3]}, own_channel = lane_in_warp() / 4;
#pragma unroll
  for (int channel = 0; channel < kDim; channel += 8) {
    u32 right[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 start = lines.place(column_of(i), own_channel / kVector) + own_channel % kVector * sizeof(float);
      right[i] = *reinterpret_cast<const u32*>(lines.bytes + lines.moved(start, first, channel / kVector));
    }
    make_operands(right);
    multiply_add(sums + channel / 2, left, right);
  }
}

// sums += weights x lines, for half of the lines.
template <int kSums, int kDim>
__device__ inline void issue_weighted_half(float (&sums)[kSums], const HalfWeights& weights,
                                           const Matrix<kDim, kStageLines>& lines, int half, int = 0) {
#pragma unroll
  for (int step = 0; step < sizeof(weights) / kVectorBytes; step++) {
    const int first = half * kHalfLines + step * kStepVectors * kVector;
    if constexpr (kIsTf32) add_floats(sums, weights.words + 4 * step, lines, first);
    else add_lines(sums, weights.words + 4 * step, lines, first);
  }
}

// sums (+)= weights^T x lines
template <bool kAccumulate, int kSums, int kDim>
__device__ inline void issue_transposed(float (&sums)[kSums], const CellMatrix& weights,
                                        const Matrix<kDim, kTileSize>& lines, int) {
#pragma unroll
  for (int i = 0; !kAccumulate && i < kSums; i++) sums[i] = 0;
#pragma unroll
  for (int first = 0; first < kTileSize; first += 16) {
    u32 left[4];
    load_transposed(left, weights.moved(along_first(weights, own_row(0) / 16 * kStepVectors), first, 0));
    add_lines(sums, left, lines, first);
  }
}
