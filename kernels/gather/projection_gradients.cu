// The gradients of one `EdgeProjection`, from the notes that the query pass left. Every sum has a fixed order.
//
// Compile as that pass, and with OF_VALUE: whether it is the value's term, and not also the key's.
#include "common/edges.cuh"
#include "common/product.cuh"
#include "common/grid.cuh"

constexpr bool kOfKey = !OF_VALUE, kOfValue = OF_VALUE || kSharesEdges;
constexpr int kDim = kOfKey ? kKeyDim : kValueDim, kCount = kOfKey ? kKeyFeatures : kValueFeatures;
constexpr int kQuads = ceil_div(kCount, kQuad);
using Own = Projection<kDim, kCount>;

// The gradients of a weight and its bias are sums over all rows or entries. Each copy has its own of those, and
// functions/totals.cu adds the copies up in order.
struct WeightSums {
  float* weight;  // [copy, head, channel, feature]
  float* bias;    // [copy, head, channel]; may be null
  alignas(8) u32 first_copy;
  alignas(8) u32 copies;    // of this launch
  alignas(8) int dim;       // without padding
  alignas(8) int features;  // without the bias
  alignas(8) u32 batches;
  alignas(8) u32 length;  // the rows or the entries of each

  __device__ void store(u32 copy, int heads, int head, int channel, int feature, float sum) const {
    const i64 output = (i64(first_copy + copy) * heads + head) * dim + channel;
    if (channel >= dim) return;
    if (feature < features) weight[output * features + feature] = sum;
    else if (feature == features && bias) bias[output] = sum;
  }

  // Calls `visit(batch, item)` for a copy's rows or entries.
  template <typename Visit>
  __device__ void for_each(u32 copy, Visit visit) const {
    const i64 total = i64(batches) * length, begin = total * copy / copies, end = total * (copy + 1) / copies;
    for (i64 batch = begin / length; batch * length < end; batch++) {
      const int stop = min(end - batch * length, i64(length));
#pragma unroll 4
      for (int item = max(begin - batch * length, 0ll); item < stop; item++) visit(batch, item);
    }
  }
};

struct FeatureGradient {
  Element* data;  // [batch, entry, feature]
  alignas(8) u32 batches;
  alignas(8) u32 entries;
  alignas(8) int count;
  alignas(8) u32 sharers;  // the call's batch elements that read each of `batches`
};

// Where a term is turned, its weight's gradient is a sum of outer products: of each query and each output's gradient
// with that row's sums of features. A thread has a vector of channels and a quad of features.
extern "C" __global__ void __launch_bounds__(kThreads, 2)
    sum_turned_weights(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
                       const __grid_constant__ WeightSums to) {
  i64 copy = thread_in_grid();
  const int feature = take(copy, kQuads) * kQuad, channel = take(copy, kDim / kVector) * kVector;
  const int head = take(copy, problem.heads);
  if (copy >= to.copies) return;
  Fragment<kVector> sums[kQuad];
  to.for_each(copy, [&](int batch, int row) {
    const auto add = [&](const View<const Element>& rows, int start) {
      Packed<kVector> channels;
      const float4 x = __ldg(reinterpret_cast<const float4*>(grads.notes.feature_sums.at(batch, head, row) + start));
      channels.vectors[0] = load_vector_if(rows.at(batch, head, row) + channel, true);
      if (x.x == 0 && x.y == 0 && x.z == 0 && x.w == 0) channels.vectors[0] = {};  // a row that sees nothing may be NaN
      sums[0].add(channels, x.x), sums[1].add(channels, x.y), sums[2].add(channels, x.z), sums[3].add(channels, x.w);
    };
    if (kOfKey && kTurnsKey) add(problem.query, feature);
    if (kOfValue) add(grads.out, in_quads(kKeyFeatures) + feature);
  });
#pragma unroll
  for (int i = 0; i < kVector * kQuad; i++)
    to.store(copy, problem.heads, head, channel + i / kQuad, feature + i % kQuad, sums[i % kQuad][i / kQuad]);
}

constexpr int kSpelledQuads = kQuads < 8 ? kQuads : 8;

// Where a `product_mod` is given the term, the sum is over entries. A thread has a channel and kSpelledQuads.
extern "C" __global__ void __launch_bounds__(kThreads, kSpelledQuads > 4 ? 1 : 2)
    sum_spelled_weights(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
                        const __grid_constant__ WeightSums to) {
  if (!(kOfKey && kSpellsKey)) return;
  i64 copy = thread_in_grid();
  const int channel = take(copy, to.dim), head = take(copy, problem.heads);
  const int first = take(copy, ceil_div(kQuads, kSpelledQuads)) * kSpelledQuads,
            key_head = head / problem.heads_per_key;
  if (copy >= to.copies) return;
  const ProductMod mod = problem.product_mod(head, channel);
  const Element* const matrix = problem.projected_key.matrices + i64(head) * (kCount * kDim) + channel;
  const auto weight_of = [&](int feature) { return load_if(matrix + feature * kDim, feature < kCount); };
  float weights[kSpelledQuads * kQuad], sums[kSpelledQuads * kQuad] = {};
#pragma unroll
  for (int i = 0; i < kSpelledQuads * kQuad; i++) weights[i] = weight_of(i);
  to.for_each(copy, [&](int batch, int position) {
    const EntryRecord record = EntryRecord::load(grads.notes.records.at(batch, head, position), true);
    const EntryEnds ends = EntryEnds::load(grads.notes.ends.at(batch, head, position), true);
    const bool counts = !record.is_idle();
    const float query = load_if(problem.query.at(batch, head, ends.row) + channel, counts);
    const float key = load_if(problem.key.at(batch, key_head, ends.key) + channel, counts);
    const float* const features = Own::features_of(problem.projected_key, batch, position);
    Packed<kQuad, float> own[kSpelledQuads];
#pragma unroll
    for (int quad = 0; quad < kSpelledQuads; quad++)
      own[quad].vectors[0] = load_vector_if(features + (first + quad) * kQuad, counts && first + quad < kQuads);
    float edge = 0;
    if constexpr (kQuads == kSpelledQuads) {
#pragma unroll
      for (int i = 0; i < kCount; i++) edge = fmaf(weights[i], own[i / kQuad][i % kQuad], edge);
    } else {
#pragma unroll 4
      for (int i = 0; i < kCount; i++) edge = fmaf(weight_of(i), features[i], edge);
    }
    float grad = mod.with_slopes(0, query, key, edge).by_edge * (record.score * problem.scale);
    pin(grad);  // without a branch, the next entries' loads overlap this
    grad = counts ? grad : 0;
#pragma unroll
    for (int i = 0; i < kSpelledQuads * kQuad; i++) sums[i] = fmaf(grad, own[i / kQuad][i % kQuad], sums[i]);
  });
#pragma unroll
  for (int i = 0; i < kSpelledQuads * kQuad; i++)
    to.store(copy, problem.heads, head, channel, first * kQuad + i, sums[i]);
}

// What one head of one entry sends back to its features. The whole warp calls it.
__device__ inline void add_feature_gradient(Own::Features& sum, const Problem& problem, const Gradients& grads,
                                            int batch, int head, int position, bool exists) {
  const EntryRecord record = EntryRecord::load(grads.notes.records.at(batch, head, position), exists);
  const EntryEnds ends = EntryEnds::load(grads.notes.ends.at(batch, head, position), exists);
  const bool counts = !record.is_idle();
  const float* const turned = grads.notes.turned.at(batch, head, ends.row);
  if constexpr (kOfKey && kSpellsKey) {
    EntryEdges edges[1];
    edges[0].load_key(problem, batch, head, position, counts);
    const auto query = KeyFragment::load(problem.query.at(batch, head, ends.row), counts);
    const auto key = KeyFragment::load(problem.key.at(batch, head / problem.heads_per_key, ends.key), counts);
    const auto slopes = Product(problem, head).of(query, key, EdgeKeys<1>(problem, head, edges).of[0]);
    const auto of_key = KeyProjection(problem.projected_key, head).turn(slopes.by_edge);
    if (counts) sum.add(of_key, record.score * problem.scale);
  } else if constexpr (kOfKey) {
    sum.add(Own::Features::load(turned, counts), record.score * problem.scale);
  }
  if constexpr (kOfValue) sum.add(Own::Features::load(turned + in_quads(kKeyFeatures), counts), record.weight);
}

// A subwarp takes an entry through all the heads that read it.
extern "C" __global__ void __launch_bounds__(kThreads)
    sum_feature_gradients(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
                          const __grid_constant__ FeatureGradient to) {
  const i64 item = thread_in_grid() / kLanes;
  const bool exists = item < i64(to.batches) * to.entries;
  i64 first = exists ? item : 0;
  const int position = take(first, to.entries);
  Own::Features sum;
  for (int batch = 0; batch < to.sharers; batch++)
#pragma unroll(kOfKey&& kSpellsKey ? 1 : 4)
    for (int head = 0; head < problem.heads; head++)
      add_feature_gradient(sum, problem, grads, first + batch, head, position, exists);
#pragma unroll
  for (int i = 0; i < sum.kValues; i++)
    if (exists && sum.channel(i) < to.count) store_one(to.data + item * to.count + sum.channel(i), sum[i]);
}
