// The three products, by wgmma. The caller begins products before each, and waits after. Dot products commit
// themselves.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "tile/matrix.cuh"
#include "tile/sums.cuh"

constexpr int kDepthStep = 16;

// A thread's sums for rows of `dim` channels.
__device__ constexpr int sums_for(int dim) { return ceil_div(dim, kPanelWidth) * kPanelWidth / 2; }

// The operand that starts at this line and channel. A descriptor's fields count in 16 bytes: the start, the distance
// between panels, and that between groups of 8 lines.
template <int kDim, int kLines, int kBytes>
__device__ inline u64 describe(const Matrix<kDim, kLines, kBytes>& matrix, int line, u32 channel) {
  using Lines = Matrix<kDim, kLines, kBytes>;
  constexpr u32 kSwizzleMode = kBytes == 128 ? 1 : 2;
  constexpr u32 kHigh = 8 * kBytes / 16 | kSwizzleMode << 30;
  const u32 start = Lines::place(0, channel / kVector) + line * kBytes;
  return u64(kHigh) << 32 | (shared_address(&matrix) / 16 + (start / 16 + (Lines::kPanelBytes / 16 << 16)));
}

// cells = left x right^T
template <int kDim>
__device__ inline void issue_dot_products(float (&cells)[kCells], const Matrix<kDim, kTileSize>& left,
                                          const Matrix<kDim, kStageLines>& right) {
  // Unrolled, the descriptors of two latent products would outgrow the uniform registers.
  constexpr int kUnrolled = kScatter && kShares > 1 ? kPanelWidth : kDim;
  multiply_shared<false, false>(cells, describe(left, 0, 0), describe(right, 0, 0));
#pragma unroll
  for (int channel = kDepthStep; channel < kUnrolled; channel += kDepthStep)
    multiply_shared<true, false>(cells, describe(left, 0, channel), describe(right, 0, channel));
#pragma unroll 1
  for (int panel = kUnrolled / kPanelWidth; kUnrolled < kDim && panel < left.kPanels; panel++) {
#pragma unroll
    for (int channel = 0; channel < kPanelWidth; channel += kDepthStep)
      multiply_shared<true, false>(cells, describe(left, 0, channel) + panel * (left.kPanelBytes / 16),
                                   describe(right, 0, channel) + panel * (right.kPanelBytes / 16));
  }
  commit_products();
}

// A band's held lines, as left operands that stay in registers. That halves what a dot product reads.
template <int kDim>
struct Operands {
  static constexpr int kSteps = ceil_div(kDim, kDepthStep);
  u32 steps[kSteps][4];

  __device__ void load(const Matrix<kDim, kTileSize>& lines) {
    const u32 row = down_first(lines, own_row(0) / 16 * 16);
#pragma unroll
    for (int step = 0; step < kSteps; step++)
      load_matrices(steps[step], lines.moved(row, 0, step * kDepthStep / kVector));
  }

  // Must follow the loop that multiplies them. Unless something else reads them later, ptxas 13.0 takes a product in a
  // loop for their last use, and overwrites them. It cannot tell that `nowhere` is null.
  __device__ void keep_until_here(void* nowhere) const {
#pragma unroll
    for (const auto& [x, y, z, w] : steps) store_vector_if(nowhere, {x, y, z, w}, nowhere != nullptr);
  }
};

template <int kDim>
__device__ inline void issue_dot_products(float (&cells)[kCells], const Operands<kDim>& left,
                                          const Matrix<kDim, kStageLines>& right) {
  multiply_registers<false, false, kCells>(cells, left.steps[0], describe(right, 0, 0));
#pragma unroll
  for (int step = 1; step < left.kSteps; step++)
    multiply_registers<true, false, kCells>(cells, left.steps[step], describe(right, 0, step * kDepthStep));
  commit_products();
}

// sums += weights x lines, for half of the lines. The first half runs beside the exponentials of the second.
template <int kSums, int kDim>
__device__ inline void issue_weighted_half(float (&sums)[kSums], const HalfWeights& weights,
                                           const Matrix<kDim, kStageLines>& lines, int half, int first_channel = 0) {
  constexpr int kRest = kSums % kMostSums, kWhole = kSums - kRest;
#pragma unroll
  for (int step = 0; step < kHalfLines / kDepthStep; step++) {
    const u64 first = describe(lines, half * kHalfLines + step * kDepthStep, first_channel);
    const auto from = [&](int sum) { return first + lines.place(0, 2 * sum / kVector) / 16; };
#pragma unroll
    for (int sum = 0; sum < kWhole; sum += kMostSums)
      multiply_registers<true, true, kMostSums>(sums + sum, weights.words + 4 * step, from(sum));
    if constexpr (kRest > 0)
      multiply_registers<true, true, kRest>(sums + kWhole, weights.words + 4 * step, from(kWhole));
  }
}

// sums (+)= weights^T x lines
template <bool kAccumulate, int kSums, int kDim>
__device__ inline void issue_transposed(float (&sums)[kSums], const CellMatrix& weights,
                                        const Matrix<kDim, kTileSize>& lines, int first_channel) {
  multiply_shared<kAccumulate, true>(sums, describe(weights, 0, 0), describe(lines, 0, first_channel));
#pragma unroll
  for (int line = kDepthStep; line < kTileSize; line += kDepthStep)
    multiply_shared<true, true>(sums, describe(weights, line, 0), describe(lines, line, first_channel));
}

// Lets products read what this thread has stored to shared memory, once the threads have met.
__device__ inline void publish_stores() { fence_for_tensor_cores(); }
