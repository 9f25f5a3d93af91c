// The tile planner. A block takes one window: it marks the window's columns in a bitmap, whose running popcount gives
// each column its slot, and then either counts the tiles or writes them. engines/fused/tile/plan.py has the format.
//
// Compile with SOURCE, one of the structs of plan/sources.cuh.
#include "common/scan.cuh"
#include "plan/sources.cuh"

constexpr int kThreads = 512;
constexpr int kTallestWindow = kMostBands * kTileSize;
constexpr int kFewestLanes = 8;     // that read one line
constexpr int kSweepWords = 2048;   // the bitmap; a wider window takes several sweeps
constexpr int kLongLine = 4096;     // lines longer than this are read by the whole block
constexpr int kFewItems = 1 << 14;  // so few, hashed into one sweep, seldom collide
constexpr int kMostCandidates = 6;
constexpr int kNoWord = 0x7fffffff;

struct Windows {
  const i64* order;  // [pattern, lines]: the line at each position; may be null
  const Grid* grid;  // may be null
  alignas(8) int lines;
  alignas(8) int per_pattern;
  alignas(8) int height;
  alignas(8) int words;  // that the columns can reach
  i64 total;             // over all patterns
  i64 sample;            // how many to count, spread evenly

  __device__ int line_at(int pattern, int position) const {
    if (position >= lines) return -1;
    if (order) return order[i64(pattern) * lines + position];
    if (!grid || grid->side == 0) return position;
    const auto [side, strip_width] = *grid;
    const int grid_rows = lines / side;
    if (position >= grid_rows * side) return position;
    const int left = position / (grid_rows * strip_width) * strip_width, width = min(strip_width, side - left);
    const int within = position - left * grid_rows;
    return within / width * side + left + within % width;
  }
};

struct Scratch {
  int begins[kTallestWindow], ends[kTallestWindow];
  u32 bitmap[2 * kSweepWords];
  int ranks[kSweepWords];  // how many of the window's columns come before each word
  int next_word;
};

class Window {
  const Source& source;
  const Windows& all;
  Scratch& scratch;
  const int index;
  bool has_long_lines;

 public:
  const int pattern;
  int first_word = 0, words = 0;  // of the current sweep
  int columns = 0;                // in the sweeps so far
  bool folds = false;             // all words into one sweep, which gives only an estimate
  bool ascends = true;            // what this thread has seen

  __device__ Window(const Source& source, const Windows& all, Scratch& scratch, int index)
      : source(source), all(all), scratch(scratch), index(index), pattern(index / all.per_pattern) {
    int begin = 0, end = 0;
    if (threadIdx.x < all.height) {
      if (const int own = line(threadIdx.x); own >= 0) {
        const int* range = source.range(pattern, all.lines, own);
        begin = range[0], end = range[1];
      }
      scratch.begins[threadIdx.x] = begin, scratch.ends[threadIdx.x] = end;
    }
    has_long_lines = __syncthreads_or(end - begin > kLongLine);
  }

  __device__ int line(int i) const { return all.line_at(pattern, index % all.per_pattern * all.height + i); }
  __device__ int length(int i) const { return scratch.ends[i] - scratch.begins[i]; }
  __device__ int items(int i) const { return source.items(pattern, scratch.begins[i], scratch.ends[i]); }
  __device__ u64 marked(int word) const { return scratch.bitmap[2 * word] | u64(scratch.bitmap[2 * word + 1]) << 32; }

  // Calls `use` with the bitmap and the ranks of each range of words that may hold a column.
  template <typename Use>
  __device__ void for_each_sweep(Use use) {
    while (first_word != kNoWord) {
      words = min(kSweepWords, all.words - first_word);
      mark();
      rank();
      const int next = scratch.next_word;
      use();
      __syncthreads();
      first_word = next;
    }
  }

  // Calls `visit(line of the window, word, mask)` for all the window's columns, in any sweep.
  template <typename Visit>
  __device__ void for_each_mask(Visit visit) {
    const int lanes = max(kThreads / all.height, kFewestLanes), lines_at_once = kThreads / lanes;
    for (int own = threadIdx.x / lanes; own < all.height; own += lines_at_once)
      if (length(own) <= kLongLine) read_line(own, threadIdx.x % lanes, lanes, visit);
    for (int i = 0; has_long_lines && i < all.height; i++)
      if (length(i) > kLongLine) read_line(i, threadIdx.x, kThreads, visit);
  }

  // Calls `visit(slot, column)` for the sweep's columns. Lanes look for marked words, then the warp shares each.
  template <typename Visit>
  __device__ void for_each_column(Visit visit) const {
    constexpr int kWarps = kThreads / kWarpSize;
    for (int first = threadIdx.x / kWarpSize; first < words; first += kThreads) {
      const int own = first + lane_in_warp() * kWarps;
      for (u32 found = __ballot_sync(kWholeWarp, own < words && marked(own)); found; found &= found - 1) {
        const int word = first + (__ffs(found) - 1) * kWarps;
        for (int bit = lane_in_warp(); bit < 64; bit += kWarpSize) {
          const int slot = scratch.ranks[word] + __popcll(marked(word) & ((1ull << bit) - 1));
          if (marked(word) >> bit & 1) visit(slot, (first_word + word) * 64 + bit);
        }
      }
    }
  }

 private:
  template <typename Visit>
  __device__ void read_line(int i, int lane, int lanes, Visit visit) {
    const int begin = scratch.begins[i], end = scratch.ends[i];
    for (int item = begin + lane * Source::kBatch; item < end; item += lanes * Source::kBatch)
      ascends &= source.read(pattern, item, begin, end, [&](int word, u64 mask) { visit(i, word - first_word, mask); });
  }

  __device__ void mark() {
    for (int i = threadIdx.x; i < 2 * words; i += kThreads) scratch.bitmap[i] = 0;
    if (threadIdx.x == 0) scratch.next_word = kNoWord;
    __syncthreads();
    int next = kNoWord;
    for_each_mask([&](int, int word, u64 mask) {
      if (folds) word = mix_bits(word) % kSweepWords;
      if (word >= words) next = min(next, first_word + word);
      if (word < 0 || word >= words) return;
      if (u32(mask)) atomicOr(&scratch.bitmap[2 * word], u32(mask));
      if (mask >> 32) atomicOr(&scratch.bitmap[2 * word + 1], u32(mask >> 32));
    });
    next = warp_min(next);
    if (lane_in_warp() == 0) atomicMin(&scratch.next_word, next);
    __syncthreads();
  }

  // An exclusive scan of the words' popcounts.
  __device__ void rank() {
    constexpr int kShare = kSweepWords / kThreads;
    const int first = threadIdx.x * kShare, last = min(first + kShare, words);
    int own = 0;
    for (int word = first; word < last; word++) own += __popcll(marked(word));
    int before = exclusive_scan<kThreads>(own, columns);
    for (int word = first; word < last; word++) scratch.ranks[word] = before, before += __popcll(marked(word));
    __syncthreads();
  }
};

// Several ways to cut the same lines into windows, so that one launch can compare them.
struct Candidates {
  Windows ways[kMostCandidates];
};

// Counts each candidate's sample in turn. One that asks for a grid where there is none counts no items.
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    count_tiles(const __grid_constant__ SOURCE source, const __grid_constant__ Candidates candidates, Count* counts) {
  __shared__ Scratch scratch;
  const Windows* way = candidates.ways;
  i64 number = blockIdx.x;
  for (; number >= way->sample; way++) number -= way->sample;
  const Windows& all = *way;
  if (all.grid && all.grid->side == 0) {
    counts[blockIdx.x] = {};
    return;
  }
  Window window(source, all, scratch, (2 * number + 1) * all.total / (2 * all.sample));
  const int items = block_sum<kThreads>(threadIdx.x < all.height ? window.items(threadIdx.x) : 0);
  window.folds = all.sample < all.total && all.words > kSweepWords && items <= kFewItems;
  window.for_each_sweep([] {});
  const bool unsorted = __syncthreads_or(!window.ascends);
  if (threadIdx.x == 0) counts[blockIdx.x] = {ceil_div(window.columns, kTileSize), items, unsorted};
}

// The bits of `mask`, moved down over the places that `kept` lacks.
__device__ inline u64 compress(u64 mask, u64 kept) {
  if (kept == ~0ull) return mask;
  u64 compressed = 0;
  for (; mask; mask &= mask - 1) compressed |= 1ull << __popcll(kept & ~mask & (mask - 1));
  return compressed;
}

// Whether a window's `count` words have fewer bits than it has entries.
__device__ inline bool has_repeats(const Window& window, int height, const volatile u64* bits, i64 count) {
  int missing = threadIdx.x < height ? window.items(threadIdx.x) : 0;
  for (i64 i = threadIdx.x; i < count; i += kThreads) missing -= __popcll(bits[i]);
  return block_sum<kThreads>(missing) != 0;
}

// Writes nothing unless there is `room` for all the tiles. Without `totals` it does not look for repeats.
extern "C" __global__ void __launch_bounds__(kThreads, 3)
    write_tiles(const __grid_constant__ SOURCE source, const __grid_constant__ Windows all, const int* first_tiles,
                i64 room, int* lines, int* columns, u64* bits, Totals* totals) {
  __shared__ Scratch scratch;
  if (first_tiles[all.total] > room) return;
  Window window(source, all, scratch, blockIdx.x);
  if (threadIdx.x < all.height) lines[i64(blockIdx.x) * all.height + threadIdx.x] = window.line(threadIdx.x);
  columns += i64(first_tiles[blockIdx.x]) * kTileSize;
  bits += i64(first_tiles[blockIdx.x]) * all.height;

  const i64 own_words = i64(first_tiles[blockIdx.x + 1] - first_tiles[blockIdx.x]) * all.height;
  for (i64 i = threadIdx.x; i < own_words; i += kThreads) bits[i] = 0;

  window.for_each_sweep([&] {
    window.for_each_column([&](int slot, int index) { columns[slot] = source.column(window.pattern, index); });
    window.for_each_mask([&](int line, int word, u64 mask) {
      if (word < 0 || word >= window.words) return;
      const u64 slots = compress(mask, window.marked(word));
      const int shift = scratch.ranks[word] % kTileSize;
      u64* first = bits + i64(scratch.ranks[word] / kTileSize) * all.height + line;
      if (slots << shift) atomicOr(first, slots << shift);
      if (shift && slots >> (kTileSize - shift)) atomicOr(first + all.height, slots >> (kTileSize - shift));
    });
  });

  const int spare = window.columns + threadIdx.x;  // the last tile's unused slots repeat its last column
  if (spare < ceil_div(window.columns, kTileSize) * kTileSize) columns[spare] = columns[window.columns - 1];
  if (totals && __syncthreads_or(!window.ascends) && has_repeats(window, all.height, bits, own_words))
    totals->repeats = 1;
}
