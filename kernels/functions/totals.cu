// Before and after a backward's passes: the gradients that are sums over many rows.
#include "common/grid.cuh"
#include "common/row_stats.cuh"
#include "common/softmax_state.cuh"
#include "functions/totals.cuh"

struct Clearing {
  uint4* vectors;
  i64 count;
};

struct Rounding {
  Total total;
  alignas(8) int ways;
  alignas(8) bool is_exact;
  void* gradient;
  i64 count;
  alignas(8) int bytes;  // of one element of the gradient
  alignas(8) bool is_bfloat;
};

struct SinkTerms {
  const float* logits;
  i64 logits_stride;
  View<const RowTerms> terms;
  alignas(8) u32 heads;
  alignas(8) u32 rows;
  i64 count;  // of one head's rows, over the batch
  Total total;
};

__device__ inline double float_sum(const Rounding& job, i64 index) {
  double sum = 0;
#pragma unroll 8
  for (u32 copy = 0; copy < job.total.copies; copy++)
    sum += static_cast<const float*>(job.total.sums)[job.total.place(copy, job.ways, index)];
  return sum;
}

__device__ inline double exact_sum(const Rounding& job, i64 index) {
  ExactSum all = {};
  for (u32 copy = 0; copy < job.total.copies; copy++) {
    const ExactSum& own = static_cast<const ExactSum*>(job.total.sums)[job.total.place(copy, job.ways, index)];
#pragma unroll
    for (int bin = 0; bin < ExactSum::kBins; bin++) all.bins[bin] += own.bins[bin];
    all.not_finite += own.not_finite;
  }
  double sum = 0;
#pragma unroll
  for (int bin = ExactSum::kBins - 1; bin >= 0; bin--) sum = sum * 0x1p32 + double(i64(all.bins[bin]));
  return sum * 0x1p-150 + all.not_finite;
}

extern "C" __global__ void __launch_bounds__(kThreads) clear_totals(const __grid_constant__ Clearing job) {
  if (thread_in_grid() < job.count) job.vectors[thread_in_grid()] = {0, 0, 0, 0};
}

extern "C" __global__ void __launch_bounds__(kThreads) round_total(const __grid_constant__ Rounding job) {
  const i64 index = thread_in_grid();
  if (index >= job.count) return;
  const double sum = job.is_exact ? exact_sum(job, index) : float_sum(job, index);
  if (job.bytes == 8) static_cast<double*>(job.gradient)[index] = sum;
  else if (job.bytes == 4) static_cast<float*>(job.gradient)[index] = sum;
  else
    static_cast<unsigned short*>(job.gradient)[index] =
        job.is_bfloat ? pack_pair<bf16>(sum, 0) : pack_pair<f16>(sum, 0);
}

// A sink's value is zero, so its score's gradient is its probability times -delta. A block writes one copy of a head's.
extern "C" __global__ void __launch_bounds__(kThreads) sum_sink_terms(const __grid_constant__ SinkTerms job) {
  __shared__ float warp_sums[kThreads / kWarpSize];
  const u32 head = blockIdx.x % job.heads, copy = blockIdx.x / job.heads;
  const float logit = job.logits[head * job.logits_stride];
  float sum = 0;
#pragma unroll 4
  for (i64 i = copy * kThreads + threadIdx.x; i < job.count; i += job.total.copies * kThreads) {
    const RowTerms terms = RowTerms::load(job.terms.at(i / job.rows, head, i % job.rows));
    sum -= exponential(logit - terms.stats.peak - terms.stats.log_total) * terms.delta;
  }
  sum = lane_sum<kWarpSize>(sum);
  if (lane_in_warp() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreads / kWarpSize; warp++) sum += warp_sums[warp];
  static_cast<float*>(job.total.sums)[job.total.place(copy, 1, head)] = logit == -infinity() ? 0 : sum;
}
