// How a kernel's tasks map to batch elements and heads, and where the splits of a cut line go.
//
// A line is a query row, or a key in the backward's key pass. A unit is a head, or a run of heads handled as one.
// A batch-head is a (batch element, unit) pair, numbered among those that use one pattern.
#pragma once
#include "common/pieces.cuh"
#include "common/problem.cuh"

struct Site {
  int batch, unit, line;
};

struct Schedule {
  Divisor pattern_heads, units_per_pattern;
  alignas(8) u32 batch_heads;
  Divisor interleave;  // this many batch-heads take each item together, and so share its trips to memory

  // Splits a task number into one of `items` and a batch-head.
  __device__ void locate(u32 task, const Divisor& items, u32& item, u32& batch_head) const {
    const u32 group = task / interleave;
    item = group % items;
    batch_head = group / items * interleave.value + task % interleave;
  }

  // Either the pattern or the batch-head tells the batch element, and the other's term is zero.
  __device__ Site site(u32 pattern, u32 batch_head, int line) const {
    return {int(pattern / pattern_heads + batch_head / units_per_pattern),
            int(pattern % pattern_heads * units_per_pattern.value + batch_head % units_per_pattern), line};
  }
};

// How a launch joins the splits of cut lines: see common/merge.cuh.
struct SplitBuffers {
  const Siblings* siblings;
  float* sums;    // kSplitWidth for each split of each line; a forward split ends with its softmax state
  u32* counters;  // zeros, before and after
};
constexpr int kKeyWidth = in_quads(kKeyDim);
constexpr int kSplitWidth = PASS == FORWARD_PASS ? kValueDim + kQuad
                            : PASS == QUERY_PASS ? kKeyWidth + in_quads(kKeyFeatures) + in_quads(kValueFeatures)
                                                 : kKeyWidth + kValueDim;
