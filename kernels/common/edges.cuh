// Edge terms: spelled out by the caller, or a matrix W for each head times a few features f for each entry.
//
// A projected term is seldom formed. Since q . (W f) = (W^T q) . f, a row is turned into the features' space once, and
// since sum(c W f) = W sum(c f), sums of features are turned back once. Only a `product_mod` needs W f itself.
#pragma once
#include "common/projection.cuh"

constexpr bool kSpellsKey = kKeyFeatures && kHasProductMod;
constexpr bool kTurnsKey = kKeyFeatures && !kHasProductMod, kTurnsValue = kValueFeatures;

using KeyProjection = Projection<kKeyDim, kKeyFeatures>;
using ValueProjection = Projection<kValueDim, kValueFeatures>;

// One entry's terms. Those that are not `wanted` are zeros.
struct EntryEdges {
  Packed<kKeyDim> key;
  Packed<kValueDim> value;
  KeyProjection::PackedFeatures key_features;
  ValueProjection::PackedFeatures value_features;

  __device__ void load_key(const Problem& problem, int batch, int head, int position, bool wanted) {
    if (kHasEdgeKey) key.load(problem.edge_key.at(batch, head, position), wanted);
    if (kKeyFeatures) key_features.load(KeyProjection::features_of(problem.projected_key, batch, position), wanted);
  }

  __device__ void load(const Problem& problem, int batch, int head, int position, bool wanted) {
    load_key(problem, batch, head, position, wanted);
    if (kHasEdgeValue && kSharesEdges) value.take_from(key);
    else if (kHasEdgeValue) value.load(problem.edge_value.at(batch, head, position), wanted);
    if (kValueFeatures && kSharesEdges) value_features.take_from(key_features);
    else if (kValueFeatures)
      value_features.load(ValueProjection::features_of(problem.projected_value, batch, position), wanted);
  }
};

// What a `Product` is given as the edges of a batch of entries. The whole warp builds it.
template <int kCount>
struct EdgeKeys {
  KeyFragment of[kCount];

  __device__ EdgeKeys(const Problem& problem, int head, const EntryEdges (&edges)[kCount]) {
#pragma unroll
    for (int n = 0; n < kCount; n++) {
      if (kHasEdgeKey) of[n] = KeyFragment::of(edges[n].key);
      else if (!kHasProductMod) of[n] = KeyFragment().times(-1);  // adding -0 changes nothing, so it is compiled out
    }
    if constexpr (kSpellsKey)
      KeyProjection(problem.projected_key, head).add_to<kCount>(of, [&](int n) { return edges[n].key_features; });
  }
};

// Something in the features' space for each term that is turned. In memory the key's comes first.
struct FeaturePair {
  KeyProjection::Features key;
  ValueProjection::Features value;

  // A row's query, and the gradient of its output.
  __device__ static FeaturePair turned(const Problem& problem, int head, const KeyFragment& query,
                                       const ValueFragment& grad_out) {
    const KeyProjection of_key(problem.projected_key, head);
    FeaturePair pair;
    if constexpr (kTurnsKey && kSharesEdges) {
      of_key.turn_both(query, pair.key, grad_out, pair.value);
    } else {
      if constexpr (kTurnsKey) pair.key = of_key.turn(query);
      if constexpr (kTurnsValue) pair.value = ValueProjection(problem.projected_value, head).turn(grad_out);
    }
    return pair;
  }

  __device__ void add(const FeaturePair& other) { key.add(other.key), value.add(other.value); }

  __device__ void add(const EntryEdges& edges, const EntryRecord& factors) {
    if (kTurnsKey) key.add(edges.key_features, factors.score);
    if (kTurnsValue) value.add(edges.value_features, factors.weight);
  }

  __device__ void store(float* row) const {
    if (kTurnsKey) key.store(row);
    if (kTurnsValue) value.store(row + in_quads(kKeyFeatures));
  }

  __device__ static FeaturePair load(const float* row) {
    FeaturePair pair;
    if (kTurnsKey) pair.key = pair.key.load_floats(row);
    if (kTurnsValue) pair.value = pair.value.load_floats(row + in_quads(kKeyFeatures));
    return pair;
  }
};
