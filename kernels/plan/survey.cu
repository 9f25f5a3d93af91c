// Finds all that the host needs to plan a pattern for any heads, once its rows are in order. See tile/survey.py.
//
// Samples say which height of window suits. Counts of every window then bound the room that the plans take, unless the
// samples show that the pattern's shape does so nearly as well. Compile with SOURCE: EntrySource or RunSource.
#include "common/pieces.cuh"
#include "plan/repeats.cuh"
#include "plan/samples.cuh"

constexpr float kThin = 0.5f;    // of the slots that windows would have if no two items shared one
constexpr float kThick = 0.75f;  // of those that they would have if each listed everything

struct Heights {
  i64 of_windows[kHeights];  // the first is a band's
};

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

  template <typename Batch, typename Put>
  __device__ void operator()(int line, const Batch& batch, Put put) const {
    const auto put_key = [&](u32 position) { put(position / kTileSize * 2 + line / 32, 1u << line % 32); };
    batch.for_each_half([&](u32 half, u32 bits) {
      if (!positions) return put_key(32 * half);
      for (; bits; bits &= bits - 1) put_key(__ldg(positions + 32 * half + (__ffs(bits) - 1)));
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

__device__ inline void sample_keys(const Source& source, const Surveying& all, Scratch& scratch) {
  const Windows bands = all.in_order();
  take_sample(source, bands, scratch, [&](Window& rows, int items, bool folds) {
    int own[kMostBands] = {};
    for_each_key_window(all, rows, folds, [&](int bands, int, int slots) { own[bands - 1] += slots; });
#pragma unroll
    for (int i = 0; i < kMostBands; i++)
      if (const int slots = block_sum<kMostThreads>(own[i]); threadIdx.x == 0)
        atomicAdd(&all.found->key_slots[i], u64(slots));
    if (threadIdx.x == 0) atomicAdd(&all.found->key_items, u64(items));
  });
}

// The first kSampleBands blocks sample the keys, and as many more each height. A band stands for other heights that
// hold all the rows, as it does. It also clears the `key_slots`.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    sample_heights(const __grid_constant__ SOURCE source, const __grid_constant__ Surveying all,
                   const __grid_constant__ Heights heights) {
  __shared__ Scratch scratch;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < kMostBands * all.key_windows;
       i += gridDim.x * blockDim.x)
    all.key_slots[i] = 0;
  if (blockIdx.x < kSampleBands) return sample_keys(source, all, scratch);
  const int way = blockIdx.x / kSampleBands - 1, height = heights.of_windows[way];
  if (way == 0 || all.bands.lines > min(height, kTileSize))
    sample_tiles(source, all.in_order().with_height(height), scratch, all.found->of_heights[way]);
}

// A block takes a band of rows. If they are not worth counting, it gives the most slots that their items could fill.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    count_bands(const __grid_constant__ SOURCE source, const __grid_constant__ Surveying all) {
  __shared__ Scratch scratch;
  const Windows bands = all.in_order();
  Window rows(source, bands, scratch, blockIdx.x);
  if (all.counts_rows()) {
    rows.count(false);
  } else {
    rows.columns = min(block_sum<kMostThreads>(rows.own_items()), bands.words * kTileSize);
    rows.for_each_batch([&](int, const auto& batch) { rows.ascends &= batch.ascends(); });
  }
  if (threadIdx.x == 0) all.row_slots[blockIdx.x] = rows.columns;

  if (all.counts_keys())
    for_each_key_window(all, rows, false, [&](int height, int window, int slots) {
      const i64 first = (height - 1) * all.key_windows + i64(rows.pattern) * ceil_div(bands.words, height);
      atomicAdd(all.key_slots + first + window, slots);
    });

  if (!__syncthreads_or(!rows.ascends)) return;
  const u64 flaws = kUnsorted | (has_repeats(source, rows, scratch) ? kRepeats : 0);
  if (threadIdx.x == 0) atomicOr(&all.found->flaws, flaws);
}

// Block 0 takes the rows, and each other the keys in windows of so many bands.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    sum_windows(const __grid_constant__ Surveying all, const __grid_constant__ Cutting cutting) {
  const int bands = blockIdx.x;
  if (bands && !all.counts_keys()) return;
  const int* const slots = bands ? all.key_slots + (bands - 1) * all.key_windows : all.row_slots;
  const int windows = bands ? all.key_windows / all.bands.words * ceil_div(all.bands.words, bands) : all.bands.total;
  const auto for_each = [&](auto visit) {
#pragma unroll 4
    for (int window = threadIdx.x; window < windows; window += kMostThreads)
      visit(ceil_div(__ldg(slots + window), kTileSize));
  };
  Lengths own = {};
  for_each([&](int tiles) { own.add(tiles); });
  const Lengths lengths = own.of_block();
  const int limit = cutting.limit(lengths.tiles, windows);
  int splits = 0;
  if (lengths.longest > limit) for_each([&](int tiles) { splits += splits_needed(tiles, limit); });
  splits = block_sum<kMostThreads>(splits);
  if (threadIdx.x > 0) return;
  all.found->of_windows[bands] = {i64(lengths.tiles), lengths.longest, splits};
  if (bands == 0) all.found->has_counted_rows = all.counts_rows(), all.found->has_counted_keys = all.counts_keys();
}
