// The planner for long runs. It visits only the words of marks that hold a tile, so its work follows the runs.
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
    if (marks) marks[window * words + word] = found;
  }
};

__device__ inline u32 own_warp() { return blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize; }

// One word for the rows from `first_row` up to `end_row`, and the next word that they reach. Lanes share their lines.
__device__ inline Marks mark_word(const Runs& runs, int pattern, u32 first_row, u32 end_row, u32 word, u32& next_word) {
  Marks marks = {0, ~0u};
  u32 next_key = ~0u;
  for (u32 line = first_row / runs.height + lane_in_warp(); line <= (end_row - 1) / runs.height; line += kWarpSize) {
    const RowRuns row(runs, pattern, line * runs.height);
    u32 full = 0;
    row.for_each_run(word * kWordKeys, kWordKeys, [&](int start, int stop) {
      marks.listed |= bits_between(start / kTileSize, ceil_div(stop, kTileSize));
      full |= bits_between(ceil_div(start, kTileSize), stop / kTileSize);
    });
    marks.full &= full;
    const int run = row.run_from(min((word + 1) * kWordKeys, u32(runs.keys)));
    if (run < row.end) next_key = min(next_key, u32(__ldg(runs.starts + run)));
  }
  next_word = max(word + 1, __reduce_min_sync(kWholeWarp, next_key) / kWordKeys);
  return {__reduce_or_sync(kWholeWarp, marks.listed), __reduce_and_sync(kWholeWarp, marks.full)};
}

// For windows of `height` rows. A warp takes `share` words of one window.
extern "C" __global__ void __launch_bounds__(kThreads)
    mark_rows(const __grid_constant__ Runs runs, i64 height, i64 share, const __grid_constant__ Marking marking) {
  const u32 windows = marking.patterns * marking.windows_per_pattern, window = own_warp() % windows;
  const u32 pattern = window / marking.windows_per_pattern, own_window = window % marking.windows_per_pattern;
  const u32 first_row = own_window * height, end_row = min(first_row + u32(height), u32(runs.rows));
  const u32 first_word = own_warp() / windows * share, end_word = min(first_word + u32(share), marking.words);
  for (u32 word = first_word, next_word; word < end_word; word = next_word) {
    Marks marks = mark_word(runs, pattern, first_row, end_row, word, next_word);
    if (end_row - first_row < height) marks.full = 0;  // padding lists nothing
    if (lane_in_warp() == 0) marking.store(pattern, own_window, word, marks);
  }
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

// A warp numbers one window's tiles.
extern "C" __global__ void __launch_bounds__(kThreads)
    number_tiles(const Marks* marks, i64 windows, i64 words, int* before, Count* counts) {
  const i64 window = own_warp();
  if (window >= windows) return;
  int tiles = 0;
  for (int word = lane_in_warp(); word - lane_in_warp() <= words; word += kWarpSize) {
    const int own = word < words ? __popc(marks[window * words + word].listed) : 0, through = inclusive_warp_scan(own);
    if (word <= words) before[window * (words + 1) + word] = tiles + through - own;
    tiles += __shfl_sync(kWholeWarp, through, kWarpSize - 1);
  }
  if (lane_in_warp() == 0) counts[window] = {tiles};
}
