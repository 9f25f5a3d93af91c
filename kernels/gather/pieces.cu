// Cuts the rows that are longer than `limit`. Their order in the list varies, but no result depends on it.
//
// Without an `offset`, pieces count from the start of their row.
#include "common/pieces.cuh"

constexpr int kThreads = 256;

extern "C" __global__ void __launch_bounds__(kThreads)
    cut_long_rows(const int* lengths, const int* offset, i64 patterns, i64 rows, i64 limit, Piece* pieces,
                  Siblings* siblings, int* split_count) {
  const i64 segment = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (segment >= patterns * rows || lengths[segment] <= limit) return;
  const int begin = offset ? offset[segment + u32(segment) / u32(rows)] : 0, length = lengths[segment];
  const int count = piece_count(length, limit);
  cut(pieces, siblings, {int(segment), begin, begin + length, kWhole}, {atomicAdd(split_count, count), count});
}
