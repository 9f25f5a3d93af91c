// Checks CSR indices, or a list of edges, in one launch, where torch would take a dozen.
//
// Compile with OFFSET_TYPE and COLUMN_TYPE.
#include "pattern/report.cuh"

constexpr int kThreads = 1024;

struct Csr {
  alignas(8) u32 patterns;
  alignas(8) u32 rows;
  alignas(8) u32 entries;  // slots in each pattern, with padding
  alignas(8) u32 keys;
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

// For a list of `csr.entries` edges, [2, edges], and the `offset` that sorting it gave.
extern "C" __global__ void __launch_bounds__(kThreads)
    check_edges(const __grid_constant__ Csr csr, const i64* __restrict__ ends, i64 end_stride, i64 edge_stride,
                const int* __restrict__ offset, Report* reports) {
  Report report = {};
  for_each(csr.entries, [&](u32 edge) {
    const u64 source = ends[edge * edge_stride], target = ends[edge * edge_stride + end_stride];
    report.faults |= (source >= csr.keys) | (target >= csr.rows);
  });
  for_each(csr.rows, [&](u32 row) { report.longest_row = max(report.longest_row, offset[row + 1] - offset[row]); });
  if (blockIdx.x + threadIdx.x == 0) report.entries = offset[csr.rows];
  report.send(reports);
}

// The `verdict` has so many zeros, but starts with the reports joined into one. A fault empties every row, since
// faulty offsets could lead a later kernel out of bounds, or over every entry once for each row.
extern "C" __global__ void __launch_bounds__(kThreads)
    give_verdict(const Report* reports, i64 report_count, i64* verdict, i64 length, int* offset, i64 count) {
  Report own = {};
  for (int i = threadIdx.x; i < report_count; i += kThreads) {
    const auto [longest_row, entries, faults] = reports[i];
    own = {max(own.longest_row, longest_row), own.entries + entries, own.faults | faults};
  }
  const Report all = own.of_block();
  if (all.faults) for_each(count, [&](u32 i) { offset[i] = 0; });
  for_each(length, [&](u32 i) { verdict[i] = i == 0 ? all.longest_row : i == 1 ? all.entries : i == 2 && all.faults; });
}

// For rows that are sorted. It sets `found` if one lists a column twice.
extern "C" __global__ void __launch_bounds__(kThreads)
    find_repeats(const __grid_constant__ Csr csr, const int* __restrict__ offset, const int* __restrict__ columns,
                 int* found) {
  bool repeats = false;
  for_each(csr.patterns * csr.entries, [&](u32 i) {
    if (repeats || i == 0 || columns[i] != columns[i - 1]) return;
    const int slot = i % csr.entries, *starts = offset + i / csr.entries * (csr.rows + 1);
    repeats = slot < starts[csr.rows] && starts[segment_of(starts, csr.rows, slot)] != slot;
  });
  if (repeats) *found = 1;
}
