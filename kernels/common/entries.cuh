// What the rows of common/rows.cuh read and work out for each of their entries.
#pragma once
#include "common/edges.cuh"
#include "common/schedule.cuh"

// Whether the work on an entry may lie in a branch.
constexpr bool kBranches = kHasEdges || kHasProductMod || ScoreMod::kCanHide || ScoreMod::kLearnt;

struct Entry {
  int other;     // the key that a query lists, or the query that lists a key
  int position;  // in the head's `columns`
  bool listed;   // false fills up a batch
};

// What masks, bias and dropout say about one entry.
struct EntryOptions {
  bool visible;
  float bias = 0, dropout = 1;

  __device__ void load(const Problem& problem, int batch, int head, int row, int key, const Entry& entry) {
    visible = entry.listed && (!kHasMasks || problem.masks.keeps(batch, head, row, key));
    if (kHasBias && visible) {
      bias = *problem.bias.at(batch, head, entry.position);
      visible = bias != -infinity();
    }
    if (kHasDropout)
      dropout =
          problem.dropout.keeps(batch * problem.heads + head, row, key, entry.position) ? problem.dropout.gain : 0;
  }
};

struct KeyHead {
  const HeadRows<const Element> keys, values;

  __device__ KeyHead(const Problem& problem, const Site& site)
      : keys(problem.key, site.batch, site.unit / problem.heads_per_key, KeyFragment::start(0)),
        values(kKeyHoldsValue ? keys
                              : HeadRows<const Element>(problem.value, site.batch, site.unit / problem.heads_per_key)) {
  }
};

// The keys, values and edges of a batch of one row's entries, all requested before any is used. Hidden ones are not
// read.
template <int kCount>
struct KeyBatch {
  EntryOptions options[kCount];
  EntryEdges edges[kCount];
  Packed<kKeyDim> keys[kCount];
  Packed<kValueDim> values[kCount];

  __device__ KeyBatch(const Problem& problem, const Site& site, const KeyHead& head, const Entry (&entries)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      options[i].load(problem, site.batch, site.unit, site.line, entries[i].other, entries[i]);
      edges[i].load(problem, site.batch, site.unit, entries[i].position, options[i].visible);
      keys[i].load_share(head.keys[entries[i].other], options[i].visible);
      if (!kKeyHoldsValue) values[i].load_share(head.values[entries[i].other], options[i].visible);
    }
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (kBranches) keys[i].pin();
      if (kKeyHoldsValue) values[i].take_from(keys[i]);
      else if (kBranches) values[i].pin();
    }
  }

  // With its edge term, unless that is projected.
  __device__ ValueFragment value(int i) const {
    ValueFragment value = ValueFragment::of(values[i]);
    if (kHasEdgeValue) value.add(edges[i].value);
    return value;
  }
};

// Both its numbers are exactly 0 for a hidden entry.
struct EntryGradient : EntryRecord {
  bool visible;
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

  // Whether the entry may be added to sums. Rows that were not read are zeros, of which only a function makes NaN.
  __device__ bool is_harmless() const { return visible || !(ScoreMod::kCanHide || kHasProductMod); }
};

// Leaves the notes on one head's entries.
class NoteWriter {
  const HeadRows<EntryRecord> records;
  EntryEnds* ends = nullptr;

 public:
  __device__ NoteWriter(const EdgeNotes& notes, const Site& site) : records(notes.records, site.batch, site.unit, 0) {
    if ((kKeyFeatures || kValueFeatures) && notes.ends.data && (notes.ends.head_stride || site.unit == 0))
      ends = opaque(notes.ends.at(site.batch, site.unit));
  }

  __device__ void write(const Entry& entry, int row, const EntryRecord& record) const {
    const bool is_writer = entry.listed && lane_in_subwarp() == 0;
    store_pair_if(records[entry.position], __float_as_uint(record.weight), __float_as_uint(record.score), is_writer);
    store_pair_if(ends + u32(entry.position), row, entry.other, is_writer && ends);
  }
};
