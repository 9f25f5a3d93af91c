// Dropout from a counter-based hash. call/dropout.py computes the same bits in PyTorch.
//
// Each row of each head has a random odd word, and so has each key. An entry's hash is their product, which costs a
// tile one multiplication for a cell, in either orientation.
#pragma once
#include "common/base.cuh"

struct Dropout {
  const u64* seed;
  alignas(8) u32 threshold;    // hashes below this are dropped
  alignas(8) float gain;       // the factor on what is kept
  alignas(8) bool may_repeat;  // unchecked edges are taken to list a key twice in a row
  const int* repeats;          // whether checked entries do, which the host has not waited to see; or null

  // `slice` is batch * heads + head.
  __device__ u32 row_word(int slice, int row) const {
    const u64 both = __ldg(seed);
    return mix_bits(mix_bits(row ^ u32(both)) ^ mix_bits(slice ^ u32(both >> 32))) | 1;
  }

  __device__ u32 key_word(int key) const { return mix_bits(key + u32(__ldg(seed) >> 32)) | 1; }

  __device__ bool keeps(u32 first_word, u32 second_word) const { return first_word * second_word >= threshold; }

  // In a pattern with repeats, an entry's `position` in `columns` stands for its key.
  __device__ bool keeps(int slice, int row, int key, int position) const {
    const bool by_position = repeats ? __ldg(repeats) : may_repeat;
    return keeps(row_word(slice, row), key_word(by_position ? position : key));
  }
};
