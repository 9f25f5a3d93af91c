// For kernels in which a thread's number says what it does.
#pragma once
#include "common/base.cuh"

constexpr int kThreads = 256;

__device__ inline i64 thread_in_grid() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
__device__ inline i64 warp_in_grid() { return thread_in_grid() / kWarpSize; }

// Takes the lowest digit, of a base, off a thread's number.
__device__ inline u32 take(i64& number, u32 base) {
  const u32 digit = u64(number) % base;
  number = u64(number) / base;
  return digit;
}
