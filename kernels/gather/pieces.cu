// Cuts the rows that are longer than `limit`. Their order in the list varies, but no result depends on it.
#include "common/pieces.cuh"

constexpr int kThreads = 256;

extern "C" __global__ void __launch_bounds__(kThreads)
    cut_long_rows(const int* offset, i64 patterns, i64 rows, i64 limit, Piece* pieces, Siblings* siblings,
                  int* split_count) {
  const i64 segment = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (segment >= patterns * rows) return;
  offset += segment + u32(segment) / u32(rows);
  if (offset[1] - offset[0] <= limit) return;
  const int count = piece_count(offset[1] - offset[0], limit);
  cut(pieces, siblings, {int(segment), offset[0], offset[1], kWhole}, {atomicAdd(split_count, count), count});
}
