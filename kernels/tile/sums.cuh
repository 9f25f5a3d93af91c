// How the threads of a consumer hold a product of 64 rows. It is the same on both back ends.
#pragma once
#include "tile/layout.cuh"

constexpr int kCells = kTileSize * kStageLines / kWarpgroupSize;  // a thread's share of a stage's scores
constexpr int kHalves = kStageLines >= 32 ? 2 : 1, kHalfCells = kCells / kHalves, kHalfLines = kStageLines / kHalves;
constexpr bool kIsTf32 = sizeof(Element) == 4;

// A thread's two rows of a product are `own_row(0)` and `own_row(1)`; it shares them with the rest of its quad.
__device__ inline int lane_in_quad() { return threadIdx.x % 4; }
__device__ inline int own_row(int side) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + lane_in_warp() / 4 + 8 * side;
}
__device__ constexpr int side_of(int cell) { return cell / 2 % 2; }
__device__ inline int column_of(int cell) { return cell / 4 * 8 + lane_in_quad() * 2 + cell % 2; }

// Half of a thread's cells, as the left operand of a further product.
struct HalfWeights {
  u32 words[kHalfCells * sizeof(Element) / 4];

  __device__ void pack(const float* cells) {
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; i++) {
      if constexpr (kIsTf32) words[i] = round_to_tf32(cells[i]);
      else words[i] = pack_pair<Element>(cells[2 * i], cells[2 * i + 1]);
    }
  }
};

// Where the first role of a key pass leaves each thread's cells for the second. The barriers are one for each warp.
constexpr bool kHandsOver = kIsKeyPass && kRoles > 1;
constexpr int kFirstRoleBarrier = 12;
struct Handover {
  float4 cells[kHandsOver ? kCells / 4 : 1][kHandsOver ? kWarpgroupSize : 1];
};

// Lanes `distance` apart trade: the lower one's `second` for the higher one's `first`.
template <typename Word>
__device__ inline void trade(Word& first, Word& second, int distance) {
  const bool higher = threadIdx.x & distance;
  const Word received = __shfl_xor_sync(kWholeWarp, higher ? first : second, distance);
  first = higher ? received : first;
  second = higher ? second : received;
}

// Quads trade one side's cells `x` of kColumns columns, up to 32, until as many lanes side by side hold one row. Then
// `visit(quad, column, value)` gets each of the rows, as the number of the quad that had it.
template <int kColumns, typename Visit>
__device__ inline void spread_rows(float* x, Visit visit) {
  constexpr int kQuads = kColumns / 4;
  const auto own = [&](int i) -> float& { return x[i / 2 * 4 + i % 2]; };
#pragma unroll
  for (int bit = 1; bit < kQuads; bit *= 2) {
#pragma unroll
    for (int i = 0; i < kQuads; i++)
      if (!(i & bit)) trade(own(i), own(i + bit), 4 * bit);
  }
  const int quad = lane_in_warp() / 4, column = column_of(quad % kQuads / 2 * 4 + quad % 2);
#pragma unroll
  for (int i = 0; i < kQuads; i++) visit(quad / kQuads * kQuads + i, column, own(i));
}

// Between a word of each of four vectors, and one of the vectors whole.
__device__ inline uint4 transposed_in_quad(uint4 words) {
  trade(words.x, words.y, 1), trade(words.z, words.w, 1);
  trade(words.x, words.z, 2), trade(words.y, words.w, 2);
  return words;
}

// Writes the first kDim sums of one row, times `factor`, if it `exists`. The whole warp calls it.
template <int kDim, typename Scalar, int kSums>
__device__ inline void store_sums(Scalar* row, const float (&sums)[kSums], int side, float factor, bool exists = true) {
  if constexpr (sizeof(Scalar) == 4) {
#pragma unroll
    for (int cell = 2 * side; cell < ceil_div(kDim, 8) * 4; cell += 4)
      if (exists && (kDim % 8 == 0 || column_of(cell) < kDim))
        *reinterpret_cast<float2*>(row + column_of(cell)) = {sums[cell] * factor, sums[cell + 1] * factor};
  } else {
#pragma unroll
    for (int first = 0; first < kDim; first += 4 * kVector) {
      const auto pair = [&](int vector) {
        const float* x = sums + first / 2 + 4 * vector + 2 * side;
        return pack_pair<Scalar>(x[0] * factor, x[1] * factor);
      };
      const int channel = first + lane_in_quad() * kVector;
      store_vector_if(row + channel, transposed_in_quad({pair(0), pair(1), pair(2), pair(3)}),
                      exists && channel < kDim);
    }
  }
}

// Not finite if any of the values is not.
template <int kCount>
__device__ inline float checksum(const float (&values)[kCount]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; i++) sums[i % 4] += values[i];
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}
