// What the consumers of both back ends share: where a band's rows lie in the tensors, and how its splits are joined.
#pragma once
#include "tile/sums.cuh"

// The roles of the forward and the query pass take equal shares of a row's channels.
constexpr int kShares = kIsKeyPass ? 1 : kRoles;

// `Consumer` derives from it, and gives the `task()`.
template <typename Consumer>
struct Band {
  const int band, role;

  // A row of this band: its place in the window, and in the tensors. A line of -1 is padding.
  __device__ int window_line(int row) const { return band * kBandLines + row / kPack; }
  __device__ Site site(int row) const {
    return {task().batch, head_of(task().unit, row), task().lines[window_line(row)]};
  }

  // The query head of one of this thread's cells, when the tiles are streamed for the `repeat`th time.
  __device__ int head_of_cell(int cell, int repeat) const {
    if (kIsListed) return task().unit * kColumnPack + column_of(cell) % kColumnPack;
    return kIsKeyPass ? task().unit * task().repeats + repeat : head_of(task().unit, own_row(side_of(cell)));
  }

  __device__ bool is_whole() const { return uniform(task().piece.split) == kWhole; }
  __device__ int repeats() const { return kIsKeyPass && kIsGrouped && !kIsListed ? uniform(task().repeats) : 1; }

  // Where this consumer's share starts, if that is `own_dim` channels.
  __device__ int first_channel(int own_dim) const { return kShares > 1 ? role * own_dim : 0; }

  // Stores this consumer's kDim sums of the band's rows, each times its side's factor.
  template <int kDim, int kSums>
  __device__ void store_rows(const View<Element>& to, const float (&sums)[kSums], const float (&factors)[2]) const {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const auto [batch, head, line] = site(own_row(side));
      store_sums<kDim>(to.at(batch, head, line) + first_channel(kDim), sums, side, factors[side], line >= 0);
    }
  }

  // Where this band lies in the split buffers, for split number `split` of the task's batch-head.
  __device__ i64 split_slot(const TilePlan& plan, int split) const {
    return (i64(task().batch_head) * plan.split_count + split) * kBands + band;
  }
  __device__ float* split_sums(const TilePlan& plan, int split, int row) const {
    return plan.splits.sums + (split_slot(plan, split) * kTileSize + row) * kSplitWidth;
  }
  __device__ float* own_split(const TilePlan& plan, int row) const { return split_sums(plan, task().piece.split, row); }

  // Gives each of this warp's 16 rows to a subwarp, a few rows at a time.
  template <typename Visit>
  __device__ static void for_each_row(Visit visit) {
#pragma unroll 1
    for (int done = 0; done < 16; done += kWarpSize / kLanes)
      visit(own_row(0) / 16 * 16 + done + lane_in_warp() / kLanes);
  }

  // After a split is stored: whichever warp is the last to finish its 16 rows joins their splits.
  __device__ void merge_if_last(const Problem& problem, const Gradients& grads, const TilePlan& plan) const {
    const int split = task().piece.split, tail_splits = plan.tail_splits;
    const Siblings siblings =
        plan.split_count ? plan.splits.siblings[split] : Siblings{split / tail_splits * tail_splits, tail_splits};
    u32* counter = plan.splits.counters + split_slot(plan, siblings.first) * 4 + own_row(0) / 16;
    if (!is_last_split<kWarpSize>(counter, kRoles * siblings.count)) return;
    for_each_row([&](int row) {
      const Splits splits = {split_sums(plan, siblings.first, row), kBands * kTileSize * kSplitWidth,
                             uniform(siblings.count)};
      merge_splits(problem, grads, site(row), splits);
    });
  }

 private:
  __device__ const Task& task() const { return static_cast<const Consumer*>(this)->task(); }
};
