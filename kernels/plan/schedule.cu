// Turns the counts of a plan's windows into their first tiles, and into the list of pieces that the kernels draw from.
//
// Cut windows come first. The others follow in a few classes of falling length, so that the launch ends on short
// tasks, and within a class as they lie, so that neighbours still run together. One block does it all.
#include "common/pieces.cuh"
#include "plan/counts.cuh"
#include "common/scan.cuh"

constexpr int kThreads = 1024;
constexpr int kClasses = 5;

struct Totals {
  int tiles, pieces, splits, longest, unsorted;
};

__device__ inline int class_of(int tiles, float mean) {
  const float ratio = (tiles + 4) / (mean + 4);  // starting a task costs a few tiles
  return (ratio < 2.0f) + (ratio < 1.35f) + (ratio < 0.7f) + (ratio < 0.4f);
}

// Calls `visit(window, tiles)` in rounds of the whole block. Past the last window, `tiles` is 0.
template <typename Visit>
__device__ inline void for_each_window(const Count* counts, int windows, Visit visit) {
  for (int window = threadIdx.x; window - int(threadIdx.x) < windows; window += kThreads)
    visit(window, window < windows ? counts[window].tiles : 0);
}

// A window is cut if it is longer than `shortest_piece` and than `most_means` times the mean. Fewer than `busy_windows`
// count as that many, so that a few long ones still fill the GPU.
extern "C" __global__ void __launch_bounds__(kThreads)
    schedule_windows(const Count* counts, i64 windows, i64 shortest_piece, i64 busy_windows, i64 most_means,
                     int* first_tiles, Piece* pieces, Siblings* siblings, Totals* totals) {
  __shared__ int longest;
  if (threadIdx.x == 0) longest = 0;
  int all_tiles = 0;
  bool unsorted = false;
  for_each_window(counts, windows, [&](int window, int tiles) {
    const int first = exclusive_scan<kThreads>(tiles, all_tiles);
    atomicMax(&longest, tiles);
    if (window < windows) first_tiles[window] = first, unsorted |= counts[window].unsorted;
  });
  unsorted = __syncthreads_or(unsorted);

  const int limit = max(int(shortest_piece), int(most_means * all_tiles / max(int(windows), int(busy_windows))));
  const auto whole = [&](int window, int tiles) {
    return Piece{window, first_tiles[window], first_tiles[window] + tiles, kWhole};
  };
  int splits = 0;
  for_each_window(counts, longest > limit ? windows : 0, [&](int window, int tiles) {
    const int count = tiles > limit ? piece_count(tiles, limit) : 0;
    const int first = exclusive_scan<kThreads>(count, splits);
    if (count) cut(pieces, siblings, whole(window, tiles), {first, count});
  });

  int listed = splits;
  for (int wanted = 0; wanted < kClasses; wanted++) {
    for_each_window(counts, windows, [&](int window, int tiles) {
      const bool belongs = window < windows && tiles <= limit && class_of(tiles, float(all_tiles) / windows) == wanted;
      const int place = exclusive_scan<kThreads>(belongs, listed);
      if (belongs) pieces[place] = whole(window, tiles);
    });
  }
  if (threadIdx.x == 0) first_tiles[windows] = all_tiles, *totals = {all_tiles, listed, splits, longest, unsorted};
}
