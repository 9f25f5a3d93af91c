// The sum over channels that a score starts from: of q * (k + edge), or of the call's `product_mod`.
#pragma once
#include "common/fragment.cuh"

// A lane's share of the sum, and its derivatives.
struct ProductSlopes {
  float share = 0;
  KeyFragment by_query, by_key, by_edge;
};

// For this lane's channels of one head.
class Product {
  static constexpr int kValues = KeyFragment::kValues;
  ProductMod mods[kValues];

  // Padding is zeros, of which only the default product makes zero.
  __device__ static bool counts(int i) {
    return !kHasProductMod || kTerms == kLanes * kValues || KeyFragment::channel(i) < kTerms;
  }

 public:
  __device__ Product(const Problem& problem, int head) {
#pragma unroll
    for (int i = 0; i < kValues; i++) mods[i] = problem.product_mod(head, KeyFragment::channel(i));
  }

  // What the caller leaves unused is never computed.
  template <typename Query, typename Key>
  __device__ ProductSlopes of(const Query& query, const Key& key, const KeyFragment& edge) const {
    ProductSlopes all;
#pragma unroll
    for (int i = 0; i < kValues; i++) {
      const ProductModSlopes term = mods[i].with_slopes(all.share, query[i], key[i], edge[i]);
      all.share = counts(i) ? term.value : all.share;
      all.by_query.values[i] = term.by_q, all.by_key.values[i] = term.by_k;
      all.by_edge.values[i] = counts(i) ? term.by_edge : 0;
    }
    return all;
  }

  // Of learnt tensors, given the gradient of the sum. Most stay in registers until `flush`.
  template <typename Key>
  __device__ void add_gradients(const KeyFragment& query, const Key& key, const KeyFragment& edge, float grad,
                                const Gradients& grads) {
#pragma unroll
    for (int i = 0; i < kValues; i++)
      if (counts(i) && KeyFragment::is_writer())
        mods[i].add_gradients(query[i], key[i], edge[i], grad, grads.product_mod_sink());
  }

  __device__ void flush(const Gradients& grads) {
#pragma unroll
    for (int i = 0; i < kValues; i++) mods[i].flush(grads.product_mod_sink());
  }
};
