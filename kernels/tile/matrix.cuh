// Matrices in shared memory, swizzled as the tensor cores want them.
#pragma once
#include "tile/layout.cuh"

// Lines are cut into panels of 128 bytes, or of 64 if no line is longer. Zeros fill up the last.
constexpr int kLineBytes = (kKeyDim > kValueDim ? kKeyDim : kValueDim) * sizeof(Element) <= 64 ? 64 : 128;
constexpr int kLineVectors = kLineBytes / kVectorBytes, kPanelWidth = kLineVectors * kVector;

// The panels are stored one after the other.
template <int kDim, int kLines, int kBytes = kLineBytes>
struct alignas(1024) Matrix {
  static constexpr int kVectors = kBytes / kVectorBytes;  // in a line of a panel
  static constexpr int kPanels = ceil_div(kDim, kVectors* kVector), kPanelBytes = kLines * kBytes;

  char bytes[kPanels * kPanelBytes];

  // Where a line's 16-byte vector lies.
  __device__ static u32 place(u32 line, u32 vector) {
    const u32 swizzle = kBytes == 128 ? line % 8 : line / 2 % 4;
    return vector / kVectors * kPanelBytes + line * kBytes + (vector % kVectors ^ swizzle) * kVectorBytes;
  }

  // From an address, whole eights of `lines` down and `vectors` on. Those share no bit with its own vector's number.
  __device__ static u32 moved(u32 address, int lines, int vectors) {
    return (address ^ vectors % kVectors * kVectorBytes) + (vectors / kVectors * kPanelBytes + lines * kBytes);
  }
};

// This lane's row of four matrices that cover 16 lines of two vectors: the lines change first, or the vectors.
template <typename Lines>
__device__ inline u32 down_first(const Lines& lines, int first_line = 0) {
  return shared_address(&lines) + lines.place(first_line + lane_in_warp() % 16, lane_in_warp() / 16);
}

template <typename Lines>
__device__ inline u32 along_first(const Lines& lines, int first_vector = 0) {
  const int line = lane_in_warp() / 16 * 8 + lane_in_warp() % 8;
  return shared_address(&lines) + lines.place(line, first_vector + lane_in_warp() / 8 % 2);
}

// The two matrices of a band or a stage: queries or keys, and output gradients or values. Without `kHasBoth`, the
// second is the first channels of the first.
template <int kLines, bool kHasBoth>
struct LinePair {
  using KeyLike = Matrix<kKeyDim, kLines>;
  using ValueLike = Matrix<kValueDim, kLines>;

  alignas(KeyLike) char bytes[sizeof(KeyLike) + kHasBoth * sizeof(ValueLike)];

  __device__ KeyLike& key_like() { return *reinterpret_cast<KeyLike*>(bytes); }
  __device__ ValueLike& value_like() { return *reinterpret_cast<ValueLike*>(bytes + kHasBoth * sizeof(KeyLike)); }
};

using StreamedLines = LinePair<kStageLines, !kValueIsKey>;

// For a pass that scatters: a tile's score gradients, and in the query pass its weights.
using CellMatrix = Matrix<kTileSize, kTileSize, 128>;
struct Stash {
  CellMatrix matrices[kIsKeyPass ? 1 : 2];
};
