// Attention one line at a time on CUDA cores: the whole of the gather engine, and the tile engine's repair.
//
// A subwarp of kLanes threads builds one of the three structs, calls `add` for the line's entries and `flush`, then
// `store` or `store_split`. All the subwarps of a warp call `add` and `flush` equally often. The rows of a line that
// has no entries are not read: in a sampled graph, that is most of them.
#pragma once
#include "common/entries.cuh"
#include "common/product.cuh"
#include "common/softmax_state.cuh"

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
  const Product product;
  KeyProjection::Features turned_query;
  ValueFragment sum;
  ValueProjection::Features feature_sum;
  SoftmaxState<float> state;

  __device__ OutputRow(const Problem& problem, const Site& site, bool has_entries = true)
      : problem(problem),
        site(site),
        key_head(problem, site),
        query(KeyFragment::load(problem.query.at(site.batch, site.unit, site.line), has_entries)),
        score_mod(problem.score_mod(site.batch, site.unit)),
        product(problem, site.unit) {
    if constexpr (kTurnsKey) turned_query = KeyProjection(problem.projected_key, site.unit).turn(query);
  }

  template <int kCount>
  __device__ void add(const Entry (&entries)[kCount]) {
    const KeyBatch<kCount> batch(problem, site, key_head, entries);
    const EdgeKeys<kCount> edge_keys(problem, site.unit, batch.edges);
    float scores[kCount], highest = -infinity();
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      float share = product.of(query, batch.keys[i], edge_keys.of[i]).share;
      if (kTurnsKey) share = turned_query.share_of_dot(batch.edges[i].key_features, share);
      const float score = masked_score(KeyFragment::total(share), problem.scale, batch.options[i].bias, true);
      const float modified = score_mod.value(score, site.line, entries[i].other);
      scores[i] = batch.options[i].visible ? modified : -infinity();
      highest = fmaxf(highest, scores[i]);
    }
    const float shrink = state.raise(highest);
    sum = sum.times(shrink), feature_sum = feature_sum.times(shrink);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const float weight = state.weight(scores[i]);
      state.total += weight;
      if (ScoreMod::kCanHide && scores[i] == -infinity()) continue;  // its value was read, and may be NaN
      const float kept = weight * (batch.options[i].dropout != 0);
      sum.add(batch.value(i), kept);
      if (kTurnsValue) feature_sum.add(batch.edges[i].value_features, kept);
    }
  }

  __device__ void flush() {
    if constexpr (kTurnsValue) ValueProjection(problem.projected_value, site.unit).add_to(sum, feature_sum);
  }

  __device__ void store() const { store_output(problem, site, sum, state); }

  __device__ void store_split(float* split) const {
    sum.store(split);
    if (lane_in_subwarp() == 0) split[kValueDim] = state.peak, split[kValueDim + 1] = state.total;
  }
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
  Product product;
  const FeaturePair turned;
  const NoteWriter notes;
  bool learns = false;  // whether to add the gradients of learnt tensors, which `flush` must then complete
  float delta;
  KeyFragment sum;
  FeaturePair feature_sums;

  __device__ QueryGradientRow(const Problem& problem, const Gradients& grads, const Site& site,
                              const KeySums* key_sums = nullptr, bool has_entries = true)
      : problem(problem),
        grads(grads),
        key_sums(key_sums),
        site(site),
        key_head(problem, site),
        query(KeyFragment::load(problem.query.at(site.batch, site.unit, site.line), has_entries)),
        grad_out(ValueFragment::load(grads.out.at(site.batch, site.unit, site.line), has_entries)),
        stats(*problem.stats.at(site.batch, site.unit, site.line)),
        score_mod(problem.score_mod(site.batch, site.unit)),
        product(problem, site.unit),
        turned(FeaturePair::turned(problem, site.unit, query, grad_out)),
        notes(grads.notes, site) {
    // When the softmax is sharp, gradients are small differences from delta, which the rounded output cannot give.
    ValueFragment out = ValueFragment::load(problem.saved_out().at(site.batch, site.unit, site.line), has_entries);
    if constexpr (sizeof(Element) == 2)
      out.add(ValueFragment::load(problem.residual.at(site.batch, site.unit, site.line),
                                  has_entries && problem.residual.data));
    const float grad_lse = grads.lse.data ? *grads.lse.at(site.batch, site.unit, site.line) : 0;
    delta = grad_out.dot(out) * problem.missing_gain() - grad_lse;
  }

  template <int kCount>
  __device__ void add(const Entry (&entries)[kCount]) {
    const KeyBatch<kCount> batch(problem, site, key_head, entries);
    const EdgeKeys<kCount> edge_keys(problem, site.unit, batch.edges);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const Entry& entry = entries[i];
      const EntryEdges& edges = batch.edges[i];
      const ProductSlopes slopes = product.of(query, batch.keys[i], edge_keys.of[i]);
      float of_key = slopes.share, of_value = grad_out.share_of_dot(batch.value(i));
      if (kTurnsKey) of_key = turned.key.share_of_dot(edges.key_features, of_key);
      if (kTurnsValue) of_value = turned.value.share_of_dot(edges.value_features, of_value);
      const EntryGradient grad(batch.options[i], problem.scale, score_mod, site.line, entry.other, stats, delta,
                               KeyFragment::total(of_key), ValueFragment::total(of_value));
      if (kHasEdges) notes.write(entry, site.line, grad);
      if (grad.visible) store_entry_gradients(entry, grad, slopes);
      if (ScoreMod::kLearnt && learns && grad.visible && lane_in_subwarp() == 0)
        score_mod.add_gradients(grad.unmodified, site.line, entry.other, grad.of_modified, grads.score_mod_sink());
      if (!grad.is_harmless()) continue;
      sum.add(slopes.by_query, grad.score);
      feature_sums.add(edges, grad);
      if (ProductMod::kLearnt)
        product.add_gradients(query, batch.keys[i], edge_keys.of[i], grad.score * problem.scale, grads);
    }
  }

  __device__ void flush() {
    score_mod.flush(grads.score_mod_sink());
    product.flush(grads);
    if constexpr (kTurnsKey) KeyProjection(problem.projected_key, site.unit).add_to(sum, feature_sums.key);
  }

  // The host zeroes these tensors wherever there can be hidden entries or padding.
  __device__ void store_entry_gradients(const Entry& entry, const EntryRecord& grad,
                                        const ProductSlopes& slopes) const {
    KeyFragment grad_key = slopes.by_edge.times(grad.score * problem.scale);
    const ValueFragment grad_value = grad_out.times(grad.weight);
    if constexpr (kHasEdgeKey && kSharesEdges) grad_key.add(grad_value);
    if (kHasBias && grads.bias.data && lane_in_subwarp() == 0)
      *grads.bias.at(site.batch, site.unit, entry.position) = grad.score;
    if (kHasEdgeKey && grads.edge_key.data) grad_key.store(grads.edge_key.at(site.batch, site.unit, entry.position));
    if (kHasEdgeValue && !kSharesEdges && grads.edge_value.data)
      grad_value.store(grads.edge_value.at(site.batch, site.unit, entry.position));
    if (key_sums) {
      const int head = site.unit / problem.heads_per_key;
      grad_key.add_atomically(key_sums->key.at(site.batch, head, entry.other));
      grad_value.add_atomically(key_sums->value.at(site.batch, head, entry.other));
    }
  }

  // A scalar query takes the place of what only tensor cores read, which saves the key pass a load.
  __device__ void store_terms() const {
    if (lane_in_subwarp() == 0)
      *grads.terms.at(site.batch, site.unit, site.line) = {kHasScalarKeys ? query[0] : stats.lse2(), delta, stats};
    if ((kTurnsKey || kTurnsValue) && grads.notes.turned.data)
      turned.store(grads.notes.turned.at(site.batch, site.unit, site.line));
  }

  __device__ void store() const {
    store_to(grads.query.at(site.batch, site.unit, site.line),
             grads.notes.feature_sums.at(site.batch, site.unit, site.line));
  }
  __device__ void store_split(float* split) const { store_to(split, split + kKeyWidth); }

  template <typename Scalar>
  __device__ void store_to(Scalar* row, float* features) const {
    sum.times(problem.scale).store(row);
    FeaturePair{feature_sums.key.times(problem.scale), feature_sums.value}.store(features);
  }
};

struct KeyGradientRow {
  const Problem& problem;
  const Gradients& grads;
  const Site site;
  const int first_head;
  const HeadRows<const Element> first_queries, first_grad_outs;
  const HeadRows<RowTerms> first_terms;
  const HeadRows<EntryRecord> first_records;
  const ScoreMod first_score_mod;
  const Product first_product;
  KeyFragment key, key_sum;
  ValueFragment value, value_sum;

  __device__ KeyGradientRow(const Problem& problem, const Gradients& grads, const Site& site, bool has_entries = true)
      : problem(problem),
        grads(grads),
        site(site),
        first_head(site.unit * grads.heads_per_unit),
        first_queries(problem.query, site.batch, first_head, KeyFragment::start(0)),
        first_grad_outs(grads.out, site.batch, first_head),
        first_terms(grads.terms, site.batch, first_head, 0),
        first_records(grads.notes.records, site.batch, first_head, 0),
        first_score_mod(problem.score_mod(site.batch, first_head)),
        first_product(problem, first_head) {
    const int key_head = first_head / problem.heads_per_key;
    key = KeyFragment::load(problem.key.at(site.batch, key_head, site.line), has_entries);
    if constexpr (kKeyHoldsValue && kKeyDim == kValueDim) value = value.of(key);
    else value = ValueFragment::load(problem.value.at(site.batch, key_head, site.line), has_entries);
  }

  template <int kCount>
  __device__ void add(const Entry (&entries)[kCount]) {
#pragma unroll 1
    for (int step = 0; step < (kIsGrouped ? grads.heads_per_unit : 1); step++) {
      const Product product = kIsGrouped ? Product(problem, first_head + step) : first_product;
      if constexpr (kHasEdges) add_recorded(step, product, entries);
      else add_recomputed(step, product, entries);
    }
  }

  template <int kCount>
  __device__ void add_recomputed(int step, const Product& product, const Entry (&entries)[kCount]) {
    EntryOptions options[kCount];
    EntryEdges edges[kCount];
    Packed<kKeyDim> queries[kCount];
    Packed<kValueDim> grad_outs[kCount];
    RowTerms terms[kCount];
    const ScoreMod score_mod = kIsGrouped ? problem.score_mod(site.batch, first_head + step) : first_score_mod;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const int row = entries[i].other;
      options[i].load(problem, site.batch, first_head + step, row, site.line, entries[i]);
      load_rows(step, row, options[i].visible, queries[i], grad_outs[i]);
      terms[i] = RowTerms::load(first_terms[row] + step * grads.terms.head_stride);
      if (kBranches) pin(terms[i].delta);
    }
    const EdgeKeys<kCount> none(problem, first_head + step, edges);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      KeyFragment query = KeyFragment::of(queries[i]);
      if (kHasScalarKeys) query.values[0] = options[i].visible ? terms[i].lse2 : 0;
      const ProductSlopes slopes = product.of(query, key, none.of[i]);
      const EntryGradient grad(options[i], problem.scale, score_mod, entries[i].other, site.line, terms[i].stats,
                               terms[i].delta, KeyFragment::total(slopes.share), value.dot(grad_outs[i]));
      if (!grad.is_harmless()) continue;
      key_sum.add(slopes.by_key, grad.score);
      value_sum.add(grad_outs[i], grad.weight);
    }
  }

  // Only a `product_mod` needs the edges again.
  template <int kCount>
  __device__ void add_recorded(int step, const Product& product, const Entry (&entries)[kCount]) {
    EntryRecord records[kCount];
    EntryEdges edges[kCount];
    Packed<kKeyDim> queries[kCount];
    Packed<kValueDim> grad_outs[kCount];
    const int head = first_head + step;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const Entry& entry = entries[i];
      records[i] =
          EntryRecord::load(first_records[entry.position] + step * grads.notes.records.head_stride, entry.listed);
      edges[i].load_key(problem, site.batch, head, entry.position, entry.listed);
      load_rows(step, entry.other, entry.listed, queries[i], grad_outs[i]);
    }
    const EdgeKeys<kCount> edge_keys(problem, head, edges);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (records[i].is_idle()) continue;
      key_sum.add(product.of(queries[i], key, edge_keys.of[i]).by_key, records[i].score);
      value_sum.add(grad_outs[i], records[i].weight);
    }
  }

  __device__ void load_rows(int step, int row, bool wanted, Packed<kKeyDim>& query, Packed<kValueDim>& grad_out) const {
    query.load_share(first_queries[row] + step * problem.query.head_stride, wanted);
    grad_out.load_share(first_grad_outs[row] + step * grads.out.head_stride, wanted);
    if (kBranches && (kHasEdges || !kHasScalarKeys)) query.pin();
    if (kBranches) grad_out.pin();
  }

  __device__ void flush() {}

  __device__ void store() const {
    store_to(grads.key.at(site.batch, site.unit, site.line), grads.value.at(site.batch, site.unit, site.line));
  }
  __device__ void store_split(float* split) const { store_to(split, split + kKeyWidth); }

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
