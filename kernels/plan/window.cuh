// A window's distinct columns. A block marks them in a bitmap, whose running popcount gives each column its slot.
#pragma once
#include "common/scan.cuh"
#include "plan/sources.cuh"

constexpr int kMostThreads = 1024;  // and a block has at least one for each line
constexpr int kTallestWindow = kMostBands * kTileSize;
constexpr int kSweepWords = 2048;  // the bitmap; a window that reaches further takes several sweeps
constexpr int kFoldShift = 1265;   // a golden share of it, by which each sweep is turned when they are folded into one
constexpr int kNoWord = 0x7fffffff;

struct Windows {
  const i64* order;  // [pattern, lines]: the line at each position; may be null
  const Grid* grid;  // may be null
  alignas(8) int lines;
  alignas(8) int per_pattern;
  alignas(8) int height;
  alignas(8) int words;  // that the columns can reach
  alignas(8) int total;  // over all patterns

  __device__ Windows with_height(int other) const {
    return {order, grid, lines, ceil_div(lines, other), other, words, total / per_pattern * ceil_div(lines, other)};
  }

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

// Word w is kept at w % kSweepWords, so a narrow window needs one sweep wherever it lies.
struct alignas(16) Scratch {
  u64 bitmap[kSweepWords];
  int ranks[kSweepWords];  // how many of the window's columns come before each word
  Span spans[kTallestWindow];
  int first_batches[kTallestWindow + 1];
  Span found;
};

// What a window marks for a batch of one of its lines, unless it is told otherwise.
struct Columns {
  template <typename Batch, typename Put>
  __device__ void operator()(int, const Batch& batch, Put put) const {
    batch.for_each_half(put);
  }
};

class Window {
  const Source& source;
  const Windows& all;
  Scratch& scratch;
  Span reach, sweep;  // in words

 public:
  const int pattern;
  const int own_line;  // this thread's, or -1
  Span own_span = {};
  int columns = 0;      // in the sweeps so far
  bool ascends = true;  // what this thread has seen

  __device__ Window(const Source& source, const Windows& all, Scratch& scratch, int index)
      : source(source),
        all(all),
        scratch(scratch),
        pattern(index / all.per_pattern),
        own_line(threadIdx.x < all.height ? all.line_at(pattern, index % all.per_pattern * all.height + threadIdx.x)
                                          : -1) {
    if (own_line >= 0) {
      const int* range = source.range(pattern, all.lines, own_line);
      own_span = {range[0], range[1]};
    }
    read_only(own_span);
  }

  __device__ int own_items() const { return source.items(pattern, own_span); }
  __device__ bool is_narrow() const { return reach.length() <= kSweepWords; }
  __device__ Span swept() const { return sweep; }
  __device__ bool is_swept(int word) const { return u32(word - sweep.begin) < u32(sweep.length()); }
  __device__ u64 marked(u32 word) const { return scratch.bitmap[word % kSweepWords]; }
  __device__ int first_slot(u32 word) const { return scratch.ranks[word % kSweepWords]; }
  __device__ int slot_of(u32 column) const {
    return first_slot(column / 64) + __popcll(marked(column / 64) << (63 - column % 64)) - 1;
  }

  // From now on, this thread's line has only these items.
  __device__ void read_only(Span span) {
    int total = 0;
    const int first = exclusive_scan<kMostThreads>(source.batches(pattern, span), total);
    if (threadIdx.x < all.height) scratch.spans[threadIdx.x] = span, scratch.first_batches[threadIdx.x] = first;
    if (threadIdx.x == 0) scratch.first_batches[all.height] = total;
    __syncthreads();
  }

  // Marks a narrow window. Any other only finds its reach, unless it `folds` all sweeps into one, and loses some marks.
  template <typename Marks = Columns>
  __device__ void start(bool folds, Marks marks = {}) {
    const auto any = [](u32) { return true; };
    reach = mark(marks, any, any, folds ? 2 * kFoldShift : 0);
    sweep = reach = folds ? Span{0, kSweepWords} : reach.end ? reach : Span{};
  }

  // Finds `columns`.
  __device__ void count(bool folds) {
    start(folds), columns = 0;
    if (is_narrow()) rank();
    else for_each_sweep([] {});
  }

  // As `count`, where `cells` hold each line's columns as they are, in a word for each of a narrow source's.
  template <typename Cells>
  __device__ void count_in(const Cells& cells) {
    for (int word = threadIdx.x / kWarpSize; word < all.words; word += blockDim.x / kWarpSize) {
      u64 listed = 0;
      for (int line = lane_in_warp(); line < all.height; line += kWarpSize) listed |= cells.at(word, line);
      listed = warp_or(u32(listed)) | u64(warp_or(u32(listed >> 32))) << 32;
      if (lane_in_warp() == 0) scratch.bitmap[word] = listed;
    }
    __syncthreads();
    sweep = reach = {0, all.words};
    rank();
  }

  // After `count_in`: whether each column is its own slot.
  __device__ bool has_no_gaps() const { return columns == 0 || slot_of(columns - 1) == columns - 1; }

  // After `start`, calls `use` with the bitmap of each range of words that may hold a mark; after `count`, with ranks.
  template <typename Use, typename Marks = Columns>
  __device__ void for_each_sweep(Use use, Marks marks = {}) {
    int next = reach.begin;
    if (!is_narrow()) columns = 0;
    do {
      if (!is_narrow()) {
        sweep = {next, min(next + kSweepWords, reach.end)};
        const auto is_later = [&](u32 word) { return word >= sweep.end; };
        next = mark(marks, [&](u32 word) { return is_swept(word); }, is_later, 0).begin;
        rank();
      }
      use();
      __syncthreads();
    } while (!is_narrow() && next != kNoWord);
  }

  // Calls `visit(line of the window, batch)`. A warp takes a stretch of the batches, and loads one step ahead.
  template <typename Visit>
  __device__ void for_each_batch(Visit visit) const {
    const int* const firsts = scratch.first_batches;
    const int share = ceil_div(firsts[all.height], blockDim.x) * kWarpSize, first = threadIdx.x / kWarpSize * share;
    const int end = min(first + share, firsts[all.height]);
    int number = first + lane_in_warp(), line = 0;
    if (number >= end) return;
    for (int step = 128; step > 0; step /= 2)
      if (line + step < all.height && firsts[line + step] <= number) line += step;
    const auto load = [&] {
      while (firsts[line + 1] <= number) line++;
      return source.load(pattern, scratch.spans[line], number - firsts[line]);
    };
    for (auto next = load(); number < end;) {
      const auto batch = next.trimmed();
      const int its_line = line;
      if ((number += kWarpSize) < end) next = load();
      visit(its_line, batch);
    }
  }

  // Calls `visit(slot, column)` for the sweep's columns. A thread takes half a word, or less if others would idle.
  template <typename Visit>
  __device__ void for_each_column(Visit visit) const {
    const u32 bits = 1 << 31 - __clz(min(max(64 * sweep.length() / blockDim.x, 1), 32));
    for (u32 first = 64u * sweep.begin + threadIdx.x * bits; first < 64u * sweep.end; first += blockDim.x * bits) {
      const u64 word = marked(first / 64);
      int slot = first_slot(first / 64) + __popcll(word & ~(~0ull << first % 64));
      for (u32 left = word >> first % 64 & ~0u >> 32 - bits; left; left &= left - 1)
        visit(slot++, first + __ffs(left) - 1);
    }
  }

 private:
  // Marks the columns in the words that `is_marked`, with each sweep turned by `turn` halves against the one before.
  // Returns the words, of those that `is_sought`, that hold any column.
  template <typename Marks, typename IsMarked, typename IsSought>
  __device__ Span mark(Marks marks, IsMarked is_marked, IsSought is_sought, u32 turn) {
    constexpr u32 kHalves = 2 * kSweepWords;
    __syncthreads();
    for (int i = threadIdx.x; i < min(ceil_div(all.words, 2), kSweepWords / 2); i += blockDim.x)
      reinterpret_cast<uint4*>(scratch.bitmap)[i] = {};
    if (threadIdx.x == 0) scratch.found = {kNoWord, 0};
    __syncthreads();
    int lowest = kNoWord, highest = -1;  // in halves
    const auto put = [&](u32 half, u32 bits) {
      if (is_sought(half / 2)) lowest = min(lowest, int(half)), highest = max(highest, int(half));
      u32* const halves = reinterpret_cast<u32*>(scratch.bitmap);
      if (is_marked(half / 2)) atomicOr(halves + (half + half / kHalves * turn) % kHalves, bits);
    };
    for_each_batch([&](int line, const auto& batch) { ascends &= batch.ascends(), marks(line, batch, put); });
    lowest = warp_min(lowest), highest = warp_max(highest);
    if (lane_in_warp() == 0 && highest >= 0)
      atomicMin(&scratch.found.begin, lowest / 2), atomicMax(&scratch.found.end, highest / 2 + 1);
    __syncthreads();
    return scratch.found;
  }

  // An exclusive scan of the words' popcounts. Odd shares keep the threads in different banks.
  __device__ void rank() {
    const int share = ceil_div(sweep.length(), blockDim.x) | 1;
    const int first = sweep.begin + threadIdx.x * share, end = min(first + share, sweep.end);
    int own = 0;
    for (int word = first; word < end; word++) own += __popcll(marked(word));
    int before = exclusive_scan<kMostThreads>(own, columns);
    for (u32 word = first; word < end; word++)
      scratch.ranks[word % kSweepWords] = before, before += __popcll(marked(word));
    __syncthreads();
  }
};
