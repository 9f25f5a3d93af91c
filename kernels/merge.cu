// Joins the parts of split lines, for both fused engines. A team takes one line of one sharer, part by part in order.
#include "rows.cuh"

constexpr int kThreads = 64;

struct alignas(16) SplitLine {
  int pattern, line, first_part, part_count;  // a line of -1 is padding
};

struct Merge {
  const SplitLine* lines;
  alignas(8) u32 line_count;
  alignas(8) int part_stride;  // between two parts of one line
  float* parts;
  Schedule schedule;
};

template <int kWidth>
struct Parts {
  Site site;
  const float* first;
  i64 stride;
  int count = 0;

  __device__ explicit Parts(const Merge& merge) {
    const u32 sharers = merge.schedule.sharers;
    const i64 team = (i64(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
    if (team >= i64(merge.line_count) * sharers) return;
    const SplitLine line = merge.lines[team / sharers];
    if (line.line < 0) return;
    site = merge.schedule.site(line.pattern, team % sharers, line.line);
    first = part_of<kWidth>(merge.parts, line.first_part, sharers, team % sharers);
    stride = i64(merge.part_stride) * sharers * kWidth;
    count = line.part_count;
  }

  __device__ const float* operator[](int part) const { return first + part * stride; }

  template <int kDim>
  __device__ Fragment<kDim> sum(int start) const {
    Fragment<kDim> total;
#pragma unroll 8
    for (int part = 0; part < count; part++) total.add(Fragment<kDim>::load_floats((*this)[part] + start));
    return total;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
merge_forward(const __grid_constant__ Problem problem, const __grid_constant__ Merge merge) {
  const Parts<kOutputPartWidth> parts(merge);
  if (parts.count == 0) return;
  ValueFragment sum;
  SoftmaxState<float> state;
#pragma unroll 8
  for (int part = 0; part < parts.count; part++) {
    const float peak = parts[part][kValueDim], total = parts[part][kValueDim + 1];
    sum = sum.times(state.raise(peak));
    const float share = state.weight(peak);
    state.total += share * total;
    sum.add(ValueFragment::load_floats(parts[part]), share);
  }
  store_output(problem, parts.site, sum, state);
}

extern "C" __global__ void __launch_bounds__(kThreads)
merge_query(const __grid_constant__ Gradients grads, const __grid_constant__ Merge merge) {
  const Parts<kQueryPartWidth> parts(merge);
  if (parts.count == 0) return;
  parts.sum<kKeyDim>(0).store(grads.query.at(parts.site.batch, parts.site.unit, parts.site.line));
}

extern "C" __global__ void __launch_bounds__(kThreads)
merge_key(const __grid_constant__ Gradients grads, const __grid_constant__ Merge merge) {
  const Parts<kKeyPartWidth> parts(merge);
  if (parts.count == 0) return;
  parts.sum<kKeyDim>(0).store(grads.key.at(parts.site.batch, parts.site.unit, parts.site.line));
  parts.sum<kValueDim>(kKeyDim).store(grads.value.at(parts.site.batch, parts.site.unit, parts.site.line));
}
