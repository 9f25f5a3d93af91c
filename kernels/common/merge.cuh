// Joins the splits of a line that was too long for one task.
//
// Each split leaves float32 sums in a buffer and counts itself done. Whichever finishes last adds them all up, always
// in the same order, so the result does not depend on which that is.
#pragma once
#include "common/rows.cuh"

// Counts in a split that the calling kWidth lanes have stored. The whole warp calls it; `counter` may be null.
// The last split wraps the counter to 0, ready for the next launch.
template <int kWidth>
__device__ inline bool is_last_split(u32* counter, int split_count) {
  __threadfence();
  __syncwarp();
  const bool last = counter && threadIdx.x % kWidth == 0 && atomicInc(counter, split_count - 1) == split_count - 1;
  __threadfence();
  return kWidth == kWarpSize ? __any_sync(kWholeWarp, last) : __shfl_sync(kWholeWarp, int(last), 0, kWidth);
}

struct Splits {
  const float* first;
  i64 stride;
  int count;

  __device__ const float* operator[](int split) const { return first + split * stride; }

  template <int kDim>
  __device__ void store_sum(int start, const View<Element>& to, const Site& site) const {
    Fragment<kDim> total;
#pragma unroll 4
    for (int split = 0; split < count; split++) total.add(Fragment<kDim>::load_floats((*this)[split] + start));
    if (site.line >= 0) total.store(to.at(site.batch, site.unit, site.line));
  }
};

// A subwarp stores the results of one line, unless that is -1.
__device__ inline void merge_splits(const Problem& problem, const Gradients& grads, const Site& site,
                                    const Splits& splits) {
  if constexpr (PASS == FORWARD_PASS) {
    ValueFragment sum;
    SoftmaxState<float> state;
#pragma unroll 4
    for (int split = 0; split < splits.count; split++) {
      const float peak = __ldcg(splits[split] + kValueDim), total = __ldcg(splits[split] + kValueDim + 1);
      sum = sum.times(state.raise(peak));
      const float share = state.weight(peak);
      state.total += share * total;
      sum.add(ValueFragment::load_floats(splits[split]), share);
    }
    if (site.line >= 0) store_output(problem, site, sum, state);
  } else if constexpr (PASS == QUERY_PASS) {
    splits.store_sum<kKeyDim>(0, grads.query, site);
    FeaturePair sums;
    for (int split = 0; split < splits.count; split++) sums.add(FeaturePair::load(splits[split] + kKeyWidth));
    sums.store(grads.notes.feature_sums.at(site.batch, site.unit, site.line));
  } else {
    splits.store_sum<kKeyDim>(0, grads.key, site);
    splits.store_sum<kValueDim>(kKeyWidth, grads.value, site);
  }
}
