// One call of a fused engine, as its kernels see it. engines/structs.py mirrors these structs.
//
// Compile with the macros of engines/fused/variants.py.
#pragma once
#include "ptx/instructions.cuh"
#include "common/dropout.cuh"
#include "common/masks.cuh"
#include "common/row_stats.cuh"
#include "common/softmax_state.cuh"
#include "functions/mods.cuh"
#include "functions/totals.cuh"

// The values of PASS: the forward, then the backward's pass over queries and its pass over keys.
#define FORWARD_PASS 0
#define QUERY_PASS 1
#define KEY_PASS 2

using Element = ELEMENT;
constexpr int kKeyDim = KEY_DIM, kValueDim = VALUE_DIM;
constexpr int kVectorBytes = 16;  // every row of every Element tensor starts on such a boundary
constexpr int kVector = kVectorBytes / sizeof(Element);
static_assert(kKeyDim > 0 && kValueDim > 0, "empty calls launch nothing");
constexpr bool kHasScalarKeys = kKeyDim == 1;  // as in GAT. Queries and keys then need neither padding nor alignment
static_assert((kHasScalarKeys || kKeyDim % kVector == 0) && kValueDim % kVector == 0,
              "the host pads head dimensions to whole vectors");
constexpr int kTerms = TERMS;                     // the channels of a key that `product_mod` is given: not the padding
constexpr bool kKeyHoldsValue = KEY_HOLDS_VALUE;  // a value is the first channels of its key, and is not loaded again

constexpr bool kHasMasks = HAS_MASKS, kHasBias = HAS_BIAS, kHasDropout = HAS_DROPOUT;
constexpr bool kHasEdgeKey = HAS_EDGE_KEY, kHasEdgeValue = HAS_EDGE_VALUE;
constexpr bool kHasSinks = HAS_SINKS, kHasScoreMod = HAS_SCORE_MOD, kHasProductMod = HAS_PRODUCT_MOD;
constexpr bool kIsGrouped = HAS_GROUPS;  // whether a unit of the key pass can have several heads
constexpr int kKeyFeatures = KEY_FEATURES, kValueFeatures = VALUE_FEATURES;  // of a projected edge term, or 0
constexpr bool kSharesEdges = SHARES_EDGES;  // the value's edge term is the key's, which gets the whole gradient
constexpr bool kHasEdges = kHasEdgeKey || kHasEdgeValue || kKeyFeatures || kValueFeatures;
constexpr bool kNeedsPositions = kHasBias || kHasDropout || kHasEdges;
// A row with one entry has a score gradient of exactly 0, but only if the backward sees that entry's value as the
// output. Dropout's gain would round it, so in 16 bits the output is also saved without.
constexpr bool kSavesUngained = kHasDropout && sizeof(Element) == 2;

// An `EdgeProjection`, as gather/projection_layout.cu lays it out. Its bias is the weight of a last feature that is 1.
struct Projected {
  const float* features;  // [batch, entry, feature], padded with zeros to whole quads
  i64 batch_stride;
  const Element* matrices;  // [head, feature, channel]
};

struct Problem {
  View<const Element> query, key, value;
  View<const float> bias;  // per entry, as are the edge features
  View<const Element> edge_key, edge_value;
  Projected projected_key, projected_value;
  View<Element> out;
  View<Element> ungained;  // `out` before dropout's gain; present in training if kSavesUngained
  View<bf16> residual;     // what rounding took from `saved_out`; may be absent
  View<RowStats> stats;
  Masks masks;
  Dropout dropout;
  alignas(8) int heads;
  Divisor heads_per_key;
  alignas(8) float scale;
  const float* sink_logits;  // [head]
  i64 sink_stride;
  Slot arguments[ScoreMod::kSlots + ProductMod::kSlots + 1];

  __device__ ScoreMod score_mod(int batch, int head) const { return ScoreMod(arguments, batch, head); }
  __device__ ProductMod product_mod(int head, int d) const { return ProductMod(arguments + ScoreMod::kSlots, head, d); }

  // Counts a head's sink into a row's whole state, once. Returns the factor by which the row's sums must shrink.
  __device__ float add_sink(SoftmaxState<float>& state, int head) const {
    if (!kHasSinks) return 1;
    const float logit = __ldg(sink_logits + head * sink_stride), shrink = state.raise(logit);
    state.total += state.weight(logit);
    return shrink;
  }

  __device__ float gain() const { return kHasDropout ? dropout.gain : 1; }

  // The output as the backward reads it, and the factor that it lacks.
  __device__ const View<Element>& saved_out() const { return kSavesUngained ? ungained : out; }
  __device__ float missing_gain() const { return kSavesUngained ? dropout.gain : 1; }
};

// An entry's probability after dropout, and the gradient of its score.
struct alignas(8) EntryRecord {
  float weight, score;

  __device__ static EntryRecord load(const EntryRecord* from, bool wanted) {
    const u64 bits = load_bits_if<sizeof(EntryRecord)>(from, wanted);
    return {__uint_as_float(u32(bits)), __uint_as_float(u32(bits >> 32))};
  }

  // As a hidden entry is. Its rows may hold anything.
  __device__ bool is_idle() const { return weight == 0 && score == 0; }
};

struct alignas(8) EntryEnds {
  int row, key;

  __device__ static EntryEnds load(const EntryEnds* from, bool wanted) {
    const u64 bits = load_bits_if<sizeof(EntryEnds)>(from, wanted);
    return {int(bits), int(bits >> 32)};
  }
};

// With edge terms, the query pass leaves these, so that no later kernel need work out a score again.
struct EdgeNotes {
  View<EntryRecord> records;
  View<EntryEnds> ends;      // may be absent; with no stride where the pattern is shared
  View<float> feature_sums;  // a `FeaturePair` for each row: see common/edges.cuh
  View<float> turned;        // likewise; may be absent
};

// The key pass works on units: runs of `heads_per_unit` heads with the same keys and the same pattern.
struct Gradients {
  View<const Element> out;
  View<const float> lse;            // may be absent
  View<RowTerms> terms;             // with sinks every row's must be written, since their gradient comes from these
  View<Element> query, key, value;  // `key` and `value` have a head per unit
  View<float> bias;
  View<Element> edge_key, edge_value;
  EdgeNotes notes;
  alignas(8) int heads_per_unit;
  Total totals[ScoreMod::kLearnt + ProductMod::kLearnt + 1];

  __device__ GlobalSink<SUMS_EXACTLY> score_mod_sink() const { return {totals}; }
  __device__ GlobalSink<SUMS_EXACTLY, kVector> product_mod_sink() const { return {totals + ScoreMod::kLearnt}; }
};
