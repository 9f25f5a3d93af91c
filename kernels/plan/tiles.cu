// Writes a condensed plan, with a block for each window. engines/fused/tile/plan.py has the format.
//
// Compile with SOURCE, one of the structs of plan/sources.cuh.
#include "plan/cells.cuh"
#include "plan/chain.cuh"

// The slots of this thread's line, if they are consecutive, as in a band. Then it need not be read again.
__device__ inline Span unbroken_slots(const EntrySource& source, const Window& window) {
  const Span span = window.own_span;
  if (span.length() == 0) return {};
  const int* columns = source.of_pattern(window.pattern);
  const Span slots = {window.slot_of(columns[span.begin]), window.slot_of(columns[span.end - 1]) + 1};
  return slots.length() == span.length() ? slots : Span{};
}

template <typename Other>
__device__ inline Span unbroken_slots(const Other&, const Window&) {
  return {};
}

struct Output {
  int* posts;  // of a Chain
  Count* counts;
  int* lines;
  int* first_tiles;
  int* columns;
  u64* bits;
  i64 room;          // in tiles; a draft may have too little, and then windows past it are left out
  i64 staged_words;  // of the launch's shared memory
};

// Counts a window that may well list every column, and sets its bits in the same pass, as if it did.
__device__ inline void count_as_full(Window& window, const StagedCells& cells) {
  set_all(cells, [](int, int) { return 0; });
  __syncthreads();
  window.for_each_batch([&](int line, const auto& batch) {
    window.ascends &= batch.ascends();
    batch.for_each_half([&](u32 half, u32 bits) { cells.merge_half(half, line, bits); });
  });
  __syncthreads();
  window.count_in(cells);
}

extern "C" __global__ void __launch_bounds__(kMostThreads)
    write_tiles(const __grid_constant__ SOURCE source, const __grid_constant__ Windows all,
                const __grid_constant__ Output out) {
  __shared__ Scratch scratch;
  __shared__ Span unbroken[kTallestWindow];
  const Chain chain(out.posts);
  Window window(source, all, scratch, chain.place);
  const StagedCells as_full = {all.words, all.height};
  const bool may_be_full =
      out.room >= i64(all.total) * all.words && all.words <= kSweepWords && as_full.fit(out.staged_words);
  if (may_be_full) count_as_full(window, as_full);
  else window.count(false);
  const bool has_bits = may_be_full && window.has_no_gaps();
  const int tiles = ceil_div(window.columns, kTileSize);
  chain.post(tiles);
  const bool is_unsorted = __syncthreads_or(!window.ascends);
  const Span own_slots = window.is_narrow() && !is_unsorted && !has_bits ? unbroken_slots(source, window) : Span{};
  if (threadIdx.x < all.height)
    out.lines[i64(chain.place) * all.height + threadIdx.x] = window.own_line, unbroken[threadIdx.x] = own_slots;
  if (__syncthreads_or(own_slots.length())) window.read_only(own_slots.length() ? Span{} : window.own_span);

  const auto start = [&](const auto& cells) {
    set_all(cells, [&](int tile, int line) {
      return bits_between(unbroken[line].begin - tile * kTileSize, unbroken[line].end - tile * kTileSize);
    });
    __syncthreads();
  };
  const auto add_sweep = [&](const auto& cells) {
    window.for_each_batch([&](int line, const auto& batch) { add(cells, window, line, batch); });
  };
  const StagedCells staged = has_bits ? as_full : StagedCells{tiles, all.height};
  const bool is_staged = window.is_narrow() && staged.fit(out.staged_words);
  if (is_staged && !has_bits) start(staged), add_sweep(staged);  // while the earlier windows post

  const int first_tile = chain.sum_before(tiles);
  if (threadIdx.x == 0) {
    out.counts[chain.place] = {tiles};
    out.first_tiles[chain.place + 1] = first_tile + tiles;
    if (chain.place == 0) out.first_tiles[0] = 0;
  }
  if (first_tile + tiles > out.room) return;

  int* const columns = out.columns + i64(first_tile) * kTileSize;
  const StoredCells stored = {out.bits + i64(first_tile) * all.height, tiles, all.height};
  if (is_staged) set_all(stored, [&](int tile, int line) { return staged.at(tile, line); });
  else start(stored);
  window.for_each_sweep([&] {
    if (!is_staged) add_sweep(stored);
    window.for_each_column([&](int slot, int index) { columns[slot] = source.column(window.pattern, index); });
  });

  const int spare = window.columns + threadIdx.x;  // the last tile's unused slots repeat its last column
  if (spare < tiles * kTileSize) columns[spare] = columns[window.columns - 1];
}
