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
  alignas(8) u32 span;    // the width, rounded up to a power of two from kItemsPerThread to kBatchItems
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

// The keys that an item of the table stands for. Whatever lies outside the keys is left out, and counts as a fault.
__device__ inline uint2 keys_of(const Table& table, const Item& item, Report& report) {
  report.faults |= item.first >= table.keys;
  if (!kMakesRuns) return u64(item.first) < table.keys ? uint2{u32(item.first), u32(item.first)} : uint2{kNone, kNone};
  i64 start = min(max(item.first, -1ll), table.keys) * table.block_width;
  i64 stop = TABLE == kRanges ? item.stop : start + table.block_width;
  start = max(start, 0ll), stop = min(stop, table.keys);
  return start < stop ? uint2{u32(start), u32(stop)} : uint2{kNone, kNone};
}

// The items that a block sorts at once, as its threads hold them, and later the distinct ones side by side.
union Batch {
  OwnItems by_thread[kThreads];
  int distinct[kBatchItems];
};

// A thread's consecutive items of one line. Pairing a line's starts and stops anew, in order, covers the same keys.
struct Stretch {
  const u32 line, place;
  const int listed;  // how many of the table's items are left from `place` on
  OwnItems starts, stops;
  bool gaps[kItemsPerThread + 1];  // before each item, and after the last; items that overlap or touch are one run

  __device__ void read(const Table& table, u32 pattern, Report& report) {
    const int batch = pattern / table.heads, head = pattern % table.heads;
    const INDEX_TYPE *firsts = table.first.at(batch, head, line) + place, *ends = table.stops.at(batch, head, line);
    Item items[kItemsPerThread];  // all asked for before any is used
#pragma unroll
    for (int i = 0; i < kItemsPerThread; i++)
      if (i < listed) items[i] = {firsts[i], TABLE == kRanges ? ends[place + i] : 0};
#pragma unroll
    for (int i = 0; i < kItemsPerThread; i++) {
      const uint2 keys = keys_of(table, items[i], report);
      starts.at[i] = keys.x, stops.at[i] = keys.y;
    }
  }

  __device__ void copy_to(int* pattern_copy, u32 width) const {
    int* const own = pattern_copy + i64(line) * width + place;
    const bool is_vector = width % kItemsPerThread == 0;
    if (is_vector && listed > 0) *reinterpret_cast<OwnItems*>(own) = starts;
#pragma unroll
    for (int i = 0; i < kItemsPerThread; i++)
      if (!is_vector && i < listed) own[i] = starts.at[i];
  }

  // For entries, the two batches are one.
  __device__ void sort(Batch& of_starts, Batch& of_stops, int count, int span) {
    constexpr int kLast = kItemsPerThread - 1;
    starts.sort_spans(of_starts.by_thread, count, span);
    if (kMakesRuns) stops.sort_spans(of_stops.by_thread, count, span);
    else stops = starts;
    gaps[0] = place == 0 || starts.at[0] > of_stops.by_thread[threadIdx.x - 1].at[kLast];
#pragma unroll
    for (int i = 1; i <= kLast; i++) gaps[i] = starts.at[i] > stops.at[i - 1];
    gaps[kLast + 1] = place + kLast + 1 == span || of_starts.by_thread[threadIdx.x + 1].at[0] > stops.at[kLast];
  }

  __device__ bool begins(int i) const { return starts.at[i] != kNone && gaps[i]; }
  __device__ bool ends(int i) const { return starts.at[i] != kNone && gaps[i + 1]; }
};

// Offsets count from the share's start.
extern "C" __global__ void __launch_bounds__(kThreads, kMakesRuns ? 1 : 2)
    sort_lines(const __grid_constant__ Table table, const __grid_constant__ Items loose,
               const __grid_constant__ Extras extras) {
  __shared__ Batch batches[1 + kMakesRuns];
  Batch &of_starts = batches[0], &of_stops = batches[kMakesRuns];
  const Share share(table);
  const i64 first_slot = share.first_slot + i64(share.first_line) * table.width;
  const u32 span = table.span, shift = __ffs(span) - 1, batch_lines = kBatchItems >> shift;
  const u32 first = threadIdx.x * kItemsPerThread, place = first & span - 1;
  Report report = {};
  for (u32 first_line = share.first_line; first_line < share.end_line; first_line += batch_lines) {
    const int count = min(batch_lines, share.end_line - first_line) * span;
    Stretch own = {first_line + (first >> shift), place, first < count ? int(table.width - place) : 0};
    own.read(table, share.pattern, report);
    if (!kMakesRuns) own.copy_to(extras.copy + share.first_slot, table.width);
    own.sort(of_starts, of_stops, count, span);

    int found = 0,
        rank = exclusive_scan<kThreads>(own.begins(0) + own.begins(1) + own.begins(2) + own.begins(3), found);
    if (place == 0 && first < count) loose.offset[share.first_offset + own.line] = report.entries + rank;
#pragma unroll
    for (int i = 0; i < kItemsPerThread; i++) {
      if (own.begins(i)) of_starts.distinct[rank++] = own.starts.at[i];
      if (kMakesRuns && own.ends(i)) of_stops.distinct[rank - 1] = own.stops.at[i];
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0, i = threadIdx.x; turn < kItemsPerThread && i < found; turn++, i += kThreads) {
      loose.starts[first_slot + report.entries + i] = of_starts.distinct[i];
      if (kMakesRuns) loose.stops[first_slot + report.entries + i] = of_stops.distinct[i];
    }
    report.entries += found;
  }
  if (threadIdx.x > 0) report.entries = 0;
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
