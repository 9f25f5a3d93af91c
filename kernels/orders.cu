// What the planner looks at to find a better order of rows. See engines/tile/orders.py.
#include "common.cuh"

constexpr int kThreads = 256;

// |column - row| for a fixed, scattered sample of one pattern's entries.
extern "C" __global__ void __launch_bounds__(kThreads)
sample_distances(const int* offset, const int* columns, i64 rows, int* distances) {
  const int id = blockIdx.x * kThreads + threadIdx.x, entries = offset[rows];
  const int entry = u64(mix_bits(id + 1)) * entries >> 32;
  distances[id] = entries ? abs(columns[entry] - segment_of(offset, rows, entry)) : 0;
}

// A sort key for each row. Under a random hash, two rows have the same lowest column about as often as they share
// columns. The key is made of the columns themselves, so that groups stay in the order of the memory that they read.
extern "C" __global__ void __launch_bounds__(kThreads)
min_hash(const int* offset, const int* columns, i64 patterns, i64 rows, i64 entries, i64* keys) {
  const i64 id = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize;
  if (id >= patterns * rows) return;
  const int pattern = u32(id) / u32(rows);
  offset += id + pattern, columns += pattern * entries;

  u32 lowest[2] = {~0u, ~0u}, chosen[2] = {0, 0};
#pragma unroll 4
  for (int entry = offset[0] + lane_in_warp(); entry < offset[1]; entry += kWarpSize) {
    const u32 column = columns[entry], hash = mix_bits(column + 1);
    const u32 hashes[2] = {hash, hash << 16 | hash >> 16};
    for (int i = 0; i < 2; i++)
      if (hashes[i] < lowest[i]) lowest[i] = hashes[i], chosen[i] = column;
  }
  for (int i = 0; i < 2; i++) {
    const bool wins = lowest[i] == __reduce_min_sync(kWholeWarp, lowest[i]);
    chosen[i] = __reduce_max_sync(kWholeWarp, wins ? chosen[i] : 0u);
  }
  if (lane_in_warp() == 0) keys[id] = i64(chosen[0]) << 32 | chosen[1];
}
