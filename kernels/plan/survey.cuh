// A survey finds all that the host needs to plan a pattern for any heads. See engines/fused/tile/survey.py.
//
// Once plan/orders.cu has put the rows in order, plan/samples.cu estimates the tiles at each height of window, and
// plan/census.cu counts those that bound the plans' room. Compile each with SOURCE: EntrySource or RunSource.
#pragma once
#include "plan/findings.cuh"

// Windows are not counted if the pattern's shape bounds their tiles nearly as well.
constexpr float kThin = 0.65f;  // of the slots that they would have if no two items shared one
constexpr float kThick = 0.8f;  // of those that they would have if each listed everything

struct Surveying {
  Windows bands;         // of rows, with the table that `settle_order` filled
  const int* positions;  // of each key in that table; null if keys keep their order
  Findings* found;
  int* row_slots;   // of each band
  int* key_slots;   // [kMostBands, key_windows]: of each window of so many bands of keys
  i64 key_windows;  // of one band, over all patterns; or 0, if they are too many to count

  __device__ Windows in_order() const {
    Windows ordered = bands;
    if (found->order == kGiven) ordered.order = nullptr;
    return ordered;
  }

  __device__ bool is_worth_counting(float slots, float items, float slots_if_full) const {
    return slots < kThin * items && slots < kThick * slots_if_full * sample_size(bands);
  }
  __device__ bool counts_rows() const {
    const auto [tiles, items] = found->of_heights[0];
    return is_worth_counting(tiles * kTileSize, items, float(bands.words) * kTileSize);
  }
  __device__ bool counts_keys() const {
    const float if_full = float(bands.words) * min(bands.lines, kTileSize);
    return key_windows && is_worth_counting(found->key_slots[0], found->key_items, if_full);
  }
};

// Marks a word for each band of keys, with a bit for each line that lists one of them. That line is a slot of theirs.
struct KeyBands {
  const int* positions;

  __device__ KeyBands(const Surveying& all, int pattern)
      : positions(all.positions && all.found->order != kGiven ? all.positions + i64(pattern) * all.bands.lines
                                                              : nullptr) {}

  __device__ u32 bit_of(u32 key, int line) const {
    return (positions ? __ldg(positions + key) : key) / kTileSize * kTileSize + line;
  }

  template <typename Put>
  __device__ void operator()(int line, const ColumnBatch& batch, Put put) const {
    batch.gather<u32>([&](u32 key) { return bit_of(key, line); }, put);
  }

  // In the given order, one key stands for the rest of its half word.
  template <typename Put>
  __device__ void operator()(int line, const RunSource::Batch& batch, Put put) const {
    batch.for_each_half([&](u32 half, u32 keys) {
      for (; keys; keys = positions ? keys & keys - 1 : 0) {
        const u32 bit = bit_of(32 * half + __ffs(keys) - 1, line);
        put(bit / 32, 1u << bit % 32);
      }
    });
  }
};

// Calls `visit(bands, window, slots)` with the slots that a band of rows gives to each window of so many bands of keys.
// One that lies across two sweeps is counted in both.
template <typename Visit>
__device__ inline void for_each_key_window(const Surveying& all, Window& rows, bool folds, Visit visit) {
  const KeyBands marks(all, rows.pattern);
  const auto visit_sweep = [&] {
#pragma unroll
    for (int bands = 1; bands <= kMostBands; bands++)
      for (int own = rows.swept().begin / bands + threadIdx.x; own * bands < rows.swept().end; own += blockDim.x) {
        u64 lines = 0;
        for (int word = own * bands; word < (own + 1) * bands; word++)
          if (rows.is_swept(word)) lines |= rows.marked(word);
        if (lines) visit(bands, own, __popcll(lines));
      }
  };
  rows.start(folds, marks);
  rows.for_each_sweep(visit_sweep, marks);
}
