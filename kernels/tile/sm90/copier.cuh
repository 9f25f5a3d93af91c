// How a producer warp copies its share of a matrix's lines, wherever they lie, into shared memory.
#pragma once
#include "tile/sm90/pipeline.cuh"

class Copier {
 protected:
  static constexpr int kWarpLines = kTileSize / kProducerWarps;  // each warp copies this many lines of every matrix
  static constexpr int kLinesAtOnce = kWarpSize / Lines::kLineVectors;
  static constexpr int kRounds = kWarpLines / kLinesAtOnce;

  // The tensor rows that this warp's lines come from. The lanes that copy a line together hold a round's row each.
  struct Indices {
    static constexpr int kCount = ceil_div(kRounds, Lines::kLineVectors);
    int rows[kCount];
  };

  const int first_line;

  __device__ explicit Copier(int warp) : first_line(warp % kProducerWarps * kWarpLines) {}

  // Opaque, because a producer has no registers to keep every address that follows from its thread number.
  __device__ static u32 thread() { return u32(opaque(threadIdx.x)) % kProducerThreads; }
  __device__ static int own_vector() { return thread() % Lines::kLineVectors; }
  __device__ static int line_in_round() { return thread() % kWarpSize / Lines::kLineVectors; }

  // The line whose row this lane holds in `Indices::rows[i]`.
  __device__ int own_line(int i) const {
    const int round = u32(i * Lines::kLineVectors + own_vector()) % kRounds;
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

  template <int kBytes>
  __device__ void copy_vectors(void* to, const void* from) const {
#pragma unroll
    for (int first = 0; first < kBytes; first += kProducerThreads * kVectorBytes) {
      const int byte = first + thread() * kVectorBytes;
      if (byte < kBytes) copy_vector_async(shared_address(to) + byte, static_cast<const char*>(from) + byte);
    }
  }

  // One matrix to gather. Its line `l` comes from head `first_head + l % kHeads`.
  template <int kDim, int kHeads, typename Scalar>
  struct Transfer {
    const HeadRows<Scalar> rows;
    const i64 head_stride;
    const u32 target;
    const int first_line;

    __device__ void copy_line(int done, int row) const {
      const Scalar* source = rows[row] + (kHeads > kLinesAtOnce ? opaque(first_line + done) % kHeads * head_stride : 0);
      // Moving down by fewer than 8 lines changes the swizzle by just those bits.
      const u32 line = (target ^ done % 8 * kVectorBytes) + done * Lines::kLineBytes;
#pragma unroll
      for (int panel = 0; panel < Lines::kPanels; panel++) {
        const bool present = kDim == kWidth || panel * Lines::kPanelWidth + own_vector() * kVector < kDim;
        copy_vector_async(line + panel * Lines::kPanelBytes, source + panel * Lines::kPanelWidth, present);
      }
    }
  };

  template <int kDim, int kHeads = 1, typename Scalar>
  __device__ Transfer<kDim, kHeads, Scalar> transfer(Lines& to, const View<Scalar>& from, int batch,
                                                     int first_head) const {
    const u32 lane_line = line_in_round();
    return {{from, batch, first_head + int(lane_line % kHeads), own_vector() * kVector},
            from.head_stride,
            shared_address(&to) + first_line * Lines::kLineBytes + Lines::place(lane_line, own_vector()),
            first_line};
  }

  template <typename... Transfers>
  __device__ static void copy(const Indices& indices, const Transfers&... transfers) {
#pragma unroll
    for (int round = 0; round < kRounds; round++) {
      const int row = __shfl_sync(kWholeWarp, indices.rows[round / Lines::kLineVectors], round, Lines::kLineVectors);
      (transfers.copy_line(round * kLinesAtOnce, row), ...);
    }
  }
};
