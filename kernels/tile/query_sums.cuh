// The float32 sums that a key pass with SCATTER adds query gradients to, before the scale.
//
// They lie as a warp holds them, so that each atomic instruction covers consecutive bytes: eight heads of one row side
// by side, 16 channels at a time, of which a lane has two pairs, eight apart.
#pragma once
#include "common/problem.cuh"
#include "ptx/ampere.cuh"

struct QuerySums {
  static constexpr int kHeads = 8, kChannels = 16, kSteps = ceil_div(kKeyDim, kChannels);
  static constexpr int kStepFloats = kHeads * kChannels;

  float* data;
  alignas(8) int groups;  // of heads, in a batch element
  alignas(8) int rows;

  // A head's first channel.
  __device__ float* at(int batch, int head, int row) const {
    return data + ((i64(batch) * groups + head / kHeads) * rows + row) * (kSteps * kStepFloats) +
           head % kHeads * 4 * kAtomicFloats;
  }

  // From there, to number `i` of the four floats that a lane of the quad has in a step.
  __device__ static int place(int step, int lane, int i) {
    return step * kStepFloats + (kAtomicFloats == 4 ? 4 * lane + i : kWarpSize * i + lane);
  }

  // `x` are one side's sums, as a lane of the quad holds them.
  __device__ static void add(float* head, int lane, const float* x) {
#pragma unroll
    for (int step = 0; step < kSteps; step++, x += 8) {
      if constexpr (kAtomicFloats == 4) {
        add_atomically(head + place(step, lane, 0), float4{x[0], x[1], x[4], x[5]});
      } else {
#pragma unroll
        for (int i = 0; i < 4; i++) add_atomically(head + place(step, lane, i), x[i / 2 * 4 + i % 2]);
      }
    }
  }

  // Zeroes one of a head's 4 * kSteps vectors.
  __device__ static void clear(float* head, int vector) {
    const int own = vector % 4;
    *reinterpret_cast<float4*>(head +
                               (kAtomicFloats == 4 ? place(vector / 4, own, 0) : place(vector / 4, 0, own))) = {};
  }

  // An even channel, and the next.
  __device__ static float2 read_pair(const float* head, int channel) {
    const float* first = head + place(channel / kChannels, channel % 8 / 2, channel / 8 % 2 * 2);
    if (kAtomicFloats == 4) return __ldg(reinterpret_cast<const float2*>(first));
    return {__ldg(first), __ldg(first + place(0, 0, 1))};
  }
};
