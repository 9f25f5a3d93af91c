// Which entries are hidden, and the rule from a dot product to a masked score.
#pragma once
#include "common/base.cuh"

constexpr int kAnyReach = 0x7fffffff;

struct Masks {
  const bool* key_padding;  // [batch, key]
  i64 key_padding_batch_stride, key_padding_key_stride;
  View<const bool> attention;  // [batch, head, row, key]
  i64 attention_key_stride;
  const i64* query_starts;  // [batch]; if null, `query_start` serves every batch element
  i64 query_starts_stride, query_start;
  alignas(8) bool is_causal;

  __device__ bool keeps_key(int batch, int key) const {
    return !key_padding || key_padding[batch * key_padding_batch_stride + key * key_padding_key_stride];
  }

  // How far past its row a key may lie.
  __device__ int reach(int batch) const {
    const i64 start = !is_causal ? kAnyReach : query_starts ? query_starts[batch * query_starts_stride] : query_start;
    return start > kAnyReach ? kAnyReach : start < -kAnyReach ? -kAnyReach : start;
  }

  __device__ bool keeps_pair(int batch, int head, int row, int key) const {
    return !attention.data || attention.at(batch, head, row)[key * attention_key_stride];
  }

  __device__ bool keeps(int batch, int head, int row, int key) const {
    return key - row <= reach(batch) && keeps_key(batch, key) && keeps_pair(batch, head, row, key);
  }
};

// Hiding selects rather than adds, so that a hidden NaN stays hidden. The explicit fma rounds the same way in every
// kernel: a backward must see exactly the scores that its forward saw.
template <typename Real>
__device__ inline Real masked_score(Real dot, Real scale, Real bias, bool visible) {
  return visible ? fma(dot, scale, bias) : Real(-infinity());
}
