// Marks the tiles of a fixed grid that a compact pattern's runs reach.
#include "plan/marks.cuh"

#include "common/runs.cuh"
#include "common/scan.cuh"
#include "plan/counts.cuh"

constexpr int kThreads = 256;
constexpr int kWordKeys = kWordTiles * kTileSize;

// Where the results go. Either array may be null, and both start as zeros.
struct Marking {
  Count* counts;  // [window]
  Marks* marks;   // [window, words]
  alignas(8) u32 patterns;
  alignas(8) u32 windows_per_pattern;
  alignas(8) u32 words;

  __device__ void store(u32 pattern, u32 own_window, u32 word, const Marks& found) const {
    if (!found.listed) return;
    const u32 window = pattern * windows_per_pattern + own_window;
    if (counts) atomicAdd(&counts[window].tiles, __popc(found.listed));
    if (counts && found.partial()) atomicAdd(&counts[window].partial, __popc(found.partial()));
    if (marks) marks[window * words + word] = found;
  }
};

__device__ inline u32 own_warp() { return blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize; }

// A window of rows, whose lines are shared out among kLanes threads.
template <int kLanes>
struct RowWindow {
  const Runs& runs;
  const u32 pattern, own_window, first_row, end_row;
  const bool is_padded;

  __device__ RowWindow(const Runs& runs, const Marking& marking, u32 height, u32 window)
      : runs(runs),
        pattern(window / marking.windows_per_pattern),
        own_window(window % marking.windows_per_pattern),
        first_row(own_window * height),
        end_row(min(first_row + height, u32(runs.rows))),
        is_padded(end_row - first_row < height) {}

  template <typename Visit>
  __device__ void for_own_lines(Visit visit) const {
    for (u32 line = first_row / runs.height + threadIdx.x % kLanes; line <= (end_row - 1) / runs.height; line += kLanes)
      visit(RowRuns(runs, pattern, line * runs.height));
  }

  // As far as this thread's lines tell.
  __device__ Marks own_marks(u32 word) const {
    Marks marks = {0, is_padded ? 0 : ~0u};
    for_own_lines([&](const RowRuns& row) {
      u32 full = 0;
      row.for_each_run(word * kWordKeys, kWordKeys, [&](int start, int stop) {
        marks.listed |= bits_between(start / kTileSize, ceil_div(stop, kTileSize));
        full |= bits_between(ceil_div(start, kTileSize), stop / kTileSize);
      });
      marks.full &= full;
    });
    return marks;
  }

  // The first word after this one that those lines reach.
  __device__ u32 own_next_word(u32 word) const {
    u32 next_key = ~0u;
    for_own_lines([&](const RowRuns& row) {
      const int run = row.run_from(min((word + 1) * kWordKeys, u32(runs.keys)));
      if (run < row.end) next_key = min(next_key, u32(__ldg(runs.starts + run)));
    });
    return max(word + 1, next_key / kWordKeys);
  }
};

// For windows of `height` rows. A warp takes `share` words of one window, and visits only those that hold a tile.
extern "C" __global__ void __launch_bounds__(kThreads)
    mark_rows(const __grid_constant__ Runs runs, i64 height, i64 share, const __grid_constant__ Marking marking) {
  const u32 windows = marking.patterns * marking.windows_per_pattern;
  const RowWindow<kWarpSize> window(runs, marking, height, own_warp() % windows);
  const u32 first_word = own_warp() / windows * share, end_word = min(first_word + u32(share), marking.words);
  for (u32 word = first_word; word < end_word; word = warp_min(window.own_next_word(word))) {
    const Marks own = window.own_marks(word);
    const Marks marks = {warp_or(own.listed), warp_and(own.full)};
    if (lane_in_warp() == 0) marking.store(window.pattern, window.own_window, word, marks);
  }
}

// The same for windows that have only a few lines. A thread takes one word.
extern "C" __global__ void __launch_bounds__(kThreads)
    mark_few_lines(const __grid_constant__ Runs runs, i64 height, const __grid_constant__ Marking marking) {
  const u32 number = blockIdx.x * kThreads + threadIdx.x, word = number % marking.words;
  const RowWindow<1> window(runs, marking, height, number / marking.words);
  if (window.pattern < marking.patterns) marking.store(window.pattern, window.own_window, word, window.own_marks(word));
}

// The marks of windows of 64 rows, whose tiles are squares.
struct Squares {
  const Marks* marks;  // [pattern, windows, words]
  alignas(8) u32 windows;
  alignas(8) u32 words;

  __device__ Marks at(u32 pattern, u32 window, u32 word) const {
    return window < windows && word < words ? marks[(pattern * windows + window) * words + word] : Marks{};
  }
};

// For windows of `bands` times 64 keys. A warp transposes the marks of 32 windows of rows and 32 windows of keys.
extern "C" __global__ void __launch_bounds__(kThreads)
    mark_keys(const __grid_constant__ Squares squares, i64 bands, const __grid_constant__ Marking marking) {
  const u32 groups = ceil_div(marking.windows_per_pattern, kWarpSize), group = own_warp() % groups;
  const u32 word = own_warp() / groups % marking.words, pattern = own_warp() / groups / marking.words;
  if (pattern >= marking.patterns) return;
  const auto part = [&](u32 i) { return squares.at(pattern, word * kWordTiles + lane_in_warp(), group * bands + i); };

  u32 any = 0;
  for (u32 i = 0; i < bands; i++) any |= part(i).listed;
  if (!__any_sync(kWholeWarp, any)) return;

  u32 listed = 0, has_gaps = 0;
  for (u32 i = 0; i < bands; i++) {
    const Marks found = part(i);
    for (u32 bit = 0; bit < kWordTiles; bit++) {
      const u32 window = (i * kWordTiles + bit) / u32(bands);
      listed |= (found.listed >> bit & 1) << window, has_gaps |= (~found.full >> bit & 1) << window;
    }
  }
  marking.store(pattern, group * kWarpSize + lane_in_warp(), word,
                {transpose_square(listed), ~transpose_square(has_gaps)});
}

struct Partial {
  int window, place;
};

// Partial tiles are numbered in no fixed order, on which no result depends. Those below `room` get their bits.
struct Numbering {
  const Marks* marks;  // [window, words]
  int* before;
  int* first_bits;
  Count* counts;       // [window]
  Partial* partials;   // [room]
  u64* partial_count;  // starts as 0
  alignas(8) u32 windows;
  alignas(8) int words;
  alignas(8) u32 room;
};

// A warp numbers one window's tiles.
extern "C" __global__ void __launch_bounds__(kThreads) number_tiles(const __grid_constant__ Numbering all) {
  const int window = own_warp();
  if (window >= all.windows) return;
  int tiles = 0;
  for (int word = lane_in_warp(); word - lane_in_warp() <= all.words; word += kWarpSize) {
    const Marks marks = word < all.words ? all.marks[window * all.words + word] : Marks{};
    const int own = __popc(marks.listed), through = inclusive_warp_scan(own);
    if (word <= all.words) all.before[window * (all.words + 1) + word] = tiles + through - own;
    tiles += __shfl_sync(kWholeWarp, through, kWarpSize - 1);
    if (!marks.partial()) continue;
    u32 number = all.room ? min(atomicAdd(all.partial_count, u64(__popc(marks.partial()))), u64(all.room)) : 0;
    all.first_bits[window * all.words + word] = number;
    for (u32 left = marks.partial(); left && number < all.room; left &= left - 1)
      all.partials[number++] = {window, word * kWordTiles + __ffs(left) - 1};
  }
  if (lane_in_warp() == 0) all.counts[window] = {tiles};
}

// A block writes one partial tile's bits, with a thread for each line.
extern "C" __global__ void __launch_bounds__(kThreads)
    write_bits(const __grid_constant__ Runs runs, const __grid_constant__ Numbering all, i64 windows_per_pattern,
               i64 height, i64 is_transposed, u64* bits) {
  if (threadIdx.x >= height || blockIdx.x >= *all.partial_count) return;
  const auto [window, place] = all.partials[blockIdx.x];
  const int pattern = window / int(windows_per_pattern), first_line = window % int(windows_per_pattern) * height;
  find_bits(bits + blockIdx.x * height, runs, pattern, first_line, place, threadIdx.x, is_transposed);
}
