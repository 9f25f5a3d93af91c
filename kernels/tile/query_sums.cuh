// The float32 sums that a key pass with SCATTER adds query gradients to, before the scale.
//
// They lie as a warp holds them, so that each atomic instruction covers 512 consecutive bytes: eight heads of one row
// side by side, 16 channels at a time, of which a lane has two pairs, eight apart.
#pragma once
#include "common/problem.cuh"

struct QuerySums {
  static constexpr int kHeads = 8, kChannels = 16, kSteps = ceil_div(kKeyDim, kChannels);
  static constexpr int kStepFloats = kHeads * kChannels;

  float* data;
  alignas(8) int groups;  // of heads, in a batch element
  alignas(8) int rows;

  // A head's first 16 channels.
  __device__ float* at(int batch, int head, int row) const {
    return data + ((i64(batch) * groups + head / kHeads) * rows + row) * (kSteps * kStepFloats) +
           head % kHeads * kChannels;
  }

  __device__ static constexpr int place(int channel) {
    return channel / kChannels * kStepFloats + channel % 8 / 2 * 4 + channel / 8 % 2 * 2 + channel % 2;
  }
};
