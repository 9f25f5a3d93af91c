// Keeps the tasks of a query pass that scatters at about the same keys, when the sums of all keys outgrow L2.
//
// A window's tiles ascend in their columns, so tasks that have come equally far add to the same range of the sums,
// which then comes from memory once for all of them. The pipelines add up their progress, and one that is ahead of the
// mean waits. No result depends on it.
#pragma once
#include "tile/layout.cuh"

constexpr bool kMayKeepPace = kIsQueryPass && kScatter;

class Pace {
  static constexpr u32 kTask = 1024, kLead = 16;  // the progress that a task makes, and how far ahead one may be
  static constexpr u32 kOver = 1u << 31;
  // Blocks that have no multiprocessor yet would hold up all the others, so one long wait ends the pacing.
  static constexpr int kPatience = 2048, kNapNanoseconds = 200;

  u32* const total;
  u32 own = 0;

 public:
  __device__ explicit Pace(const TilePlan& plan) : total(kMayKeepPace ? plan.pace : nullptr) {}

  // Before each of a task's `steps`. One warp of a pipeline is enough to hold it back.
  __device__ void keep(u32 step, u32 steps) {
    if (!total) return;
    const u32 gain = kTask * (step + 1) / steps - kTask * step / steps;
    const u32 least_total = (max(own, kLead) - kLead) * gridDim.x * PIPELINES;
    if (is_elected()) atomicAdd(total, gain);
    own += gain;
    int naps = 0;
#pragma unroll 1
    for (; naps < kPatience && u32(uniform(*static_cast<volatile u32*>(total))) < least_total; naps++)
      __nanosleep(kNapNanoseconds);
    if (naps == kPatience) end();
  }

  // Nobody waits any more.
  __device__ void end() const {
    if (total && is_elected()) atomicOr(total, kOver);
  }
};
