// Turns the counts of a plan's windows into the list of pieces that the kernels draw from.
//
// Cut windows come first. The others follow in a few classes of falling length, so that the launch ends on short
// tasks, and within a class as they lie, so that neighbours still run together. One block does it all.
#include "common/pieces.cuh"
#include "plan/counts.cuh"
#include "common/scan.cuh"

constexpr int kThreads = 1024;
constexpr int kClasses = 5;

struct Totals {
  i64 tiles, pieces, splits, longest, flaws;
};

// Starting a task costs a few tiles.
__device__ inline int class_of(int tiles, float mean) {
  const float cost = tiles + 4, usual = mean + 4;
  return (cost < 2.0f * usual) + (cost < 1.35f * usual) + (cost < 0.7f * usual) + (cost < 0.4f * usual);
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

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 4
    for (int window = first; window < end; window++) visit(window, __ldg(&counts[window].tiles));
  }

  template <typename Size>
  __device__ int sum(Size size) const {
    int own = 0;
    for_each([&](int, int tiles) { own += size(tiles); });
    return own;
  }

  // Lays the windows end to end from `running` on, each as long as `size(tiles)`, and tells `visit` where they begin.
  template <typename Size, typename Visit>
  __device__ void lay_out(int& running, Size size, Visit visit) const {
    int place = exclusive_scan<kThreads>(sum(size), running);
    for_each([&](int window, int tiles) { visit(window, tiles, place), place += size(tiles); });
  }
};

// Without `first_tiles`, each window's tiles count from 0. There is room for `windows + most_splits` pieces. `totals`
// may be null.
extern "C" __global__ void __launch_bounds__(kThreads)
    schedule_windows(const Count* counts, i64 windows, const __grid_constant__ Cutting cutting, const int* first_tiles,
                     Piece* pieces, Siblings* siblings, Totals* totals) {
  __shared__ int longest, flaws;
  __shared__ u64 all_tiles;
  if (threadIdx.x == 0) longest = 0, flaws = 0, all_tiles = 0;
  __syncthreads();
  const OwnWindows own(counts, windows);
  int own_longest = 0, own_flaws = 0;
  u64 warp_tiles = 0;
  own.for_each([&](int window, int tiles) {
    own_longest = max(own_longest, tiles), warp_tiles += tiles, own_flaws |= __ldg(&counts[window].flaws);
  });
  own_longest = warp_max(own_longest), warp_tiles = lane_sum<kWarpSize>(warp_tiles),
  own_flaws = warp_or(u32(own_flaws));
  if (lane_in_warp() == 0)
    atomicMax(&longest, own_longest), atomicAdd(&all_tiles, warp_tiles), atomicOr(&flaws, own_flaws);
  __syncthreads();

  const auto whole = [&](int window, int tiles) {
    const int first = first_tiles ? __ldg(first_tiles + window) : 0;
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

  const float mean = float(all_tiles) / windows;
  int places[kClasses] = {}, listed = splits;
  const auto take_place = [&](int tiles) {
    const int wanted = tiles <= limit ? class_of(tiles, mean) : kClasses;
    int place = -1;
#pragma unroll
    for (int each = 0; each < kClasses; each++) place = each == wanted ? places[each]++ : place;
    return place;
  };
  own.for_each([&](int, int tiles) { take_place(tiles); });
#pragma unroll
  for (int& place : places) place = exclusive_scan<kThreads>(place, listed);
  own.for_each([&](int window, int tiles) {
    if (const int place = take_place(tiles); place >= 0) pieces[place] = whole(window, tiles);
  });
  for (int spare = listed + threadIdx.x; spare < windows + cutting.most_splits; spare += kThreads)
    pieces[spare] = {kNoSegment};
  if (threadIdx.x == 0 && totals) *totals = {i64(all_tiles), listed, splits, longest, flaws};
}
