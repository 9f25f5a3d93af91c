// Turns the counts of a plan's windows into the list of pieces that the kernels draw from.
//
// Cut windows come first. The others follow in a few classes of falling length, so that the launch ends on short
// tasks, and within a class as they lie, so that neighbours still run together. One block does it all.
#include "common/pieces.cuh"
#include "plan/counts.cuh"
#include "common/scan.cuh"

constexpr int kThreads = 1024;
constexpr int kClasses = 5;

// Starting a task costs a few tiles.
__device__ inline int class_of(int tiles, float mean) {
  const float cost = tiles + 4, usual = mean + 4;
  return (cost < 2.0f * usual) + (cost < 1.35f * usual) + (cost < 0.7f * usual) + (cost < 0.4f * usual);
}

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

// Without `first_tiles`, each window's tiles count from 0. There is room for `windows + most_splits` pieces.
extern "C" __global__ void __launch_bounds__(kThreads)
    schedule_windows(const Count* counts, i64 windows, const __grid_constant__ Cutting cutting, const int* first_tiles,
                     Piece* pieces, Siblings* siblings) {
  const OwnWindows own(counts, windows);
  Lengths own_lengths = {};
  own.for_each([&](int, int tiles) { own_lengths.add(tiles); });
  const Lengths lengths = own_lengths.of_block();

  const auto whole = [&](int window, int tiles) {
    const int first = first_tiles ? __ldg(first_tiles + window) : 0;
    return Piece{window, first, first + tiles, kWhole};
  };
  const int longest = lengths.longest;
  int limit = cutting.most_splits ? cutting.limit(lengths.tiles, windows) : longest, splits = 0;
  const auto splits_of = [&](int tiles) { return splits_needed(tiles, limit); };
  while (longest > limit && block_sum<kThreads>(own.sum(splits_of)) > cutting.most_splits) limit *= 2;
  if (longest > limit)
    own.lay_out(splits, splits_of, [&](int window, int tiles, int first) {
      cut(pieces, siblings, whole(window, tiles), {first, splits_of(tiles)});
    });

  const float mean = float(lengths.tiles) / windows;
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
}
