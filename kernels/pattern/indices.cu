// Checks and transposes CSR indices, each in a launch or two where torch would take a dozen.
//
// Compile with OFFSET_TYPE and COLUMN_TYPE, the types that `copy_checked` reads, and SORT_KEY (short or int).
#include "pattern/report.cuh"

constexpr int kThreads = 1024;

struct Csr {
  alignas(8) u32 patterns;
  alignas(8) u32 rows;
  alignas(8) u32 entries;  // slots in each pattern, with padding
  alignas(8) u32 keys;
  alignas(8) u32 group;  // this many patterns are sorted together

  // Orders by pattern within its group, then by column. It starts at the type's lowest value, to use all its range.
  __device__ int sort_key(u32 pattern, u32 column) const {
    return pattern % group * (keys + 1) + column - (sizeof(SORT_KEY) == 2 ? 0x8000 : 0);
  }
};

// The grid's threads take turns over `count` items.
template <typename Visit>
__device__ inline void for_each(u32 count, Visit visit) {
#pragma unroll 4
  for (u32 i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) visit(i);
}

// Copies the indices as int32, with 0 for padding that is out of range. No value is used as an address.
extern "C" __global__ void __launch_bounds__(kThreads)
    copy_checked(const __grid_constant__ Csr csr, const OFFSET_TYPE* __restrict__ offset,
                 const COLUMN_TYPE* __restrict__ columns, int* __restrict__ own_offset, int* __restrict__ own_columns,
                 Report* reports) {
  Report report = {};
  for_each(csr.patterns * (csr.rows + 1), [&](u32 i) {
    const u32 row = i % (csr.rows + 1);
    const i64 end = offset[i], begin = row == 0 ? 0 : offset[i - 1];
    report.faults |= end < begin || end > (row == 0 ? 0 : csr.entries);
    report.longest_row = max(report.longest_row, int(end - begin));
    if (row == csr.rows) report.entries += end;
    own_offset[i] = end;
  });
  for_each(csr.patterns * csr.entries, [&](u32 i) {
    const i64 column = columns[i];
    const bool in_range = column >= 0 && column < csr.keys;
    if (!in_range) report.faults |= i64(i % csr.entries) < offset[i / csr.entries * (csr.rows + 1) + csr.rows];
    own_columns[i] = in_range ? column : 0;
  });
  report.send(reports);
}

// Before the sort: each slot's row, and its sort key, which puts padding last.
extern "C" __global__ void __launch_bounds__(kThreads)
    start_transpose(const __grid_constant__ Csr csr, const int* __restrict__ offset, const int* __restrict__ columns,
                    SORT_KEY* __restrict__ sort_keys, int* __restrict__ rows) {
  constexpr int kRun = 4;  // consecutive slots, which mostly share one search for their row
  const u32 runs = ceil_div(csr.entries, kRun);
  for_each(csr.patterns * runs, [&](u32 run) {
    const u32 pattern = run / runs, first = run % runs * kRun;
    const int* starts = offset + pattern * (csr.rows + 1);
    int row = -1;
    for (int slot = first; slot < min(int(first + kRun), int(csr.entries)); slot++) {
      if (row < 0 || (row < csr.rows && starts[row + 1] <= slot)) row = segment_of(starts, csr.rows + 1, slot);
      const u32 i = pattern * csr.entries + slot;
      sort_keys[i] = csr.sort_key(pattern, row < csr.rows ? columns[i] : csr.keys);
      rows[i] = row < csr.rows ? row : 0;
    }
  });
}

// After the sort, which gave each key's `source` within its group: the transpose's offsets and columns.
extern "C" __global__ void __launch_bounds__(kThreads)
    finish_transpose(const __grid_constant__ Csr csr, const SORT_KEY* __restrict__ sorted_keys,
                     const i64* __restrict__ source, const int* __restrict__ rows, int* __restrict__ offset,
                     int* __restrict__ columns) {
  for_each(csr.patterns * (csr.keys + 1), [&](u32 i) {
    const u32 pattern = i / (csr.keys + 1), key = i % (csr.keys + 1);
    offset[i] = count_below(sorted_keys + pattern * csr.entries, csr.entries, csr.sort_key(pattern, key));
  });
  for_each(csr.patterns * csr.entries,
           [&](u32 i) { columns[i] = rows[i - i % (csr.group * csr.entries) + source[i]]; });
}
