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

// A window is cut if it is longer than `shortest_piece` and than `most_means` times the mean. Fewer than `busy_windows`
// count as that many, so that a few long ones still fill the GPU. The limit is raised until the splits fit.
struct Cutting {
  i64 shortest_piece, most_means, busy_windows, most_splits;
};

// Each thread has a stretch of the windows.
struct OwnWindows {
  const Count* counts;
  int first, end;

  __device__ OwnWindows(const Count* counts, int windows) : counts(counts) {
    const int share = ceil_div(windows, kThreads);
    first = min(int(threadIdx.x) * share, windows), end = min(first + share, windows);
  }

  template <typename Size>
  __device__ auto sum(Size size) const {
    decltype(size(0)) own = 0;
    for (int window = first; window < end; window++) own += size(__ldg(&counts[window].tiles));
    return own;
  }

  // Lays the windows end to end from `running` on, each as long as `size(tiles)`, and tells `visit` where they begin.
  template <typename Size, typename Visit>
  __device__ void lay_out(int& running, Size size, Visit visit) const {
    int place = exclusive_scan<kThreads>(sum(size), running);
    for (int window = first; window < end; window++) {
      const int tiles = __ldg(&counts[window].tiles);
      visit(window, tiles, place);
      place += size(tiles);
    }
  }
};

// Without `first_tiles`, each window's tiles count from 0. There is room for `windows + most_splits` pieces.
extern "C" __global__ void __launch_bounds__(kThreads)
    schedule_windows(const Count* counts, i64 windows, const __grid_constant__ Cutting cutting, int* first_tiles,
                     Piece* pieces, Siblings* siblings, Totals* totals) {
  __shared__ int longest;
  __shared__ u64 all_tiles;
  if (threadIdx.x == 0) longest = 0, all_tiles = 0;
  __syncthreads();
  const OwnWindows own(counts, windows);
  int own_longest = 0, unsorted = 0, numbered = 0;
  for (int window = own.first; window < own.end; window++)
    own_longest = max(own_longest, counts[window].tiles), unsorted |= counts[window].unsorted;
  own_longest = __reduce_max_sync(kWholeWarp, own_longest);
  const u64 warp_tiles = lane_sum<kWarpSize>(own.sum([](int tiles) { return u64(tiles); }));
  if (lane_in_warp() == 0) atomicMax(&longest, own_longest), atomicAdd(&all_tiles, warp_tiles);
  unsorted = __syncthreads_or(unsorted);
  if (first_tiles)
    own.lay_out(
        numbered, [](int tiles) { return tiles; }, [&](int window, int, int first) { first_tiles[window] = first; });

  const auto whole = [&](int window, int tiles) {
    const int first = first_tiles ? first_tiles[window] : 0;
    return Piece{window, first, first + tiles, kWhole};
  };
  const i64 by_mean = cutting.most_means * all_tiles / max(windows, cutting.busy_windows);
  int limit = cutting.most_splits ? max(cutting.shortest_piece, by_mean) : longest, splits = 0;
  const auto splits_of = [&](int tiles) { return splits_needed(tiles, limit); };
  while (longest > limit && block_sum<kThreads>(own.sum(splits_of)) > cutting.most_splits) limit *= 2;
  if (longest > limit)
    own.lay_out(splits, splits_of, [&](int window, int tiles, int first) {
      cut(pieces, siblings, whole(window, tiles), {first, splits_of(tiles)});
    });

  int listed = splits;
  for (int wanted = 0; wanted < kClasses; wanted++) {
    const float mean = float(all_tiles) / windows;
    const auto belongs = [&](int tiles) { return int(tiles <= limit && class_of(tiles, mean) == wanted); };
    own.lay_out(listed, belongs, [&](int window, int tiles, int place) {
      if (belongs(tiles)) pieces[place] = whole(window, tiles);
    });
  }
  for (int spare = listed + threadIdx.x; spare < windows + cutting.most_splits; spare += kThreads)
    pieces[spare] = {kNoSegment};
  if (threadIdx.x != 0) return;
  if (first_tiles) first_tiles[windows] = numbered;
  *totals = {numbered, listed, splits, longest, unsorted};
}
