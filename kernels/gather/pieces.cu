// Plans how the gather engine deals out lines of uneven length, of which the host need know nothing.
#include "common/scan.cuh"
#include "common/sort.cuh"
#include "gather/lines.cuh"

constexpr int kThreads = kSortedLines / kSortedPerThread;
constexpr int kLongestSorted = (1 << 18) - 1;  // longer lines count as equally long

__device__ inline int limit_at(i64 shortest_piece, int level) { return min(shortest_piece << level, 0x7fffffffll); }

// A block takes kSortedLines segments. It counts the splits that each limit would make. Given `by_length`, it also
// sorts them from long to short if they are uneven, so that a warp's lines end together.
extern "C" __global__ void __launch_bounds__(kThreads)
    measure_lines(const __grid_constant__ Lines lines, i64 shortest_piece, Cuts* cuts, short* by_length) {
  __shared__ __align__(16) u32 order[kSortedLines];
  const u32 first = blockIdx.x * kSortedLines, count = min(lines.patterns * lines.count - first, kSortedLines);
  int own_total = 0, own_longest = 0;
  for (u32 i = threadIdx.x; i < kSortedLines; i += kThreads) {
    const Piece whole = i < count ? lines.whole(lines.reading(), first + i) : Piece{};
    const int length = whole.end - whole.begin, capped = min(length, kLongestSorted);
    for (int level = 0; __any_sync(kWholeWarp, length > limit_at(shortest_piece, level)); level++) {
      const u32 splits = warp_sum(splits_needed(length, limit_at(shortest_piece, level)));
      if (lane_in_warp() == 0) atomicAdd(&cuts->splits_at[level], u64(splits));
    }
    order[i] = (kLongestSorted - capped) * kSortedLines + i;
    own_total += capped, own_longest = max(own_longest, capped);
  }
  if (!by_length) return;
  const int total = block_sum<kThreads>(own_total);
  OwnItems* const by_thread = reinterpret_cast<OwnItems*>(order);
  if (__syncthreads_or(i64(own_longest) * count > 2ll * total))
    OwnItems(by_thread[threadIdx.x]).sort_spans(by_thread, kSortedLines, kSortedLines);
  for (u32 i = threadIdx.x; i < count; i += kThreads) by_length[first + i] = order[i] % kSortedLines;
}

// Cuts at the lowest limit whose splits fit. Their order in the list varies, but no result depends on it.
extern "C" __global__ void __launch_bounds__(kThreads)
    cut_long_lines(const __grid_constant__ Lines lines, i64 shortest_piece, i64 most_splits, Cuts* cuts, Piece* pieces,
                   Siblings* siblings) {
  int level = 0;
  while (cuts->splits_at[level] > most_splits) level++;
  const int limit = limit_at(shortest_piece, level);
  const u32 segment = blockIdx.x * kThreads + threadIdx.x;
  if (segment == 0) cuts->limit = limit;
  if (segment >= lines.patterns * lines.count) return;
  const Piece whole = lines.whole(lines.reading(), segment);
  if (const int count = splits_needed(whole.end - whole.begin, limit))
    cut(pieces, siblings, whole, {atomicAdd(&cuts->split_count, count), count});
}
