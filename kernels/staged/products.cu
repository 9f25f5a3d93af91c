// SDDMM and SpMM on a pattern's own rows, for one whose entries the host has not counted, as cuSPARSE would need.
#include "staged/rows.cuh"

static_assert(kLanes == kWarpSize, "a warp's lanes share the channels of each entry");
constexpr int kEntries = 4, kChannels = 4;  // that a lane has in flight

// An operand with a line for each key. Consecutive heads of the call share one of its heads.
struct Dense {
  View<const Real> lines;
  alignas(8) int heads_per_key;
  alignas(8) int dim;

  __device__ const Real* at(const Row& row, int entry) const {
    return lines.at(row.batch, row.head / heads_per_key, row.columns[entry]);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    sample(Real* __restrict__ values, const Real* __restrict__ by_row, const __grid_constant__ Dense dense,
           const __grid_constant__ Rows rows) {
  const Row row(rows);
  if (!row.exists) return;
  for (int first = row.begin - lane_in_warp(); first < row.end; first += kEntries) {
    Real sums[kEntries] = {};
    for (int channel = lane_in_warp(); channel < dense.dim; channel += kWarpSize) {
      const Real own = by_row[row.id * dense.dim + channel];
#pragma unroll
      for (int i = 0; i < kEntries; i++) sums[i] += own * dense.at(row, min(first + i, row.end - 1))[channel];
    }
#pragma unroll
    for (int i = 0; i < kEntries; i++) {
      const Real sum = lane_sum<kWarpSize>(sums[i]);
      if (lane_in_warp() == i && first + i < row.end) values[row.first_value + first + i] = sum;
    }
  }
}

// With `skip_zeros`, a value of 0 adds nothing, even against NaN.
extern "C" __global__ void __launch_bounds__(kThreads)
    combine(Real* __restrict__ by_row, const Real* __restrict__ values, const __grid_constant__ Dense dense,
            const __grid_constant__ Rows rows, i64 skip_zeros) {
  const Row row(rows);
  for (int first = lane_in_warp(); row.exists && first < dense.dim; first += kChannels * kWarpSize) {
    Real sums[kChannels] = {};
#pragma unroll kEntries
    for (int entry = row.begin - lane_in_warp(); entry < row.end; entry++) {
      const Real value = values[row.first_value + entry], *line = dense.at(row, entry) + first;
#pragma unroll
      for (int i = 0; i < kChannels; i++)
        if (first + i * kWarpSize < dense.dim && !(skip_zeros && value == 0)) sums[i] += value * line[i * kWarpSize];
    }
#pragma unroll
    for (int i = 0; i < kChannels; i++)
      if (first + i * kWarpSize < dense.dim) by_row[row.id * dense.dim + first + i * kWarpSize] = sums[i];
  }
}
