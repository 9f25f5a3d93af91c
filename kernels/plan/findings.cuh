// What a survey finds out about a pattern, and the samples of windows that it goes by.
#pragma once
#include "plan/window.cuh"

constexpr int kSampleBands = 128;   // and as many blocks take a sample, of which some may have no window
constexpr int kLowSample = 32;      // windows that are lower than a band
constexpr int kFewItems = 1 << 14;  // so few, folded into one sweep, seldom collide
constexpr int kHeights = 15;

constexpr int kGiven = 0, kInStrips = 1, kByMinHash = 2, kOrders = 3;
constexpr float kWellFilled = 0.6f;   // above this fill, no other order is tried
constexpr float kReorderGain = 0.9f;  // the most that another may leave of the tiles, since it scatters accesses

// Flaws: some row's columns fail to ascend; some row lists a column twice.
constexpr u64 kUnsorted = 1, kRepeats = 2;

struct Sample {
  u64 tiles, items;

  // Going by items, not windows, allows for hubs that it missed. A sample of nothing suggests the worst.
  __device__ float rate() const { return items ? float(tiles) / items : 1; }
};

// Of all windows of one kind.
struct Totals {
  i64 tiles, longest, splits;
};

// It starts as zeros. All but the last field are for the rows in that `order`, and if there are as many keys, for the
// keys in it too.
struct Findings {
  i64 order;
  u64 flaws;
  i64 has_counted_rows, has_counted_keys;
  u64 key_items, key_slots[kMostBands];  // that a sample of bands of rows gives to windows of so many bands of keys
  Totals of_windows[1 + kMostBands];     // bands of rows, and then windows of keys
  Sample of_heights[kHeights];
  Sample of_orders[kOrders];

  __device__ bool is_well_filled() const { return of_orders[kGiven].rate() * kWellFilled * kTileSize * kTileSize <= 1; }
  __device__ bool helps(int other) const { return of_orders[other].rate() <= kReorderGain * of_orders[kGiven].rate(); }
  __device__ bool needs_min_hash() const { return !is_well_filled() && !helps(kInStrips); }
  __device__ int best_order() const {
    return is_well_filled() ? kGiven : helps(kInStrips) ? kInStrips : helps(kByMinHash) ? kByMinHash : kGiven;
  }
};

__device__ inline int sample_size(const Windows& all) {
  return min(all.total, all.height < kTileSize ? kLowSample : kSampleBands * kTileSize / all.height);
}

// Calls `use(window, its items, whether to fold it)` for this block's window of an evenly spread sample, if it has one.
template <typename Use>
__device__ inline void take_sample(const Source& source, const Windows& all, Scratch& scratch, Use use) {
  const int number = blockIdx.x % kSampleBands, size = sample_size(all);
  if (number >= size) return;
  Window window(source, all, scratch, i64(2 * number + 1) * all.total / (2 * size));
  const int items = block_sum<kMostThreads>(window.own_items());
  use(window, items, all.words > kSweepWords && items <= kFewItems);
}

__device__ inline void sample_tiles(const Source& source, const Windows& all, Scratch& scratch, Sample& sample) {
  take_sample(source, all, scratch, [&](Window& window, int items, bool folds) {
    window.count(folds);
    if (threadIdx.x == 0)
      atomicAdd(&sample.tiles, u64(ceil_div(window.columns, kTileSize))), atomicAdd(&sample.items, u64(items));
  });
}
