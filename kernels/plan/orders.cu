// Tries other orders of the rows, and settles on one. See engines/fused/tile/orders.py.
//
// Compile with SOURCE: EntrySource or RunSource.
#include "plan/findings.cuh"

constexpr int kThreads = 256;
constexpr int kMostHashed = 256;  // by one lane, so that a hub cannot hold up the launch

constexpr int kGridThreads = 1024;
constexpr int kLongestSide = 8192;
constexpr int kLeastTopCount = 12;  // a stencil's distances recur
constexpr float kRare = 0.15f;      // distances with less than this share of the top count come from borders or chance
constexpr int kPatchWidth = 8;      // strips this wide make square patches of 64 lines

// A fixed sample of one pattern's distances |column - row|, with a thread for each.
extern "C" __global__ void __launch_bounds__(kThreads)
    sample_distances(const __grid_constant__ SOURCE source, i64 rows, int* distances) {
  const int sample = blockIdx.x * blockDim.x + threadIdx.x;
  distances[sample] = source.sampled_distance(rows, mix_bits(sample + 1));
}

// Looks for a row-major grid in that sample. On a grid the distances form a run at 0, the row's own neighbours, and
// then one around the side. With dilation there are no neighbours, and the next run is the dilation. It takes one
// block.
extern "C" __global__ void __launch_bounds__(kGridThreads)
    find_grid(const int* distances, i64 samples, i64 rows, Grid* grid) {
  __shared__ int counts[kLongestSide], top, start;
  for (int i = threadIdx.x; i < kLongestSide; i += kGridThreads) counts[i] = 0;
  if (threadIdx.x == 0) top = 0, start = kLongestSide;
  __syncthreads();

  int own_top = 0;
#pragma unroll 4
  for (int sample = threadIdx.x; sample < samples; sample += kGridThreads)
    if (const int distance = __ldg(distances + sample); distance > 0 && distance < kLongestSide)
      own_top = max(own_top, atomicAdd(&counts[distance], 1) + 1);
  own_top = warp_max(own_top);
  if (lane_in_warp() == 0) atomicMax(&top, own_top);
  __syncthreads();

  const auto is_common = [&](int distance) { return distance < kLongestSide && counts[distance] > kRare * top; };
  for (int distance = 2 + threadIdx.x; distance < kLongestSide; distance += kGridThreads)
    if (is_common(distance) && !is_common(distance - 1)) atomicMin(&start, distance);
  __syncthreads();

  if (threadIdx.x != 0) return;
  float total = 0, moment = 0;
  for (int distance = start; top >= kLeastTopCount && is_common(distance); distance++) {
    const float weight = fminf(counts[distance], 0.5f * top);  // a flat top takes the noise out of the centre
    total += weight, moment += weight * distance;
  }
  const int side = total > 0 ? int(moment / total + 0.5f) : 0;
  *grid = {2 * side <= rows ? side : 0, is_common(1) ? kPatchWidth : 1};
}

// A sort key for each row. Under a random hash, two rows have the same lowest column about as often as they share
// columns. The key is that column itself, so that groups stay in the order of the memory that they read, and in the
// `spare_bits` below it that of a second hash. `lanes` threads share a row. `sorted` is [pattern, 2]: the range
// of each pattern's keys that is to be sorted, which is empty if another order will do.
extern "C" __global__ void __launch_bounds__(kThreads)
    min_hash(const __grid_constant__ SOURCE source, i64 patterns, i64 rows, i64 lanes, i64 spare_bits,
             const Findings* found, int* keys, int2* sorted) {
  const u32 id = blockIdx.x * (kThreads / u32(lanes)) + threadIdx.x / u32(lanes), lane = threadIdx.x % u32(lanes);
  const bool exists = id < patterns * rows, is_needed = found->needs_min_hash();
  if (id < patterns && lane == 0) sorted[id] = {0, is_needed ? int(rows) : 0};
  if (!is_needed) return;
  u64 lowest[2] = {~0ull << 32, ~0ull << 32};  // a hash, then its column
  const auto hash_column = [&](u32 column) {
    const u32 hash = mix_bits(column + 1);
    lowest[0] = min(lowest[0], u64(hash) << 32 | column);
    lowest[1] = min(lowest[1], u64(hash << 16 | hash >> 16) << 32 | column);
  };
  if (exists)
    source.for_each_column(id / u32(rows), rows, id % u32(rows), lane, lanes, lanes * kMostHashed, hash_column);
  for (int step = lanes / 2; step > 0; step /= 2)
    for (u64& each : lowest) each = min(each, __shfl_xor_sync(kWholeWarp, each, step));
  if (exists && lane == 0) keys[id] = u32(lowest[0]) << spare_bits | (u32(lowest[1]) & lowest_bits(spare_bits));
}

__device__ inline Windows in_order(Windows bands, int order) {
  if (order != kByMinHash) bands.order = nullptr;
  if (order != kInStrips) bands.grid = nullptr;
  return bands;
}

// Samples the orders from `first` on, with kSampleBands blocks for each. `bands` has the table and the grid.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    sample_orders(const __grid_constant__ SOURCE source, const __grid_constant__ Windows bands, i64 first,
                  Findings* found) {
  __shared__ Scratch scratch;
  const int order = first + blockIdx.x / kSampleBands;
  if (order == kInStrips ? bands.grid->side == 0 : order == kByMinHash && !found->needs_min_hash()) return;
  sample_tiles(source, in_order(bands, order), scratch, found->of_orders[order]);
}

// Leaves the best order in the `table` of `bands`, and its inverse in any `positions`.
extern "C" __global__ void __launch_bounds__(kThreads)
    settle_order(const __grid_constant__ Windows bands, i64 lines, i64* table, int* positions, Findings* found) {
  const i64 id = i64(blockIdx.x) * kThreads + threadIdx.x;
  const int order = found->best_order();
  if (id == 0) found->order = order;
  if (id >= lines) return;
  const int pattern = u32(id) / bands.lines, position = u32(id) % bands.lines;
  const int line = table[id] = in_order(bands, order).line_at(pattern, position);
  if (positions) positions[id - position + line] = position;
}
