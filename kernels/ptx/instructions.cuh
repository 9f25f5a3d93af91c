// The few PTX instructions that every GPU here has and C++ cannot reach. With them, compiling needs no CUDA headers.
#pragma once
#include "common/base.cuh"

using f32 = float;
struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same value, with its origin hidden: the compiler can neither recompute it later nor work from it earlier.
__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <typename Scalar>
__device__ inline Scalar* opaque(Scalar* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// The lanes of the warp that agree with this one in `bit` of `value`. From C++ it takes twice the instructions.
__device__ inline u32 lanes_agreeing(u32 value, u32 bit) {
  u32 lanes;
  asm volatile(
      "{ .reg .pred is_set; setp.ne.u32 is_set, %1, 0; vote.sync.ballot.b32 %0, is_set, -1; @!is_set not.b32 %0, %0; }"
      : "=r"(lanes)
      : "r"(value & bit));
  return lanes;
}

// The bits of `first` where `mask` is set, and of `second` elsewhere. The compiler cannot trace them back, so it tests
// the result's bits seven at a time.
__device__ inline u32 blend(u32 first, u32 second, u32 mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(first) : "r"(second), "r"(mask));
  return first;
}

// Reads 16 bytes of read-only memory if `wanted`, and gives zeros otherwise. It never branches.
__device__ inline uint4 load_vector_if(const void* from, bool wanted) {
  uint4 x = {0, 0, 0, 0};
  asm("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(from), "r"(int(wanted)));
  return x;
}

__device__ inline void store_word_if(float* to, float x, u32 wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1;}" ::"l"(to), "f"(x), "r"(wanted));
}

// Writes 16 bytes if `wanted`. It never branches.
__device__ inline void store_vector_if(void* to, uint4 x, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(to), "r"(x.x),
               "r"(x.y), "r"(x.z), "r"(x.w), "r"(int(wanted)));
}

// To global memory. Where `atomicAdd` cannot tell that, it brings a loop for shared memory, in which warps diverge.
__device__ inline void add_atomically(float* to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

// The nearest TF32 value, which tensor cores would otherwise truncate to. It needs compute capability 8.0.
__device__ inline u32 round_to_tf32(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Two 16-bit values in a word, the first in the low half.
template <typename Half>
__device__ u32 pack_pair(float first, float second);
template <typename Half>
__device__ float2 unpack_pair(u32 pair);

#if __CUDA_ARCH__ >= 800
template <>
__device__ inline u32 pack_pair<bf16>(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

template <>
__device__ inline u32 pack_pair<f16>(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

#else
template <>
__device__ inline u32 pack_pair<bf16>(float first, float second) {
  const auto to_nearest_even = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  };
  return to_nearest_even(first) | to_nearest_even(second) << 16;
}

template <>
__device__ inline u32 pack_pair<f16>(float first, float second) {
  unsigned short halves[2];
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(first));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(second));
  return halves[0] | u32(halves[1]) << 16;
}
#endif

template <>
__device__ inline float2 unpack_pair<bf16>(u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

template <>
__device__ inline float2 unpack_pair<f16>(u32 pair) {
  float2 values;
  asm("{.reg .b16 first, second; mov.b32 {first, second}, %2; cvt.f32.f16 %0, first; cvt.f32.f16 %1, second;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}
