// Dropout from a counter-based hash. call/dropout.py computes the same bits for the staged engine.
#pragma once
#include "common/base.cuh"

struct Dropout {
  const u64* seed;
  alignas(8) u32 threshold;  // hashes below this are dropped
  alignas(8) float gain;     // the factor on what is kept

  // `slice` is batch * heads + head, and `position` is the entry's place in its head's columns.
  __device__ bool keeps(int slice, int position) const {
    const u64 key = __ldg(seed);
    return mix_bits(mix_bits(position ^ u32(key)) ^ mix_bits(slice ^ u32(key >> 32))) >= threshold;
  }
};
