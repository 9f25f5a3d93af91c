// Transposes CSR indices by a stable radix sort of each pattern's entries, lowest digit first.
//
// A block takes a share of one pattern. For each digit, `count_digits` counts the share's, and `move_entries` puts
// them after those of lower digits and earlier shares. Padding is left out, and ends up where it was.
#include "common/scan.cuh"

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize, kCountingThreads = 1024;
constexpr int kPerThread = 6, kBatch = kThreads * kPerThread;
constexpr int kMostBits = 8, kBins = 1 << kMostBits;

// Entries on their way: a key and a row, and the slot that each came from, if that is wanted.
struct Moving {
  int2* cells;
  int* slots;
};

// Where the last round leaves them. `order` may be null.
struct Sorted {
  int *keys, *rows;
  i64* order;
};

struct Sorting {
  const int* offset;   // [pattern, rows + 1]; or null, for one row without padding
  const int* columns;  // [pattern, slots]
  int* counts;         // [pattern, shares, kBins]
  alignas(8) int rows;
  alignas(8) int keys;
  alignas(8) int slots;
  alignas(8) int shares;
  alignas(8) int share;  // slots for a block, in whole batches
  alignas(8) int bits;   // in a digit
};

struct Share {
  const Sorting& sorting;
  const int pattern, number;
  const int* const offset;
  const i64 first_slot;  // of the pattern
  const int entries;     // in the pattern
  const u32 begin, end;

  __device__ explicit Share(const Sorting& sorting)
      : sorting(sorting),
        pattern(blockIdx.x / sorting.shares),
        number(blockIdx.x % sorting.shares),
        offset(opaque(sorting.offset + i64(pattern) * (sorting.rows + 1))),
        first_slot(i64(pattern) * sorting.slots),
        entries(sorting.offset ? __ldg(offset + sorting.rows) : sorting.slots),
        begin(number * sorting.share),
        end(min(begin + sorting.share, u32(entries))) {}

  __device__ int digit(int key, int round) const { return key >> round * sorting.bits & (1 << sorting.bits) - 1; }

  // The row that holds a slot, given one that starts no later. It is usually close.
  __device__ int row_of(int slot, int row) const {
    int step = 1;
    for (; row + step < sorting.rows && __ldg(offset + u32(row + step)) <= slot; step *= 2) row += step;
    return row + count_below(offset + row + 1, min(step, sorting.rows - row) - 1, slot + 1);
  }
};

extern "C" __global__ void __launch_bounds__(kCountingThreads)
    count_digits(const __grid_constant__ Sorting sorting, const __grid_constant__ Moving source, i64 round) {
  __shared__ int counts[kBins];
  const Share share(sorting);
  if (threadIdx.x < kBins) counts[threadIdx.x] = 0;
  __syncthreads();
  const int* keys = round ? &source.cells[share.first_slot].x : sorting.columns + share.first_slot;
  for (u32 first = share.begin + threadIdx.x; first < share.end; first += kPerThread * kCountingThreads) {
    int own[kPerThread];  // all asked for before any is used
#pragma unroll
    for (u32 i = 0, slot = first; i < kPerThread; i++, slot += kCountingThreads)
      own[i] = slot < share.end ? __ldg(keys + (round ? 2 * slot : slot)) : -1;
#pragma unroll
    for (const int key : own)
      if (key >= 0) atomicAdd(&counts[share.digit(key, round)], 1);
  }
  __syncthreads();
  if (threadIdx.x < kBins) sorting.counts[i64(blockIdx.x) * kBins + threadIdx.x] = counts[threadIdx.x];
}

// Where the share's first entry with this thread's digit goes.
__device__ inline int first_place(const Share& share) {
  const int* counts = share.sorting.counts + i64(share.pattern) * share.sorting.shares * kBins + threadIdx.x;
  int all = 0, earlier = 0, total = 0;
  const int shares = threadIdx.x < 1 << share.sorting.bits ? share.sorting.shares : 0;
#pragma unroll 16
  for (int other = 0; other < shares; other++) {
    const int count = __ldg(counts + other * kBins);
    all += count, earlier += other < share.number ? count : 0;
  }
  return exclusive_scan<kThreads>(all, total) + earlier;
}

// A batch is first sorted in shared memory, so that each digit's entries leave together.
struct Sorter {
  int places[kWarps][kBins];  // in the batch, of a warp's first entry with each digit
  int shifts[kBins];          // from there to the pattern
  int2 cells[kBatch];
  unsigned short sources[kBatch];

  // From each warp's counts. `next_place` is that of this thread's digit in the pattern.
  __device__ void find_places(int& next_place) {
    const bool has_bin = threadIdx.x < kBins;
    int count = 0, total = 0;
    __syncthreads();
    for (int warp = 0; has_bin && warp < kWarps; warp++) count += places[warp][threadIdx.x];
    int place = exclusive_scan<kThreads>(count, total);
    if (has_bin) shifts[threadIdx.x] = next_place - place, next_place += count;
    for (int warp = 0; has_bin && warp < kWarps; warp++) {
      const int own = places[warp][threadIdx.x];
      places[warp][threadIdx.x] = place, place += own;
    }
    __syncthreads();
  }
};

// Either `target` or `sorted` is null.
extern "C" __global__ void __launch_bounds__(kThreads, 2)
    move_entries(const __grid_constant__ Sorting sorting, const __grid_constant__ Moving source, i64 round,
                 const __grid_constant__ Moving target, const __grid_constant__ Sorted sorted) {
  __shared__ Sorter sorter;
  const Share share(sorting);
  int* const own_places = sorter.places[threadIdx.x / kWarpSize];
  const int first = threadIdx.x / kWarpSize * kWarpSize * kPerThread + lane_in_warp();
  const auto own = [&](int i) { return first + i * kWarpSize; };
  const auto slot = [&](u32 batch, int i) { return min(batch + own(i), share.end - 1); };
  int2 cells[kPerThread];
  const auto load = [&](u32 batch) {
    if (batch >= share.end) return;
    const int2* const moving = opaque(source.cells + share.first_slot);
    const int* const columns = opaque(sorting.columns + share.first_slot);
#pragma unroll
    for (int i = 0; i < kPerThread; i++) {
      if (round) cells[i] = __ldg(moving + slot(batch, i));
      else cells[i].x = __ldg(columns + slot(batch, i));
    }
  };
  load(share.begin);
  int next_place = first_place(share), row = 0;
  for (u32 batch = share.begin; batch < share.end; batch += kBatch) {
    const int count = min(share.end - batch, u32(kBatch));
    int ranks[kPerThread];
    for (int bin = lane_in_warp(); bin < kBins; bin += kWarpSize) own_places[bin] = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerThread; i++) {
      if (round == 0) cells[i].y = row = share.row_of(slot(batch, i), row);
      ranks[i] = rank_in_warp<kMostBits>(own_places, share.digit(cells[i].x, round), own(i) < count);
    }
    sorter.find_places(next_place);
#pragma unroll
    for (int i = 0; i < kPerThread; i++) {
      const int place = own_places[share.digit(cells[i].x, round)] + ranks[i];
      if (own(i) < count) sorter.cells[place] = cells[i], sorter.sources[place] = own(i);
    }
    load(batch + kBatch);  // or these loads would wait behind the stores
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const int2 cell = sorter.cells[i];
      const i64 place = share.first_slot + (i + sorter.shifts[share.digit(cell.x, round)]);
      if (target.cells) target.cells[place] = cell;
      else sorted.keys[place] = cell.x, sorted.rows[place] = cell.y;
      if (!target.slots && !sorted.order) continue;
      const int from = batch + sorter.sources[i], origin = round ? __ldg(source.slots + share.first_slot + from) : from;
      if (target.slots) target.slots[place] = origin;
      else sorted.order[place] = origin;
    }
  }
}

// Writes the transpose's offsets, and its padding.
extern "C" __global__ void __launch_bounds__(kThreads)
    finish_transpose(const __grid_constant__ Sorting sorting, const __grid_constant__ Sorted sorted, int* offset) {
  const Share share(sorting);
  const u32 first = share.number * kThreads + threadIdx.x, step = sorting.shares * kThreads;
  for (u32 slot = share.entries + first; slot < sorting.slots; slot += step) {
    sorted.rows[share.first_slot + slot] = 0;
    if (sorted.order) sorted.order[share.first_slot + slot] = slot;
  }
  for (u32 key = first; key <= sorting.keys; key += step)
    offset[i64(share.pattern) * (sorting.keys + 1) + key] =
        count_below(sorted.keys + share.first_slot, share.entries, key);
}
