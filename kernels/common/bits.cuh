// Words of bits.
#pragma once
#include "common/base.cuh"

// The lowest `count` bits, which may be none, or more than there are.
__device__ inline u64 lowest_bits(int count) { return count >= 64 ? ~0ull : (1ull << max(count, 0)) - 1; }
__device__ inline u64 bits_between(int first, int end) { return lowest_bits(end) & ~lowest_bits(first); }

// Transposes the 32 x 32 bits that a warp holds, a row to a lane, by swapping ever smaller off-diagonal blocks.
__device__ inline u32 transpose_square(u32 row) {
  u32 low_columns = 0x0000ffffu;
#pragma unroll
  for (int size = 16; size > 0; size /= 2, low_columns ^= low_columns << size) {
    const u32 other = __shfl_xor_sync(kWholeWarp, row, size);
    row = lane_in_warp() & size ? (row & ~low_columns) | (other >> size & low_columns)
                                : (row & low_columns) | (other << size & ~low_columns);
  }
  return row;
}
