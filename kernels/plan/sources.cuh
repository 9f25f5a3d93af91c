// What the tile planner reads a line's columns from, as (word, mask) pairs: bit b of word w is column 64 w + b.
//
// EntrySource and RunSource are a pattern's two storages. SlotSource is a finished plan, and gives its transpose's.
#pragma once
#include "common/runs.cuh"
#include "plan/counts.cuh"

// For each key, the slots of the source plan that hold it. Columns are positions in that plan's `lines`.
struct SlotSource {
  static constexpr int kBatch = 1;
  const int* starts;  // [pattern * lines + 1], into `slots`
  const KeySlot* slots;
  const int* source_lines;  // [pattern, positions]
  alignas(8) int positions;
  alignas(8) int band_lines;

  __device__ const int* range(int pattern, int lines, int line) const { return starts + i64(pattern) * lines + line; }
  __device__ int column(int pattern, int position) const { return source_lines[i64(pattern) * positions + position]; }
  __device__ int items(int, int begin, int end) const { return end - begin; }

  template <typename Visit>
  __device__ bool read(int pattern, int item, int begin, int end, Visit visit) const {
    const KeySlot slot = slots[item];
#pragma unroll
    for (int band = 0; band < kMostBands; band++) {
      const int position = slot.first_position + band * band_lines;
      if (slot.masks[band]) visit(position / 64, slot.masks[band] << position % 64);
    }
    return true;
  }
};

struct EntrySource {
  static constexpr int kBatch = 8;  // consecutive entries for a thread; in a sorted row they often share a word
  const int* offset;                // [pattern, lines + 1]
  const int* columns;               // [pattern, entries]
  i64 entries;

  __device__ const int* range(int pattern, int lines, int line) const {
    return offset + i64(pattern) * (lines + 1) + line;
  }
  __device__ int column(int, int index) const { return index; }
  __device__ int items(int, int begin, int end) const { return end - begin; }

  // Visits the batch that starts at `item`, in a line from `begin` to `end`. Returns whether it ascends strictly.
  template <typename Visit>
  __device__ bool read(int pattern, int item, int begin, int end, Visit visit) const {
    const int* from = columns + pattern * entries;
    u32 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) batch[i] = __ldg(from + min(item + i, end - 1));
    bool ascends = item == begin || __ldg(from + item - 1) < batch[0];
    u64 mask = 0;
#pragma unroll
    for (int i = 0; i < kBatch; i++) {
      mask |= 1ull << batch[i] % 64;
      if (i > 0 && item + i < end) ascends &= batch[i - 1] < batch[i];
      if (i == kBatch - 1 || batch[(i + 1) % kBatch] / 64 != batch[i] / 64) visit(batch[i] / 64, mask), mask = 0;
    }
    return ascends;
  }

  // |column - row| of the first pattern's entry at the share `hash` / 2^32 of them all, or 0.
  __device__ int sampled_distance(int rows, u32 hash) const {
    const int entry = u64(hash) * offset[rows] >> 32;
    return offset[rows] > 0 ? abs(columns[entry] - segment_of(offset, rows, entry)) : 0;
  }

  // Visits every `step`-th of a row's columns from number `first` on, but none from number `most` on.
  template <typename Visit>
  __device__ void for_each_column(int pattern, int rows, int row, int first, int step, int most, Visit visit) const {
    const int* own = range(pattern, rows, row);
    const int* from = columns + pattern * entries + own[0];
    const int count = min(own[1] - own[0], most);
#pragma unroll 4
    for (int rank = first; rank < count; rank += step) visit(from[rank]);
  }
};

// As EntrySource, with a run for an item.
struct RunSource {
  static constexpr int kBatch = 1;
  static constexpr u32 kMostItems = 1 << 23;  // of a line, so that a window's sum is an int
  Runs runs;

  __device__ const int* range(int pattern, int, int row) const { return runs.line_offset(pattern, row / runs.height); }
  __device__ int column(int, int index) const { return index; }
  __device__ int items(int pattern, int begin, int end) const {
    return min(runs.before[pattern * runs.slots + end] - runs.before[pattern * runs.slots + begin], kMostItems);
  }

  template <typename Visit>
  __device__ bool read(int pattern, int item, int, int, Visit visit) const {
    const int start = __ldg(runs.starts + pattern * runs.slots + item);
    const int stop = __ldg(runs.stops + pattern * runs.slots + item);
    for (int word = start / 64; word <= (stop - 1) / 64; word++)
      visit(word, bits_between(start - 64 * word, stop - 64 * word));
    return true;
  }

  __device__ int sampled_distance(int rows, u32 hash) const {
    const int row = u64(hash) * rows >> 32;
    const RowRuns own(runs, 0, row);
    return own.length() > 0 ? abs(own.key_at(mix_bits(hash) % own.length()) - row) : 0;
  }

  template <typename Visit>
  __device__ void for_each_column(int pattern, int, int row, int first, int step, int most, Visit visit) const {
    const RowRuns own(runs, pattern, row);
    for (int rank = first; rank < min(own.length(), most); rank += step) visit(own.key_at(rank));
  }
};

using Source = SOURCE;
