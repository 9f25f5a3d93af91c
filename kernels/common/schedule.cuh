// How a kernel's tasks map to batch elements and heads, and where the parts of a cut line go.
//
// A line is a query row, or a key in the backward's key pass. A unit is a head, or a run of heads handled as one.
// The sharers of a pattern are the (batch element, unit) pairs that use it.
#pragma once
#include "common/pieces.cuh"
#include "common/problem.cuh"

struct Site {
  int batch, unit, line;
};

struct Schedule {
  alignas(8) u32 pattern_heads;
  alignas(8) u32 units_per_pattern;
  alignas(8) u32 sharers;
  alignas(8) u32 interleave;  // this many sharers take each item together, and so share its trips to memory

  // Splits a task number into one of `items` and a sharer.
  __device__ void locate(u32 task, u32 items, u32& item, u32& sharer) const {
    const u32 group = task / interleave;
    item = group % items;
    sharer = group / items * interleave + task % interleave;
  }

  // Either the pattern or the sharer tells the batch element, and the other's term is zero.
  __device__ Site site(u32 pattern, u32 sharer, int line) const {
    return {int(pattern / pattern_heads + sharer / units_per_pattern),
            int(pattern % pattern_heads * units_per_pattern + sharer % units_per_pattern), line};
  }
};

// How a launch joins the parts of cut lines: see common/merge.cuh.
struct PartBuffers {
  const Siblings* siblings;
  float* sums;    // kPartWidth for each part of each line; a forward part ends with its softmax state
  u32* counters;  // zeros, before and after
};
constexpr int kPartWidth = PASS == FORWARD_PASS ? kValueDim + 4 : PASS == QUERY_PASS ? kKeyDim : kKeyDim + kValueDim;
