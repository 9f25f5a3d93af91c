// How a warp copies its share of a matrix's kLines lines, wherever they lie, into shared memory.
#pragma once
#include "tile/matrix.cuh"

// Opaque, because a loader has no registers to keep every address that follows from its thread number.
__device__ inline u32 copy_thread() { return u32(opaque(threadIdx.x)) % kCopyThreads; }

// All the copying threads share out one small array.
template <int kBytes>
__device__ inline void copy_array(void* to, const void* from) {
  constexpr int kEach = kBytes % kVectorBytes == 0 ? kVectorBytes : sizeof(u32);
#pragma unroll
  for (int first = 0; first < kBytes; first += kCopyThreads * kEach) {
    const int byte = first + copy_thread() * kEach;
    if (byte >= kBytes) continue;
    if (kEach == kVectorBytes) copy_vector_async(shared_address(to) + byte, static_cast<const char*>(from) + byte);
    else copy_word_async(shared_address(to) + byte, static_cast<const char*>(from) + byte);
  }
}

template <int kLines>
struct Copier {
  static constexpr int kWarpLines = kLines / kCopyWarps;
  static constexpr int kLinesAtOnce = kWarpSize / kLineVectors;
  static constexpr int kRounds = kWarpLines / kLinesAtOnce;
  static_assert(kRounds >= 1, "every copying warp needs a round of lines");

  // The tensor rows that this warp's lines come from. The lanes that copy a line together hold a round's row each.
  struct Indices {
    static constexpr int kCount = ceil_div(kRounds, kLineVectors);
    int rows[kCount];
  };

  const int first_line;

  __device__ explicit Copier(int warp) : first_line(warp % kCopyWarps * kWarpLines) {}

  __device__ static int own_vector() { return copy_thread() % kLineVectors; }
  __device__ static int line_in_round() { return copy_thread() % kWarpSize / kLineVectors; }

  // The line whose row this lane holds in `Indices::rows[i]`.
  __device__ int own_line(int i) const {
    const int round = u32(i * kLineVectors + own_vector()) % kRounds;
    return first_line + round * kLinesAtOnce + line_in_round();
  }

  template <typename RowOf>
  __device__ Indices indices_of(RowOf row_of) const {
    Indices indices;
#pragma unroll
    for (int i = 0; i < Indices::kCount; i++) indices.rows[i] = row_of(own_line(i));
    return indices;
  }

  template <typename Visit>
  __device__ void for_own_lines(const Indices& indices, Visit visit) const {
#pragma unroll
    for (int i = 0; i < Indices::kCount; i++)
      if (own_vector() < kRounds) visit(own_line(i), indices.rows[i]);
  }

  // One matrix to gather. Its line `l` comes from head `first_head + l % kHeads`.
  template <int kDim, int kHeads, typename Scalar>
  struct Transfer {
    using Lines = Matrix<kDim, kLines>;
    const HeadRows<Scalar> rows;
    const i64 head_stride;
    const u32 target;
    const int first_line;

    __device__ void copy_line(int done, int row, bool exists) const {
      const Scalar* source = rows[row] + (kHeads > kLinesAtOnce ? opaque(first_line + done) % kHeads * head_stride : 0);
      // Moving down by fewer than 8 lines changes the swizzle by just those bits.
      const u32 line = (target ^ done % 8 * kVectorBytes) + done * kLineBytes;
#pragma unroll
      for (int panel = 0; panel < Lines::kPanels; panel++) {
        const bool present = (panel + 1) * kPanelWidth <= kDim || panel * kPanelWidth + own_vector() * kVector < kDim;
        copy_vector_async(line + panel * Lines::kPanelBytes, source + panel * kPanelWidth, present && exists);
      }
    }
  };

  template <int kHeads = 1, int kDim, typename Scalar>
  __device__ Transfer<kDim, kHeads, Scalar> transfer(Matrix<kDim, kLines>& to, const View<Scalar>& from, int batch,
                                                     int first_head) const {
    const u32 lane_line = line_in_round();
    const u32 place = kWarpLines % 8 == 0 ? first_line * kLineBytes + to.place(lane_line, own_vector())
                                          : to.place(first_line + lane_line, own_vector());
    return {{from, batch, first_head + int(lane_line % kHeads), own_vector() * kVector},
            from.head_stride,
            shared_address(&to) + place,
            first_line};
  }

  // Lines that do not `exist` become zeros, and nothing is read.
  template <typename... Transfers>
  __device__ static void copy(const Indices& indices, bool exist, const Transfers&... transfers) {
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      const int row = __shfl_sync(kWholeWarp, indices.rows[round / kLineVectors], round, kLineVectors);
      (transfers.copy_line(round * kLinesAtOnce, row, exist), ...);
    }
  }
};
