// Turns a table of chosen keys into CSR. A warp sorts each row in shared memory, then drops negatives and repeats.
//
// Compile with INDEX_TYPE.
#include "common/base.cuh"

constexpr int kWarps = 4;
constexpr int kWidestRow = 2048;
constexpr u32 kNone = ~0u;             // sorts last
constexpr u32 kTooLarge = 0x7fffffff;  // stays too large for any pattern, so its check still fails

// A bitonic sort of `size` keys, a power of two.
__device__ inline void sort(u32* keys, int size) {
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      __syncwarp();
#pragma unroll 4
      for (int pair = lane_in_warp(); pair < size / 2; pair += kWarpSize) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
        const u32 first = keys[low], second = keys[high];
        if ((first > second) == ((low & run) == 0)) keys[low] = second, keys[high] = first;
      }
    }
  }
  __syncwarp();
}

// Leaves each row's distinct keys at its start in `sorted`, and their number in `counts`.
extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    sort_rows(const INDEX_TYPE* table, i64 rows, i64 width, int* sorted, int* counts) {
  __shared__ u32 buffers[kWarps][kWidestRow];
  u32* keys = buffers[threadIdx.x / kWarpSize];
  const i64 row = i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (row >= rows) return;

  int size = kWarpSize;
  while (size < width) size *= 2;
  for (int i = lane_in_warp(); i < size; i += kWarpSize) {
    const i64 key = i < width ? table[row * width + i] : -1;
    keys[i] = key < 0 ? kNone : key < kTooLarge ? u32(key) : kTooLarge;
  }
  sort(keys, size);

  int count = 0;
  for (int i = lane_in_warp(); i < size; i += kWarpSize) {
    const bool kept = keys[i] != kNone && (i == 0 || keys[i] != keys[i - 1]);
    const u32 votes = __ballot_sync(kWholeWarp, kept);
    if (kept) sorted[row * width + count + __popc(votes & ((1u << lane_in_warp()) - 1))] = keys[i];
    count += __popc(votes);
  }
  if (lane_in_warp() == 0) counts[row] = count;
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    pack_rows(const int* __restrict__ sorted, i64 rows, i64 rows_per_pattern, i64 width, const int* __restrict__ offset,
              int* __restrict__ columns) {
  const i64 row = i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (row >= rows) return;
  const i64 pattern = u32(row) / u32(rows_per_pattern);
  const int begin = offset[row + pattern], count = offset[row + pattern + 1] - begin;
  columns += pattern * rows_per_pattern * width + begin;
#pragma unroll 4
  for (int i = lane_in_warp(); i < count; i += kWarpSize) columns[i] = sorted[row * width + i];
}
