// Attention one line at a time on CUDA cores: the whole of the gather engine, and the tile engine's repair.
//
// A subwarp of kLanes threads builds one of the three structs, calls `add` for the line's entries, then `store` or
// `store_split`. All the subwarps of a warp call `add` equally often.
#pragma once
#include "common/fragment.cuh"
#include "common/schedule.cuh"
#include "common/softmax_state.cuh"

using KeyFragment = Fragment<kKeyDim>;
using ValueFragment = Fragment<kValueDim>;

struct Entry {
  int other;     // the key that a query lists, or the query that lists a key
  int position;  // in the head's `columns`
  bool listed;   // false fills up a batch
};

// All that the call's options say about one entry.
struct EntryOptions {
  bool visible;
  float bias = 0, dropout = 1;
  Packed<kKeyDim> edge_key;
  Packed<kValueDim> edge_value;

  __device__ void load(const Problem& problem, int batch, int head, int row, int key, const Entry& entry) {
    visible = entry.listed && (!kHasMasks || problem.masks.keeps(batch, head, row, key));
    if (kHasBias && visible) {
      bias = *problem.bias.at(batch, head, entry.position);
      visible = bias != -infinity();
    }
    if (kHasDropout)
      dropout =
          problem.dropout.keeps(batch * problem.heads + head, row, key, entry.position) ? problem.dropout.gain : 0;
    if (kHasEdgeKey) edge_key.load(problem.edge_key.at(batch, head, entry.position), visible);
    if (kHasEdgeValue) edge_value.load(problem.edge_value.at(batch, head, entry.position), visible);
  }

  __device__ KeyFragment with_edge_key(KeyFragment key) const {
    if (kHasEdgeKey) key.add(edge_key);
    return key;
  }

  __device__ ValueFragment with_edge_value(ValueFragment value) const {
    if (kHasEdgeValue) value.add(edge_value);
    return value;
  }
};

struct KeyHead {
  const HeadRows<const Element> keys, values;

  __device__ KeyHead(const Problem& problem, const Site& site)
      : keys(problem.key, site.batch, site.unit / problem.heads_per_key),
        values(problem.value, site.batch, site.unit / problem.heads_per_key) {}
};

// The keys and values of a batch of one row's entries, all requested before any is used. Hidden ones are not read.
template <int kCount>
struct KeyBatch {
  EntryOptions options[kCount];
  Packed<kKeyDim> keys[kCount];
  Packed<kValueDim> values[kCount];

  __device__ KeyBatch(const Problem& problem, const Site& site, const KeyHead& head, const Entry (&entries)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      options[i].load(problem, site.batch, site.unit, site.line, entries[i].other, entries[i]);
      keys[i].load_share(head.keys[entries[i].other], options[i].visible);
      values[i].load_share(head.values[entries[i].other], options[i].visible);
    }
  }

  __device__ KeyFragment key(int i) const { return options[i].with_edge_key(KeyFragment::of(keys[i])); }
  __device__ ValueFragment value(int i) const { return options[i].with_edge_value(ValueFragment::of(values[i])); }
};

// `sum` is of the values that dropout kept, without its gain.
__device__ inline void store_output(const Problem& problem, const Site& site, const ValueFragment& sum,
                                    SoftmaxState<float> state) {
  const float shrink = problem.add_sink(state, site.unit);
  const ValueFragment out = sum.times(shrink * state.normaliser());
  out.times(problem.gain()).store(problem.out.at(site.batch, site.unit, site.line));
  if (kSavesUngained && problem.ungained.data) out.store(problem.ungained.at(site.batch, site.unit, site.line));
  if constexpr (sizeof(Element) == 2)
    if (problem.residual.data) out.rounding_error().store(problem.residual.at(site.batch, site.unit, site.line));
  if (lane_in_subwarp() == 0) *problem.stats.at(site.batch, site.unit, site.line) = {state.peak, logf(state.total)};
}

struct OutputRow {
  const Problem& problem;
  const Site site;
  const KeyHead key_head;
  const KeyFragment query;
  const ScoreMod score_mod;
  ValueFragment sum;
  SoftmaxState<float> state;

  __device__ OutputRow(const Problem& problem, const Site& site)
      : problem(problem),
        site(site),
        key_head(problem, site),
        query(KeyFragment::load(problem.query.at(site.batch, site.unit, site.line))),
        score_mod(problem.score_mod(site.batch, site.unit)) {}

  template <int kCount>
  __device__ void add(const Entry (&entries)[kCount]) {
    const KeyBatch<kCount> batch(problem, site, key_head, entries);
    float scores[kCount], highest = -infinity();
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const float score = masked_score(query.dot(batch.key(i)), problem.scale, batch.options[i].bias, true);
      const float modified = score_mod.value(score, site.line, entries[i].other);
      scores[i] = batch.options[i].visible ? modified : -infinity();
      highest = fmaxf(highest, scores[i]);
    }
    sum = sum.times(state.raise(highest));
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const float weight = state.weight(scores[i]);
      state.total += weight;
      if (ScoreMod::kCanHide && scores[i] == -infinity()) continue;  // its value was read, and may be NaN
      sum.add(batch.value(i), weight * (batch.options[i].dropout != 0));
    }
  }

  __device__ void store() const { store_output(problem, site, sum, state); }

  __device__ void store_split(float* split) const {
    sum.store(split);
    if (lane_in_subwarp() == 0) split[kValueDim] = state.peak, split[kValueDim + 1] = state.total;
  }
};

// One entry's probability after dropout, and the gradient of its score. Both are exactly 0 for a hidden entry.
struct EntryGradient {
  bool visible;
  float weight, score;
  float unmodified, of_modified;  // what `score_mod` was given, and the gradient of what it returned

  __device__ EntryGradient(const EntryOptions& options, float scale, const ScoreMod& mod, int row, int key,
                           const RowStats& stats, float delta, float product, float grad_dot_value) {
    unmodified = masked_score(product, scale, options.bias, true);
    const ScoreModSlopes modified = mod.with_slopes(unmodified, row, key);
    const float probability = exponential(modified.value - stats.peak - stats.log_total);
    visible = options.visible && !(ScoreMod::kCanHide && modified.value == -infinity());
    weight = visible ? probability * options.dropout : 0;
    of_modified = probability * (grad_dot_value * options.dropout - delta);
    score = visible ? of_modified * modified.by_score : 0;
  }

  // Whether the entry's rows may be added to sums. Those that were not read are zeros, which do no harm.
  __device__ bool is_harmless() const { return !ScoreMod::kCanHide || visible; }
};

// Float32 sums that key and value gradients are added to, when one pass finds all the gradients. Usually absent.
struct KeySums {
  View<float> key, value;
};

struct QueryGradientRow {
  const Problem& problem;
  const Gradients& grads;
  const KeySums* const key_sums;
  const Site site;
  const KeyHead key_head;
  const KeyFragment query;
  const ValueFragment grad_out;
  const RowStats stats;
  ScoreMod score_mod;
  bool learns = false;  // whether to add the gradients of learnt tensors, which `flush` must then complete
  float delta;
  KeyFragment sum;

  __device__ QueryGradientRow(const Problem& problem, const Gradients& grads, const Site& site,
                              const KeySums* key_sums = nullptr)
      : problem(problem),
        grads(grads),
        key_sums(key_sums),
        site(site),
        key_head(problem, site),
        query(KeyFragment::load(problem.query.at(site.batch, site.unit, site.line))),
        grad_out(ValueFragment::load(grads.out.at(site.batch, site.unit, site.line))),
        stats(*problem.stats.at(site.batch, site.unit, site.line)),
        score_mod(problem.score_mod(site.batch, site.unit)) {
    // When the softmax is sharp, gradients are small differences from delta, which the rounded output cannot give.
    ValueFragment out = ValueFragment::load(problem.saved_out().at(site.batch, site.unit, site.line));
    if constexpr (sizeof(Element) == 2)
      out.add(ValueFragment::load(problem.residual.at(site.batch, site.unit, site.line), problem.residual.data));
    const float grad_lse = grads.lse.data ? *grads.lse.at(site.batch, site.unit, site.line) : 0;
    delta = grad_out.dot(out) * problem.missing_gain() - grad_lse;
  }

  template <int kCount>
  __device__ void add(const Entry (&entries)[kCount]) {
    const KeyBatch<kCount> batch(problem, site, key_head, entries);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const KeyFragment key = batch.key(i);
      const EntryGradient grad(batch.options[i], problem.scale, score_mod, site.line, entries[i].other, stats, delta,
                               query.dot(key), grad_out.dot(batch.value(i)));
      if (grad.is_harmless()) sum.add(key, grad.score);
      if (grad.visible) store_entry_gradients(entries[i], grad);
      if (ScoreMod::kLearnt && learns && grad.visible && lane_in_subwarp() == 0)
        score_mod.add_gradients(grad.unmodified, site.line, entries[i].other, grad.of_modified, grads.score_mod_sink());
    }
  }

  __device__ void flush() { score_mod.flush(grads.score_mod_sink()); }

  // The host zeroes these tensors wherever there can be hidden entries or padding.
  __device__ void store_entry_gradients(const Entry& entry, const EntryGradient& grad) const {
    const KeyFragment grad_key = query.times(grad.score * problem.scale);
    const ValueFragment grad_value = grad_out.times(grad.weight);
    if (kHasBias && grads.bias.data && lane_in_subwarp() == 0)
      *grads.bias.at(site.batch, site.unit, entry.position) = grad.score;
    if (kHasEdgeKey) grad_key.store(grads.edge_key.at(site.batch, site.unit, entry.position));
    if (kHasEdgeValue) grad_value.store(grads.edge_value.at(site.batch, site.unit, entry.position));
    if (key_sums) {
      const int head = site.unit / problem.heads_per_key;
      grad_key.add_atomically(key_sums->key.at(site.batch, head, entry.other));
      grad_value.add_atomically(key_sums->value.at(site.batch, head, entry.other));
    }
  }

  __device__ void store_terms() const {
    if (lane_in_subwarp() == 0) *grads.terms.at(site.batch, site.unit, site.line) = {stats.lse2(), delta, stats};
  }

  __device__ void store() const { store_to(grads.query.at(site.batch, site.unit, site.line)); }
  __device__ void store_split(float* split) const { store_to(split); }

  template <typename Scalar>
  __device__ void store_to(Scalar* row) const {
    sum.times(problem.scale).store(row);
  }
};

struct KeyGradientRow {
  const Problem& problem;
  const Gradients& grads;
  const Site site;
  const int first_head;
  const HeadRows<const Element> first_queries, first_grad_outs;
  const HeadRows<RowTerms> first_terms;
  const ScoreMod first_score_mod;
  KeyFragment key, key_sum;
  ValueFragment value, value_sum;

  __device__ KeyGradientRow(const Problem& problem, const Gradients& grads, const Site& site)
      : problem(problem),
        grads(grads),
        site(site),
        first_head(site.unit * grads.heads_per_unit),
        first_queries(problem.query, site.batch, first_head),
        first_grad_outs(grads.out, site.batch, first_head),
        first_terms(grads.terms, site.batch, first_head, 0),
        first_score_mod(problem.score_mod(site.batch, first_head)) {
    const int key_head = first_head / problem.heads_per_key;
    key = KeyFragment::load(problem.key.at(site.batch, key_head, site.line));
    value = ValueFragment::load(problem.value.at(site.batch, key_head, site.line));
  }

  template <int kCount>
  __device__ void add(const Entry (&entries)[kCount]) {
#pragma unroll 1
    for (int step = 0; step < (kIsGrouped ? grads.heads_per_unit : 1); step++) add_head(step, entries);
  }

  template <int kCount>
  __device__ void add_head(int step, const Entry (&entries)[kCount]) {
    EntryOptions options[kCount];
    Packed<kKeyDim> queries[kCount];
    Packed<kValueDim> grad_outs[kCount];
    RowTerms terms[kCount];
    const ScoreMod score_mod = kIsGrouped ? problem.score_mod(site.batch, first_head + step) : first_score_mod;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const int row = entries[i].other;
      options[i].load(problem, site.batch, first_head + step, row, site.line, entries[i]);
      queries[i].load_share(first_queries[row] + step * problem.query.head_stride, options[i].visible);
      grad_outs[i].load_share(first_grad_outs[row] + step * grads.out.head_stride, options[i].visible);
      terms[i] = RowTerms::load(first_terms[row] + step * grads.terms.head_stride);
    }
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const EntryGradient grad(options[i], problem.scale, score_mod, entries[i].other, site.line, terms[i].stats,
                               terms[i].delta, options[i].with_edge_key(key).dot(queries[i]),
                               options[i].with_edge_value(value).dot(grad_outs[i]));
      if (!grad.is_harmless()) continue;
      key_sum.add(queries[i], grad.score);
      value_sum.add(grad_outs[i], grad.weight);
    }
  }

  __device__ void store() const {
    store_to(grads.key.at(site.batch, site.unit, site.line), grads.value.at(site.batch, site.unit, site.line));
  }
  __device__ void store_split(float* split) const { store_to(split, split + kKeyDim); }

  __device__ void add_to(const KeySums& to) const {
    const int key_head = first_head / problem.heads_per_key;
    key_sum.times(problem.scale).add_atomically(to.key.at(site.batch, key_head, site.line));
    value_sum.add_atomically(to.value.at(site.batch, key_head, site.line));
  }

  template <typename Scalar>
  __device__ void store_to(Scalar* key_row, Scalar* value_row) const {
    key_sum.times(problem.scale).store(key_row);
    value_sum.store(value_row);
  }
};
