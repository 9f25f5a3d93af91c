// The float32 sums that a key pass adds query gradients to, before the scale. They lie as its threads hold them, so
// that each atomic instruction covers consecutive bytes.
#pragma once
#include "common/problem.cuh"
#include "ptx/ampere.cuh"

#if RELAYS
// A tile of rows at a time, and in it eight channels at a time.
struct QuerySums {
  static constexpr int kHeads = 1, kRows = 64, kWarpRows = 16, kChannels = 8, kStepFloats = kRows * kChannels;

  struct alignas(8) Progress {
    u32 squares;                         // see sm90/courier.cuh
    bool is_rounded[kRows / kWarpRows];  // see sm90/rounding.cuh
  };

  float* data;
  Progress* progress;     // for each tile
  alignas(8) int groups;  // the heads of a batch element
  alignas(8) int rows;    // in whole tiles
  alignas(8) u32 held;    // how many heads have sums at a time

  __device__ i64 tile_of(int batch, int head, u32 row) const {
    return i64(u32(batch * groups + head) % held) * (u32(rows) / kRows) + row / kRows;
  }

  // A row's first channel.
  __device__ float* at(int batch, int head, u32 row) const {
    return data + tile_of(batch, head, row) * kRows * kKeyDim + row % kRows * kChannels;
  }

  // The first window to reach a tile overwrites it.
  __device__ void clear(int batch, int head, u32 row, int lane, int) const {
    if (row % kRows == 0 && lane == 0) progress[tile_of(batch, head, row)] = {};
  }
  __device__ bool has_sums(int batch, int head, int row) const {
    return progress[tile_of(batch, head, row)].squares > 0;
  }
  __device__ bool is_rounded(int batch, int head, u32 row) const {
    return progress[tile_of(batch, head, row)].is_rounded[row % kRows / kWarpRows];
  }

  // Four channels, from a multiple of four.
  __device__ static float4 read(const float* row, u32 channel) {
    return __ldg(reinterpret_cast<const float4*>(row + channel / kChannels * kStepFloats + channel % kChannels));
  }
};
#else
// Eight heads of one row side by side, 16 channels at a time, of which a lane has two pairs, eight apart.
struct QuerySums {
  static constexpr int kHeads = 8, kChannels = 16, kSteps = ceil_div(kKeyDim, kChannels);
  static constexpr int kStepFloats = kHeads * kChannels;

  float* data;
  u32* progress;          // absent
  alignas(8) int groups;  // of heads, in a batch element
  alignas(8) int rows;
  alignas(8) u32 held;  // all the heads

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

  // So many `lanes` zero a head's sums together.
  __device__ void clear(int batch, int head, int row, int lane, int lanes) const {
    for (int vector = lane; vector < 4 * kSteps; vector += lanes) {
      const int first = kAtomicFloats == 4 ? place(vector / 4, vector % 4, 0) : place(vector / 4, 0, vector % 4);
      *reinterpret_cast<float4*>(at(batch, head, row) + first) = {};
    }
  }
  __device__ bool has_sums(int, int, int) const { return true; }
  __device__ bool is_rounded(int, int, int) const { return false; }

  __device__ static float4 read(const float* head, int channel) {
    const float2 first = read_pair(head, channel), second = read_pair(head, channel + 2);
    return {first.x, first.y, second.x, second.y};
  }

  __device__ static float2 read_pair(const float* head, int channel) {
    const float* first = head + place(channel / kChannels, channel % 8 / 2, channel / 8 % 2 * 2);
    if (kAtomicFloats == 4) return __ldg(reinterpret_cast<const float2*>(first));
    return {__ldg(first), __ldg(first + place(0, 0, 1))};
  }
};
#endif
