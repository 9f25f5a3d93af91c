// Turns a table of keys into entries, or a table of blocks or of ranges into runs. No value is used as an address.
//
// A block takes a share of one pattern's lines. `sort_lines` leaves the share's distinct items side by side, and
// `pack_lines` closes the gaps between the shares.
//
// Compile with INDEX_TYPE and TABLE: kKeys, kBlocks or kRanges.
#include "common/scan.cuh"
#include "common/sort.cuh"
#include "pattern/report.cuh"

enum Kind { kKeys, kBlocks, kRanges };
constexpr bool kMakesRuns = TABLE != kKeys;

constexpr int kThreads = 1024, kItemsPerThread = kSortedPerThread, kBatchItems = kThreads * kItemsPerThread;
constexpr u32 kNone = ~0u;  // sorts last

struct Table {
  View<const INDEX_TYPE> first, stops;  // [batch, head, line, width]; only ranges have `stops`
  alignas(8) u32 heads;
  alignas(8) u32 lines;
  alignas(8) u32 width;
  alignas(8) u32 span;    // the width, rounded up to a power of two of at most kBatchItems
  alignas(8) u32 share;   // lines for a block
  alignas(8) u32 shares;  // blocks for a pattern, at most kThreads
  i64 block_width;
  i64 keys;
};

// `offset` is [pattern, lines + 1], and the others are [pattern, lines * width]. Entries have no `stops`.
struct Items {
  int *offset, *starts, *stops;
};

struct Extras {
  Report* reports;  // [pattern, shares]
  int* copy;        // of a table of keys, with -1 for whatever is not one
};

struct Share {
  const u32 pattern, number, first_line, end_line;
  const i64 first_slot, first_offset;  // of the pattern

  __device__ explicit Share(const Table& table)
      : pattern(blockIdx.x / table.shares),
        number(blockIdx.x % table.shares),
        first_line(number * table.share),
        end_line(min(first_line + table.share, table.lines)),
        first_slot(i64(pattern) * table.lines * table.width),
        first_offset(i64(pattern) * (table.lines + 1)) {}
};

struct Item {
  i64 first = -1, stop = -1;
};

__device__ inline Item read_item(const Table& table, u32 pattern, u32 line, u32 item) {
  const int batch = pattern / table.heads, head = pattern % table.heads;
  return {table.first.at(batch, head, line)[item], TABLE == kRanges ? table.stops.at(batch, head, line)[item] : 0};
}

// The keys that an item of the table stands for. Whatever lies outside the keys is left out, and counts as a fault.
__device__ inline uint2 keys_of(const Table& table, const Item& item, Report& report) {
  report.faults |= item.first >= table.keys;
  i64 start = min(max(item.first, -1ll), table.keys) * table.block_width;
  i64 stop = TABLE == kRanges ? item.stop : start + table.block_width;
  start = max(start, 0ll), stop = min(stop, table.keys);
  return start < stop ? uint2{u32(start), u32(stop)} : uint2{kNone, kNone};
}

// Pairing a line's starts and stops anew, in order, covers the same keys. Those that overlap or touch are one run.
struct alignas(16) Batch {
  u32 starts[kBatchItems], stops[kMakesRuns ? kBatchItems : 1];

  __device__ bool is_after_gap(int i) const { return starts[i] > (kMakesRuns ? stops : starts)[i - 1]; }
  __device__ bool begins(int i, int span) const {
    return starts[i] != kNone && ((i & span - 1) == 0 || is_after_gap(i));
  }
  __device__ bool ends(int i, int span) const {
    return starts[i] != kNone && ((i + 1 & span - 1) == 0 || is_after_gap(i + 1));
  }
};

// Offsets count from the share's start.
extern "C" __global__ void __launch_bounds__(kThreads)
    sort_lines(const __grid_constant__ Table table, const __grid_constant__ Items loose,
               const __grid_constant__ Extras extras) {
  __shared__ Batch batch;
  const Share share(table);
  const i64 first_slot = share.first_slot + i64(share.first_line) * table.width;
  const u32 span = table.span, shift = __ffs(span) - 1, batch_lines = kBatchItems >> shift;
  Report report = {};
  int found = 0;
  for (u32 first_line = share.first_line; first_line < share.end_line; first_line += batch_lines) {
    const int count = min(batch_lines, share.end_line - first_line) * span;
    const auto own_line = [&](int i) { return first_line + (i >> shift); };
    const auto exists = [&](int i) { return i < count && (i & span - 1) < table.width; };
    Item items[kItemsPerThread];  // all asked for before any is used
#pragma unroll
    for (int own = 0, i = threadIdx.x; own < kItemsPerThread; own++, i += kThreads)
      if (exists(i)) items[own] = read_item(table, share.pattern, own_line(i), i & span - 1);
    __syncthreads();
#pragma unroll
    for (int own = 0, i = threadIdx.x; own < kItemsPerThread; own++, i += kThreads) {
      const uint2 keys = keys_of(table, items[own], report);
      batch.starts[i] = keys.x;
      if (kMakesRuns) batch.stops[i] = keys.y;
      else if (exists(i)) extras.copy[share.first_slot + i64(own_line(i)) * table.width + (i & span - 1)] = keys.x;
    }
    sort_spans(batch.starts, count, span);
    if (kMakesRuns) sort_spans(batch.stops, count, span);

    const int first = threadIdx.x * kItemsPerThread, end = min(first + kItemsPerThread, count);
    int own = 0;
    for (int i = first; i < end; i++) own += batch.begins(i, span);
    int rank = exclusive_scan<kThreads>(own, found);
    for (int i = first; i < end; i++) {
      if ((i & span - 1) == 0) loose.offset[share.first_offset + own_line(i)] = rank;
      if (batch.begins(i, span)) loose.starts[first_slot + rank++] = batch.starts[i];
      if (kMakesRuns && batch.ends(i, span)) loose.stops[first_slot + rank - 1] = batch.stops[i];
    }
    report.entries += own;
  }
  report.send(extras.reports);
}

// It also adds the longest line to each report.
extern "C" __global__ void __launch_bounds__(kThreads)
    pack_lines(const __grid_constant__ Table table, const __grid_constant__ Items loose,
               const __grid_constant__ Extras extras, const __grid_constant__ Items packed) {
  __shared__ int before;
  const Share share(table);
  Report* const reports = extras.reports + share.pattern * table.shares;
  int total = 0;
  const int earlier = exclusive_scan<kThreads>(threadIdx.x < table.shares ? reports[threadIdx.x].entries : 0, total);
  if (threadIdx.x == share.number) before = earlier;
  __syncthreads();

  const int count = reports[share.number].entries;
  const int* const starts = loose.offset + share.first_offset;
  int longest = 0;
  for (u32 line = share.first_line + threadIdx.x; line < share.end_line; line += kThreads) {
    packed.offset[share.first_offset + line] = before + starts[line];
    longest = max(longest, (line + 1 < share.end_line ? starts[line + 1] : count) - starts[line]);
  }
  if (threadIdx.x == 0 && share.number == 0) packed.offset[share.first_offset + table.lines] = total;
  longest = warp_max(longest);
  if (lane_in_warp() == 0 && longest) atomicMax(&reports[share.number].longest_row, longest);

  const int own_slot = share.first_line * table.width;
  const auto put = [&](int slot, int start, int stop) {
    packed.starts[share.first_slot + slot] = start;
    if (kMakesRuns) packed.stops[share.first_slot + slot] = stop;
  };
  const i64 from = share.first_slot + own_slot;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads)
    put(before + i, __ldg(loose.starts + from + i), kMakesRuns ? __ldg(loose.stops + from + i) : 0);
  for (int slot = max(own_slot, total) + threadIdx.x; slot < share.end_line * table.width; slot += kThreads)
    put(slot, 0, 0);
}
