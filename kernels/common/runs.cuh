// A pattern stored as runs of consecutive keys. pattern/storage/runs.py has the format.
//
// Counts of entries wrap at 2^32. Their differences within a row never do.
#pragma once
#include "common/bits.cuh"

struct Runs {
  const int* offset;  // [pattern, lines + 1], counting within the pattern
  const int* starts;  // [pattern, slots]
  const int* stops;
  const u32* before;  // [pattern * slots + 1]: the keys in all earlier runs
  alignas(8) int slots;
  alignas(8) u32 lines;
  alignas(8) u32 height;  // the rows that share a line
  alignas(8) int rows;
  alignas(8) int keys;

  __device__ const int* line_offset(int pattern, u32 line) const { return offset + (pattern * (lines + 1) + line); }
};

// One row's runs, from `first` up to `end`. A row past the last has none.
class RowRuns {
  const Runs& runs;
  const int pattern, row;

 public:
  int first = 0, end = 0;

  __device__ RowRuns(const Runs& runs, int pattern, int row) : runs(runs), pattern(pattern), row(row) {
    if (u32(row) >= runs.rows) return;
    const int* line = runs.line_offset(pattern, row / runs.height);
    first = pattern * runs.slots + __ldg(line), end = pattern * runs.slots + __ldg(line + 1);
  }

  __device__ int length() const { return rank_of(end); }

  // The first run that holds `key` or a later one.
  __device__ int run_from(int key) const { return first + count_below(runs.stops + first, end - first, key + 1); }

  __device__ bool lists(int key) const {
    const int run = run_from(key);
    return run < end && __ldg(runs.starts + run) <= key;
  }

  // Calls `visit(start, stop)`, counting from `key`, for each run that reaches into the `count` keys from there.
  template <typename Visit>
  __device__ void for_each_run(int key, int count, Visit visit) const {
#pragma unroll 1
    for (int run = run_from(key); run < end; run++) {
      const int start = __ldg(runs.starts + run) - key;
      if (start >= count) break;
      visit(max(start, 0), min(__ldg(runs.stops + run) - key, count));
    }
  }

  // A bit for each of the 64 keys from `key` on.
  __device__ u64 word(int key) const {
    u64 bits = 0;
    for_each_run(key, 64, [&](int start, int stop) { bits |= bits_between(start, stop); });
    return bits;
  }

  // Where the row's entries begin among its pattern's, when those are spelled out.
  __device__ u32 first_position() const {
    const u32 earlier_lines = __ldg(runs.before + first) - __ldg(runs.before + pattern * runs.slots);
    return runs.height * earlier_lines + row % runs.height * length();
  }

  // Where its entries from `key` on begin.
  __device__ u32 position(int key) const {
    const int run = run_from(key);
    return first_position() + rank_of(run) + (run < end ? max(key - __ldg(runs.starts + run), 0) : 0);
  }

  // How many of the row's keys come before a run.
  __device__ int rank_of(int run) const { return __ldg(runs.before + run) - __ldg(runs.before + first); }

  // The run that holds the row's key number `rank`.
  __device__ int run_at(int rank) const {
    int low = first;
    for (int high = rank > 0 ? end : first; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      if (rank_of(middle) <= rank) low = middle;
      else high = middle;
    }
    return low;
  }

  __device__ int key_at(int rank) const {
    const int run = run_at(rank);
    return __ldg(runs.starts + run) + (rank - rank_of(run));
  }
};
