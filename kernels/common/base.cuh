// Names that NVRTC lacks, strided tensors, and reductions within a warp.
//
// Structs that the host fills are made of 8-byte slots, in order: see runtime/structs.py.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define QUOTE_EXPANDED(name) #name
#define QUOTE(name) QUOTE_EXPANDED(name)

constexpr int kWarpSize = 32;
constexpr int kTileSize = 64;
constexpr u32 kWholeWarp = 0xffffffffu;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLowestFloat = -3.4028234663852886e38f;

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }
__device__ inline float not_a_number() { return __uint_as_float(0x7fffffffu); }
__device__ inline bool is_finite(float x) { return fabsf(x) < infinity(); }
__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ inline int lane_in_warp() { return threadIdx.x % kWarpSize; }

// Rows of floats move four at a time.
constexpr int kQuad = 4;
__device__ constexpr int in_quads(int count) { return ceil_div(count, kQuad) * kQuad; }

// A number that the host has inverted. Dividing by it takes a few instructions, and by any other some twenty.
struct Divisor {
  alignas(8) u32 value;
  alignas(8) u32 shift;     // the least for which 2^shift >= value
  alignas(8) u32 fraction;  // 2^shift / value - 1, in units of 2^-32 and rounded up

  __device__ friend u32 operator/(u32 x, const Divisor& by) { return (u64(x) + __umulhi(x, by.fraction)) >> by.shift; }
  __device__ friend u32 operator%(u32 x, const Divisor& by) { return x - x / by * by.value; }
};

// A [batch, head, row, ...] tensor with strides in elements. An absent tensor has null data.
template <typename Scalar>
struct View {
  Scalar* data;
  i64 batch_stride, head_stride, row_stride;

  __device__ Scalar* at(int batch, int head, int row = 0) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// Reductions over aligned groups of kWidth lanes. The whole warp calls them, and every lane gets its group's result.
template <int kWidth, typename Real>
__device__ inline Real lane_sum(Real x) {
#pragma unroll
  for (int step = kWidth / 2; step > 0; step /= 2) x += __shfl_xor_sync(kWholeWarp, x, step);
  return x;
}

template <int kWidth, typename Real>
__device__ inline Real lane_max(Real x) {
#pragma unroll
  for (int step = kWidth / 2; step > 0; step /= 2) x = fmax(x, __shfl_xor_sync(kWholeWarp, x, step));
  return x;
}

// Reductions of 32-bit integers over the whole warp. From compute capability 8.0 on, each is one instruction.
#if __CUDA_ARCH__ >= 800
#define WARP_REDUCTION(name, instruction, joined) \
  template <typename Int>                         \
  __device__ inline Int name(Int x) {             \
    return instruction(kWholeWarp, x);            \
  }
#else
#define WARP_REDUCTION(name, instruction, joined)         \
  template <typename Int>                                 \
  __device__ inline Int name(Int x) {                     \
    for (int step = kWarpSize / 2; step > 0; step /= 2) { \
      const Int y = __shfl_xor_sync(kWholeWarp, x, step); \
      x = joined;                                         \
    }                                                     \
    return x;                                             \
  }
#endif
WARP_REDUCTION(warp_sum, __reduce_add_sync, x + y)
WARP_REDUCTION(warp_min, __reduce_min_sync, min(x, y))
WARP_REDUCTION(warp_max, __reduce_max_sync, max(x, y))
WARP_REDUCTION(warp_or, __reduce_or_sync, x | y)
WARP_REDUCTION(warp_and, __reduce_and_sync, (x & y))

// How many of `count` ascending values are less than `bound`.
__device__ inline int count_below(const int* values, int count, int bound) {
  int low = 0;
  while (count > 0) {
    const int half = count / 2;
    const bool below = __ldg(values + u32(low + half)) < bound;
    low += below ? half + 1 : 0;
    count = below ? count - half - 1 : half;
  }
  return low;
}

// The segment that holds `item`, given where each of `count` segments starts.
__device__ inline int segment_of(const int* starts, int count, int item) {
  return count_below(starts, count, item + 1) - 1;
}

// A 32-bit finaliser, with the constants of Chris Wellons's hash prospector.
__device__ inline u32 mix_bits(u32 x) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}
