// A survey's counts of every window, and its search for flaws. See plan/survey.cuh.
#include "common/pieces.cuh"
#include "plan/repeats.cuh"
#include "plan/survey.cuh"

// A block takes a band of rows. If they are not worth counting, it gives the most slots that their items could fill.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    count_bands(const __grid_constant__ SOURCE source, const __grid_constant__ Surveying all) {
  __shared__ Scratch scratch;
  const Windows bands = all.in_order();
  Window rows(source, bands, scratch, blockIdx.x);
  if (all.counts_rows()) {
    rows.count(false);
  } else {
    rows.columns = min(block_sum<kMostThreads>(rows.own_items()), bands.words * kTileSize);
    rows.for_each_batch([&](int, const auto& batch) { rows.ascends &= batch.ascends(); });
  }
  if (threadIdx.x == 0) all.row_slots[blockIdx.x] = rows.columns;

  if (all.counts_keys())
    for_each_key_window(all, rows, false, [&](int height, int window, int slots) {
      const i64 first = (height - 1) * all.key_windows + i64(rows.pattern) * ceil_div(bands.words, height);
      atomicAdd(all.key_slots + first + window, slots);
    });

  if (!__syncthreads_or(!rows.ascends)) return;
  const u64 flaws = kUnsorted | (has_repeats(source, rows, scratch) ? kRepeats : 0);
  if (threadIdx.x == 0) atomicOr(&all.found->flaws, flaws);
}

// Block 0 takes the rows, and each other the keys in windows of so many bands.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    sum_windows(const __grid_constant__ Surveying all, const __grid_constant__ Cutting cutting) {
  const int bands = blockIdx.x;
  if (bands && !all.counts_keys()) return;
  const int* const slots = bands ? all.key_slots + (bands - 1) * all.key_windows : all.row_slots;
  const int windows = bands ? all.key_windows / all.bands.words * ceil_div(all.bands.words, bands) : all.bands.total;
  const auto for_each = [&](auto visit) {
#pragma unroll 4
    for (int window = threadIdx.x; window < windows; window += kMostThreads)
      visit(ceil_div(__ldg(slots + window), kTileSize));
  };
  Lengths own = {};
  for_each([&](int tiles) { own.add(tiles); });
  const Lengths lengths = own.of_block();
  const int limit = cutting.limit(lengths.tiles, windows);
  int splits = 0;
  if (lengths.longest > limit) for_each([&](int tiles) { splits += splits_needed(tiles, limit); });
  splits = block_sum<kMostThreads>(splits);
  if (threadIdx.x > 0) return;
  all.found->of_windows[bands] = {i64(lengths.tiles), lengths.longest, splits};
  if (bands == 0) all.found->has_counted_rows = all.counts_rows(), all.found->has_counted_keys = all.counts_keys();
}
