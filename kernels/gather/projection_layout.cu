// Lays an `EdgeProjection` out as the passes read it: see `Projected` in common/problem.cuh.
//
// Compile with ELEMENT, DIM (padded) and COUNT (of the features, with one for a bias).
#include "common/access.cuh"
#include "common/grid.cuh"

using Element = ELEMENT;
constexpr int kDim = DIM, kCount = COUNT, kQuads = ceil_div(kCount, kQuad);

// As the caller gave it, with any strides.
struct GivenProjection {
  View<const Element> features;  // [batch, entry, feature]
  View<const Element> weight;    // [head, channel, feature]
  View<const Element> bias;      // [head, channel]; may be absent
  alignas(8) u32 batches;
  alignas(8) u32 entries;
  alignas(8) int count;  // of the features
  alignas(8) u32 heads;
  alignas(8) int dim;
  float* laid_features;
  Element* matrices;
};

// A thread writes an element of the matrices, or else a quad of the features.
extern "C" __global__ void __launch_bounds__(kThreads)
    lay_out_projection(const __grid_constant__ GivenProjection given) {
  const i64 matrix_threads = i64(given.heads) * kCount * kDim, thread = thread_in_grid();
  if (i64 head = thread; thread < matrix_threads) {
    const int channel = take(head, kDim), feature = take(head, kCount);
    const bool is_bias = feature == given.count;
    const Element* from = is_bias ? given.bias.at(head, channel) : given.weight.at(head, channel, feature);
    store_one(given.matrices + thread, load_if(from, channel < given.dim && (!is_bias || given.bias.data)));
    return;
  }
  i64 batch = thread - matrix_threads;
  const int first = take(batch, kQuads) * kQuad, entry = take(batch, given.entries);
  if (batch >= given.batches) return;
  const auto read = [&](int feature) {
    const float x = load_if(given.features.at(batch, entry, feature), feature < given.count);
    return feature == given.count && given.bias.data ? 1.f : x;
  };
  reinterpret_cast<float4*>(given.laid_features)[thread - matrix_threads] = {read(first), read(first + 1),
                                                                             read(first + 2), read(first + 3)};
}
