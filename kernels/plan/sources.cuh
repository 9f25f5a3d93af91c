// What the tile planner reads a line's columns from, a batch for each thread.
//
// EntrySource and RunSource are a pattern's two storages. SlotSource is a finished plan, and gives its transpose's.
// Batches give their columns as bits: bit b of word w is column 64 w + b, and bit b of half h is column 32 h + b.
#pragma once
#include "common/runs.cuh"
#include "plan/counts.cuh"
#include "ptx/instructions.cuh"

struct Span {
  int begin, end;

  __device__ int length() const { return end - begin; }
};

// The rest of a batch that has `for_each_word`.
template <typename Batch>
struct Words {
  __device__ const Batch& trimmed() const { return *static_cast<const Batch*>(this); }
  __device__ bool ascends() const { return true; }

  template <typename Visit>
  __device__ void for_each_half(Visit visit) const {
    static_cast<const Batch*>(this)->for_each_word([&](int word, u64 mask) {
      if (u32(mask)) visit(2 * word, mask);
      if (mask >> 32) visit(2 * word + 1, mask >> 32);
    });
  }
};

// For each key, the slots of the source plan that hold it. Columns are positions in that plan's `lines`.
struct SlotSource {
  const int* starts;  // [pattern * lines + 1], into `slots`
  const KeySlot* slots;
  const int* source_lines;  // [pattern, positions]
  alignas(8) int positions;
  alignas(8) int band_lines;

  struct Batch : Words<Batch> {
    KeySlot slot;
    int band_lines;

    template <typename Visit>
    __device__ void for_each_word(Visit visit) const {
#pragma unroll
      for (int band = 0; band < kMostBands; band++) {
        const u32 position = slot.first_position + band * band_lines;
        if (slot.masks[band]) visit(position / 64, slot.masks[band] << position % 64);
      }
    }
  };

  __device__ const int* range(int pattern, int lines, int line) const { return starts + i64(pattern) * lines + line; }
  __device__ int column(int pattern, int position) const {
    return __ldg(source_lines + i64(pattern) * positions + position);
  }
  __device__ int items(int, Span span) const { return span.length(); }
  __device__ int batches(int, Span span) const { return span.length(); }
  __device__ Batch load(int, Span span, int number) const { return {{}, slots[span.begin + number], band_lines}; }
};

// Consecutive entries. Once it is `trimmed`, its line's first or last is repeated in place of other lines'.
struct ColumnBatch {
  static constexpr int kSize = 8;
  int columns[kSize];
  int previous;  // in the line, or -1
  Span own;      // the line's places, counting from this batch's first

  // Loads need not have arrived before this.
  __device__ ColumnBatch trimmed() const {
    ColumnBatch batch = *this;
#pragma unroll
    for (int i = kQuad - 2; i >= 0; i--)
      if (i < own.begin) batch.columns[i] = batch.columns[i + 1];
#pragma unroll
    for (int i = 1; i < kSize; i++)
      if (i >= own.end) batch.columns[i] = batch.columns[i - 1];
    return batch;
  }

  // Strictly.
  __device__ bool ascends() const {
    int steps = previous < columns[0];
#pragma unroll
    for (int i = 1; i < kSize; i++) steps += u32(columns[i - 1] - columns[i]) >> 31;
    return steps == min(own.end, kSize) - max(own.begin, 0);
  }

  // Calls `visit(index, word)` with a bit for each `number_of(column)`. In a sorted line, neighbours often share a
  // word.
  template <typename Word, typename NumberOf, typename Visit>
  __device__ void gather(NumberOf number_of, Visit visit) const {
    constexpr u32 kBits = 8 * sizeof(Word);
    u32 numbers[kSize];
#pragma unroll
    for (int i = 0; i < kSize; i++) numbers[i] = number_of(columns[i]);
    Word word = 0;
#pragma unroll
    for (int i = 0; i < kSize; i++) {
      word |= Word(1) << numbers[i] % kBits;
      const bool is_last = i == kSize - 1 || (numbers[i] ^ numbers[(i + 1) % kSize]) >= kBits;
      if (is_last) visit(numbers[i] / kBits, word);
      word = is_last ? 0 : word;
    }
  }

  template <typename Visit>
  __device__ void for_each_half(Visit visit) const {
    gather<u32>([](int column) { return column; }, visit);
  }
};

struct EntrySource {
  const int* offset;   // [pattern, lines + 1]
  const int* columns;  // [pattern, entries]
  i64 entries;

  __device__ const int* of_pattern(int pattern) const { return columns + pattern * entries; }
  __device__ const int* range(int pattern, int lines, int line) const {
    return offset + i64(pattern) * (lines + 1) + line;
  }
  __device__ int column(int, int index) const { return index; }
  __device__ int items(int, Span span) const { return span.length(); }

  // A line's batches start so far before it, on a whole vector.
  __device__ int lead(int pattern, Span span) const {
    return u64(of_pattern(pattern) + span.begin) / sizeof(int) % kQuad;
  }
  __device__ int batches(int pattern, Span span) const {
    return span.length() ? ceil_div(lead(pattern, span) + span.length(), ColumnBatch::kSize) : 0;
  }

  __device__ ColumnBatch load(int pattern, Span span, int number) const {
    constexpr int kSize = ColumnBatch::kSize;
    const int* const from = opaque(of_pattern(pattern));  // or each load would work it out again
    const int first = span.begin - lead(pattern, span) + number * kSize;
    ColumnBatch batch = {
        {}, first > span.begin ? __ldg(from + u32(first - 1)) : -1, {span.begin - first, span.end - first}};
    if (__all_sync(__activemask(), first >= 0 && first + kSize <= entries)) {  // one that took both ways would wait
      const int4* const vectors = reinterpret_cast<const int4*>(from + u32(first));
      const int4 low = __ldg(vectors), high = __ldg(vectors + 1);
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, batch.previous, batch.own};
    }
#pragma unroll
    for (int i = 0; i < kSize; i++) batch.columns[i] = __ldg(from + u32(min(max(first + i, span.begin), span.end - 1)));
    return batch;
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
    const int* from = of_pattern(pattern) + own[0];
    const int count = min(own[1] - own[0], most);
#pragma unroll 4
    for (int rank = first; rank < count; rank += step) visit(from[rank]);
  }
};

// As EntrySource, with a run for an item.
struct RunSource {
  static constexpr u32 kMostItems = 1 << 23;  // of a line, so that a window's sum is an int
  Runs runs;

  struct Batch : Words<Batch> {
    int start, stop;

    template <typename Visit>
    __device__ void for_each_word(Visit visit) const {
      for (int word = start / 64; word <= (stop - 1) / 64; word++)
        visit(word, bits_between(start - 64 * word, stop - 64 * word));
    }
  };

  __device__ const int* range(int pattern, int, int row) const { return runs.line_offset(pattern, row / runs.height); }
  __device__ int column(int, int index) const { return index; }
  __device__ int items(int pattern, Span span) const {
    const auto* before = runs.before + pattern * runs.slots;
    return span.length() ? min(before[span.end] - before[span.begin], kMostItems) : 0;
  }
  __device__ int batches(int, Span span) const { return span.length(); }
  __device__ Batch load(int pattern, Span span, int number) const {
    const i64 run = pattern * runs.slots + span.begin + number;
    return {{}, __ldg(runs.starts + run), __ldg(runs.stops + run)};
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
