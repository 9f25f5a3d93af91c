// Products of rows with one head's matrix W of an `EdgeProjection`, which has kDim channels and kCount features.
//
//   turn(row)                       W^T row, for a row of Elements
//   turn_both(row, to, other, to)   the same for two
//   add_to<n>(rows, features)       adds W features(i) to each of n rows
//
// The whole warp calls them. Each reads W once, for all the rows that it is given.
#pragma once
#include "common/fragment.cuh"
#include "ptx/mma.cuh"

template <int kDim, int kCount>
class Projection {
  static constexpr int kPadded = in_quads(kCount ? kCount : 1);
  const Element* const matrix;

  // This lane's share of the first feature's weights. Were its origin known, all of W would be kept in registers.
  __device__ const Element* first_share() const { return opaque(matrix); }

 public:
  using Row = Fragment<kDim>;
  using Features = Fragment<kPadded, kQuad>;
  using PackedFeatures = Packed<kPadded, float>;

  __device__ Projection(const Projected& term, int head)
      : matrix(term.matrices + i64(head) * (kCount * kDim) + Row::start(0)) {}

  __device__ static const float* features_of(const Projected& term, int batch, u32 position) {
    return term.features + batch * term.batch_stride + u64(position) * kPadded;
  }

  __device__ void add_to(Row& row, const Features& features) const {
    add_to<1>(&row, [&](int) { return features; });
  }

#if !BY_TENSOR_CORES
  __device__ Features turn(const Row& row) const {
    Features turned;
    for_each_feature([&](const Packed<kDim>& weights, int lane, int i) { keep(row.dot(weights), turned, lane, i); });
    return turned;
  }

  template <typename OtherRow, typename OtherFeatures>
  __device__ void turn_both(const Row& row, Features& turned, const OtherRow& other, OtherFeatures& its) const {
    for_each_feature([&](const Packed<kDim>& weights, int lane, int i) {
      keep(row.dot(weights), turned, lane, i);
      keep(other.dot(weights), its, lane, i);
    });
  }

  template <int kRows, typename GetFeatures>
  __device__ void add_to(Row* rows, GetFeatures features) const {
    for_each_feature([&](const Packed<kDim>& weights, int lane, int i) {
#pragma unroll
      for (int n = 0; n < kRows; n++) rows[n].add(weights, __shfl_sync(kWholeWarp, features(n)[i], lane, kLanes));
    });
  }

 private:
  static constexpr int kMostUnrolled = 32;

  // Calls `visit(weights, lane, i)` for each feature in turn. It is value `i` of that lane's share.
  template <typename Visit>
  __device__ void for_each_feature(Visit visit) const {
    const Element* const first = first_share();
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

  template <typename Any>
  __device__ static void keep(float sum, Any& turned, int lane, int i) {
    if (lane_in_subwarp() == lane) turned.values[i] = sum;
  }
#else
  // A warp's eight subwarps have one head, and are the upper rows of a product. Its depth and its columns may be in any
  // order, so each lane keeps the channels and the features that it has.
  static_assert(kLanes == 4 && sizeof(Element) == 2, "four lanes hold a row of a product, two values to a word");

  __device__ Features turn(const Row& row) const {
    Features turned, unused;
    turn_both(row, turned, Row(), unused);
    return turned;
  }

  template <typename OtherRow, typename OtherFeatures>
  __device__ void turn_both(const Row& row, Features& turned, const OtherRow& other, OtherFeatures& its) const {
#pragma unroll
    for (int pair = 0; pair < Features::kValues; pair += 2) {
      const Packed<kDim> weights = weights_of(pair);
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < Row::kValues; i += 4) {
        const u32 left[4] = {word_of(row, i), word_of(other, i), word_of(row, i + 2), word_of(other, i + 2)};
        const u32 right[2] = {weights.word(i), weights.word(i + 2)};
        add_product(sums, left, right);
      }
      turned.values[pair] = sums[0], turned.values[pair + 1] = sums[1];
      its.values[pair] = sums[2], its.values[pair + 1] = sums[3];
    }
  }

  // The lower rows multiply what rounding took from the features.
  template <int kRows, typename GetFeatures>
  __device__ void add_to(Row* rows, GetFeatures features) const {
#pragma unroll
    for (int quad = 0; quad < Features::kValues; quad += kQuad) {
      const Packed<kDim> first = weights_of(quad), second = weights_of(quad + 2);
#pragma unroll
      for (int i = 0; i < Row::kValues; i += 2) {
        const u32 right[2] = {transposed(first.word(i)), transposed(second.word(i))};
#pragma unroll
        for (int n = 0; n < kRows; n++) {
          const Features x = Features::of(features(n)), rest = x.rounding_error();
          const u32 left[4] = {word_of(x, quad), word_of(rest, quad), word_of(x, quad + 2), word_of(rest, quad + 2)};
          float sums[4] = {};
          add_product(sums, left, right);
          rows[n].values[i] += sums[0] + sums[2], rows[n].values[i + 1] += sums[1] + sums[3];
        }
      }
    }
  }

 private:
  // Subwarp 2l + c loads the weights of the feature that is value `pair + c` of lane l.
  __device__ Packed<kDim> weights_of(int pair) const {
    const int subwarp = lane_in_warp() / kLanes;
    const int feature = (pair / kQuad * kLanes + subwarp / 2) * kQuad + pair % kQuad + subwarp % 2;
    Packed<kDim> weights;
    weights.load_share(first_share() + feature * kDim, feature < kCount);
    return weights;
  }

  template <typename Any>
  __device__ static u32 word_of(const Any& x, int i) {
    return pack_pair<Element>(x[i], x[i + 1]);
  }

  // Pinned, or it could be moved into a branch that only some lanes take.
  __device__ static void add_product(float (&sums)[4], const u32* left, const u32* right) {
    multiply_add(sums, left, right);
    pin(sums[0]);
  }

  // Of the 8 x 8 values that a warp holds in one word.
  __device__ static u32 transposed(u32 word) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
  }
#endif
};
