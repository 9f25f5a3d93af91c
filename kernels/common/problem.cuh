// One call of a fused engine, as its kernels see it. engines/structs.py mirrors these structs.
//
// Compile with ELEMENT (f32, f16 or bf16), KEY_DIM and VALUE_DIM, and a 0 or 1 for each HAS_ option.
#pragma once
#include "ptx/instructions.cuh"
#include "common/dropout.cuh"
#include "common/masks.cuh"

// The values of PASS: the forward, then the backward's pass over queries and its pass over keys.
#define FORWARD_PASS 0
#define QUERY_PASS 1
#define KEY_PASS 2

using Element = ELEMENT;
constexpr int kKeyDim = KEY_DIM, kValueDim = VALUE_DIM;
constexpr int kVectorBytes = 16;  // every row of every Element tensor starts on such a boundary
constexpr int kVector = kVectorBytes / sizeof(Element);
static_assert(kKeyDim > 0 && kValueDim > 0, "empty calls launch nothing");
static_assert(kKeyDim % kVector == 0 && kValueDim % kVector == 0, "the host pads head dimensions to whole vectors");

constexpr bool kHasMasks = HAS_MASKS, kHasBias = HAS_BIAS, kHasDropout = HAS_DROPOUT;
constexpr bool kHasEdgeKey = HAS_EDGE_KEY, kHasEdgeValue = HAS_EDGE_VALUE;
constexpr bool kIsGrouped = HAS_GROUPS;  // whether a unit of the key pass can have several heads
constexpr bool kNeedsPositions = kHasBias || kHasDropout || kHasEdgeKey || kHasEdgeValue;
// A row with one entry has a score gradient of exactly 0, but only if the backward sees that entry's value as the
// output. Dropout's gain would round it, so in 16 bits the output is also saved without.
constexpr bool kSavesUngained = kHasDropout && sizeof(Element) == 2;

// Tile kernels fold a row's peak into one multiply-add, which rounds too coarsely for huge scores.
constexpr float kLargestTrustedPeak = 4096;
__device__ inline bool is_trusted(float peak) { return fabsf(peak) <= kLargestTrustedPeak || peak == -infinity(); }

// A row's log-sum-exp in two terms: added up, a large peak would swallow the other.
struct alignas(8) RowStats {
  float peak, log_total;

  // In base 2. A NaN sends the row, and the keys that it lists, to the repair.
  __device__ float lse2() const { return is_trusted(peak) ? (peak + log_total) * kLog2E : not_a_number(); }
};

// What the backward's query pass leaves for its key pass.
struct alignas(16) RowTerms {
  float lse2;   // log-sum-exp in base 2, for tensor cores
  float delta;  // grad_out . out - grad_lse
  RowStats stats;

  __device__ static RowTerms load(const RowTerms* from) {
    const float4 x = __ldg(reinterpret_cast<const float4*>(from));
    return {x.x, x.y, {x.z, x.w}};
  }
};

struct Problem {
  View<const Element> query, key, value;
  View<const float> bias;  // per entry, as are the edge features
  View<const Element> edge_key, edge_value;
  View<Element> out;
  View<Element> ungained;  // `out` before dropout's gain; present in training if kSavesUngained
  View<bf16> residual;     // what rounding took from `saved_out`; may be absent
  View<RowStats> stats;
  Masks masks;
  Dropout dropout;
  alignas(8) int heads;
  alignas(8) int heads_per_key;
  alignas(8) float scale;

  __device__ float gain() const { return kHasDropout ? dropout.gain : 1; }

  // The output as the backward reads it, and the factor that it lacks.
  __device__ const View<Element>& saved_out() const { return kSavesUngained ? ungained : out; }
  __device__ float missing_gain() const { return kSavesUngained ? dropout.gain : 1; }
};

// The key pass works on units: runs of `heads_per_unit` heads with the same keys and the same pattern.
struct Gradients {
  View<const Element> out;
  View<const float> lse;  // may be absent
  View<RowTerms> terms;
  View<Element> query, key, value;  // `key` and `value` have a head per unit
  View<float> bias;
  View<Element> edge_key, edge_value;
  alignas(8) int heads_per_unit;
};
