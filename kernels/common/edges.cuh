// Edge terms: spelled out by the caller, or a matrix W for each head times a few features f for each entry.
//
// A projected term is seldom formed. Since q . (W f) = (W^T q) . f, a row is turned into the features' space once, and
// since sum(c W f) = W sum(c f), sums of features are turned back once. Only a `product_mod` needs W f itself.
#pragma once
#include "common/fragment.cuh"

constexpr bool kSpellsKey = kKeyFeatures && kHasProductMod;
constexpr bool kTurnsKey = kKeyFeatures && !kHasProductMod, kTurnsValue = kValueFeatures;

// One head's matrix. The whole warp calls its functions, which read it once for all the rows that they are given.
template <int kDim, int kCount>
class Projection {
  static constexpr int kPadded = in_quads(kCount ? kCount : 1);
  static constexpr int kMostUnrolled = 32;
  const Element* const matrix;

  // Calls `visit(weights, lane, i)` for each feature in turn. It is value `i` of that lane's share.
  template <typename Visit>
  __device__ void for_each_feature(Visit visit) const {
    const Element* const first = opaque(matrix);  // or all of it would be kept in registers
#pragma unroll
    for (int v = 0; v < Features::kVectors; v++) {
#pragma unroll(kCount <= kMostUnrolled ? kLanes : 1)
      for (int lane = 0; lane < kLanes; lane++) {
#pragma unroll
        for (int i = 0; i < kQuad; i++) {
          const int feature = (v * kLanes + lane) * kQuad + i;
          if (feature >= kCount) continue;
          Packed<kDim> weights;
          weights.load_share(first + feature * kDim, true);
          visit(weights, lane, v * kQuad + i);
        }
      }
    }
  }

 public:
  using Row = Fragment<kDim>;
  using Features = Fragment<kPadded, kQuad>;
  using PackedFeatures = Packed<kPadded, float>;

  __device__ Projection(const Projected& term, int head)
      : matrix(term.matrices + i64(head) * (kCount * kDim) + Row::start(0)) {}

  __device__ static const float* features_of(const Projected& term, int batch, int position) {
    return term.features + batch * term.batch_stride + i64(position) * kPadded;
  }

  // W^T row.
  __device__ Features turn(const Row& row) const {
    Features turned;
    for_each_feature([&](const Packed<kDim>& weights, int lane, int i) { keep(row.dot(weights), turned, lane, i); });
    return turned;
  }

  // The same for two rows of one length.
  template <typename OtherRow, typename OtherFeatures>
  __device__ void turn_both(const Row& row, Features& turned, const OtherRow& other, OtherFeatures& its) const {
    for_each_feature([&](const Packed<kDim>& weights, int lane, int i) {
      keep(row.dot(weights), turned, lane, i);
      keep(other.dot(weights), its, lane, i);
    });
  }

  // Adds W features(n) to each row n.
  template <int kRows, typename GetFeatures>
  __device__ void add_to(Row* rows, GetFeatures features) const {
    for_each_feature([&](const Packed<kDim>& weights, int lane, int i) {
#pragma unroll
      for (int n = 0; n < kRows; n++) rows[n].add(weights, __shfl_sync(kWholeWarp, features(n)[i], lane, kLanes));
    });
  }

  __device__ void add_to(Row& row, const Features& features) const {
    add_to<1>(&row, [&](int) { return features; });
  }

 private:
  template <typename Any>
  __device__ static void keep(float sum, Any& turned, int lane, int i) {
    if (lane_in_subwarp() == lane) turned.values[i] = sum;
  }
};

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
