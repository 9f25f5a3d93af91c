// Whether an unsorted line of a band lists a column twice. Every thread of the block takes part.
#pragma once
#include "plan/window.cuh"

constexpr int kHashCells = sizeof(Scratch::bitmap) / sizeof(int);
constexpr int kMostHashedEntries = kHashCells / 2;  // at a time
constexpr int kNoColumn = -1;

// A set of columns in shared memory, by open addressing.
struct ColumnSet {
  int* cells;
  u32 size;

  // Returns whether it was there already.
  __device__ bool insert(int column) const {
    for (u32 cell = __umulhi(mix_bits(column), size);; cell = cell + 1 < size ? cell + 1 : 0) {
      const int held = atomicCAS(cells + cell, kNoColumn, column);
      if (held == kNoColumn || held == column) return held == column;
    }
  }
};

// The band's lines, and a numbering of the entries of those that are short enough to be hashed.
struct BandLines {
  Span spans[kTileSize];
  int firsts[kTileSize + 1];

  __device__ void set(Span own) {
    int total = 0;
    const int first = exclusive_scan<kMostThreads>(own.length() <= kMostHashedEntries ? own.length() : 0, total);
    if (threadIdx.x < kTileSize) spans[threadIdx.x] = own;
    if (threadIdx.x <= kTileSize) firsts[threadIdx.x] = first;
    __syncthreads();
  }

  // The last line that starts no later than this entry, or kTileSize past the last entry.
  __device__ int line_of(int entry) const {
    int line = 0;
    for (int step = kTileSize; step > 0; step /= 2)
      if (line + step <= kTileSize && firsts[line + step] <= entry) line += step;
    return line;
  }
};

// As many lines at a time as fit, each in a set with two cells for an entry. Returns what this thread has seen.
__device__ inline bool short_line_repeats(const int* columns, const BandLines& lines, int* cells) {
  bool repeats = false;
  for (int first = 0, end; first < lines.firsts[kTileSize]; first = end) {
    end = lines.firsts[lines.line_of(first + kMostHashedEntries)];
    for (int cell = threadIdx.x; cell < 2 * (end - first); cell += blockDim.x) cells[cell] = kNoColumn;
    __syncthreads();
    for (int entry = first + threadIdx.x; entry < end; entry += blockDim.x) {
      const int line = lines.line_of(entry), start = lines.firsts[line];
      const ColumnSet set = {cells + 2 * (start - first), 2u * lines.spans[line].length()};
      repeats |= set.insert(__ldg(columns + lines.spans[line].begin + (entry - start)));
    }
    __syncthreads();
  }
  return repeats;
}

// The window is of no further use. It counts the distinct columns of each long line.
__device__ inline bool has_repeats(const EntrySource& source, Window& window, Scratch& scratch) {
  __shared__ BandLines lines;
  lines.set(window.own_span);
  bool repeats = short_line_repeats(source.of_pattern(window.pattern), lines, reinterpret_cast<int*>(scratch.bitmap));
  for (int line = 0; line < kTileSize; line++) {
    if (lines.spans[line].length() <= kMostHashedEntries) continue;
    window.read_only(threadIdx.x == line ? window.own_span : Span{});
    window.count(false);
    repeats |= window.columns < lines.spans[line].length();
  }
  return __syncthreads_or(repeats);
}

__device__ inline bool has_repeats(const RunSource&, Window&, Scratch&) { return false; }
