// Matrices of 64 lines in shared memory, swizzled as the tensor cores want them, and the three products on them.
#pragma once
#include "ptx/hopper.cuh"
#include "common/problem.cuh"
#include "ptx/wgmma.cuh"

constexpr int kTileSize = 64;
constexpr int kDepthStep = 16;
constexpr int kCells = kTileSize * kTileSize / kWarpgroupSize;  // a thread's share of a tile
constexpr int kHalfCells = kCells / 2;

// Lines wider than 64 values are stored as panels, one after the other.
template <int kWidth>
struct alignas(1024) Matrix {
  static_assert(kWidth == 32 || kWidth == 64 || kWidth == 128, "swizzles exist for lines of 64 and 128 bytes");
  static constexpr int kPanelWidth = kWidth < 64 ? kWidth : 64, kPanels = kWidth / kPanelWidth;
  static constexpr int kLineVectors = kPanelWidth / kVector;
  static constexpr int kLineBytes = kLineVectors * kVectorBytes;
  static constexpr int kPanelBytes = kTileSize * kLineBytes;

  char bytes[kTileSize * kWidth * sizeof(Element)];

  // Where a line's 16-byte vector lies.
  __device__ static u32 place(u32 line, u32 vector) {
    const u32 swizzle = kLineBytes == 128 ? line % 8 : line / 2 % 4;
    return vector / kLineVectors * kPanelBytes + line * kLineBytes + (vector % kLineVectors ^ swizzle) * kVectorBytes;
  }

  // Descriptors for one step of a product whose depth runs along the lines, or across them.
  __device__ u64 along_lines(int step) const {
    const int vector = step * kDepthStep / kVector;
    return describe(vector / kLineVectors * kPanelBytes + vector % kLineVectors * kVectorBytes);
  }
  __device__ u64 across_lines(int step) const { return describe(step * kDepthStep * kLineBytes); }

  // Its fields count in 16 bytes: the start, the distance between panels, and that between groups of 8 lines.
  __device__ u64 describe(int start) const {
    constexpr u32 kSwizzleMode = kLineBytes == 128 ? 1 : 2;
    constexpr u32 kHigh = 8 * kLineBytes / 16 | kSwizzleMode << 30;
    return u64(kHigh) << 32 | (shared_address(bytes) / 16 + (start / 16 + (kPanelBytes / 16 << 16)));
  }
};

// Half of a thread's cells, as the left operand of two steps of a further product.
struct HalfWeights {
  u32 words[kHalfCells / 2];

  __device__ void pack(const float* cells) {
#pragma unroll
    for (int i = 0; i < kHalfCells / 2; i++) words[i] = pack_pair<Element>(cells[2 * i], cells[2 * i + 1]);
    pin(words);
  }
};

// The caller begins products before each of these, and waits after. Whole products commit themselves.

// cells = left x right^T
template <int kDepth, int kWidth>
__device__ inline void issue_dot_products(float (&cells)[kCells], const Matrix<kWidth>& left,
                                          const Matrix<kWidth>& right) {
  multiply_shared<false, false>(cells, left.along_lines(0), right.along_lines(0));
#pragma unroll
  for (int step = 1; step < ceil_div(kDepth, kDepthStep); step++)
    multiply_shared<true, false>(cells, left.along_lines(step), right.along_lines(step));
  commit_products();
}

// sums += weights x lines, for half of the lines. The first half runs beside the exponentials of the second.
template <int kWidth>
__device__ inline void issue_weighted_half(float (&sums)[kWidth / 2], const HalfWeights& weights,
                                           const Matrix<kWidth>& lines, int half) {
  multiply_registers(sums, weights.words, lines.across_lines(2 * half));
  multiply_registers(sums, weights.words + 4, lines.across_lines(2 * half + 1));
}

// sums = weights^T x lines
template <int kWidth>
__device__ inline void issue_transposed_sum(float (&sums)[kWidth / 2], const Matrix<kTileSize>& weights,
                                            const Matrix<kWidth>& lines) {
  multiply_shared<false, true>(sums, weights.across_lines(0), lines.across_lines(0));
#pragma unroll
  for (int step = 1; step < kTileSize / kDepthStep; step++)
    multiply_shared<true, true>(sums, weights.across_lines(step), lines.across_lines(step));
  commit_products();
}

// A thread's two rows of a product are `own_row(0)` and `own_row(1)`; it shares them with the rest of its quad.
__device__ inline int lane_in_quad() { return threadIdx.x % 4; }
__device__ inline int own_row(int side) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + lane_in_warp() / 4 + 8 * side;
}
__device__ constexpr int side_of(int cell) { return cell / 2 % 2; }
__device__ inline int column_of(int cell) { return cell / 4 * 8 + lane_in_quad() * 2 + cell % 2; }

// Eight lines of a panel, through which a warp passes its sums so as to store whole cache lines.
template <int kWidth>
struct alignas(128) EpilogueBuffer {
  using Lines = Matrix<kWidth>;
  static constexpr int kLinesAtOnce = kWarpSize / Lines::kLineVectors, kRounds = 8 / kLinesAtOnce;

  char bytes[8 * Lines::kLineBytes];

  // Which of the eight lines this lane reads in a round, and the channel within the panel that it starts at.
  __device__ static int line(int round) { return round * kLinesAtOnce + lane_in_warp() / Lines::kLineVectors; }
  __device__ static int channel() { return lane_in_warp() % Lines::kLineVectors * kVector; }

  __device__ void write(const float (&sums)[kWidth / 2], int side, int panel, float factor) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < Lines::kLineVectors; first += 4) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float* pair = sums + 4 * (panel * Lines::kLineVectors + first + i) + 2 * side;
        words[i] = pack_pair<Element>(pair[0] * factor, pair[1] * factor);
      }
      store_matrices(shared_address(bytes) + Lines::place(lane_in_warp() % 8, first + lane_in_warp() / 8), words);
    }
    __syncwarp();
  }

  __device__ uint4 read(int round) const {
    return *reinterpret_cast<const uint4*>(bytes + Lines::place(line(round), channel() / kVector));
  }
};

// Writes the first kDim sums of one row in float32, times `factor`.
template <int kDim, int kSums>
__device__ inline void store_sums(float* row, const float (&sums)[kSums], int side, float factor) {
#pragma unroll
  for (int cell = 2 * side; cell < kDim / 2; cell += 4)
    *reinterpret_cast<float2*>(row + column_of(cell)) = {sums[cell] * factor, sums[cell + 1] * factor};
}

// Not finite if any of the values is not.
template <int kCount>
__device__ inline float checksum(const float (&values)[kCount]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; i++) sums[i % 4] += values[i];
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}
