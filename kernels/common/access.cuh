// Loads and stores of single values, of any type.
#pragma once
#include "ptx/instructions.cuh"

// Reads kBytes of read-only memory if any bit of `wanted` is set. It never branches, and any `otherwise` that is about
// to die costs no instruction.
template <int kBytes>
__device__ inline auto load_bits_if(const void* from, u32 wanted, u32 otherwise = 0) {
#define LOAD_IF(type, constraint)                                                \
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." type " %0, [%1];}" \
      : constraint(bits)                                                         \
      : "l"(from), "r"(wanted))
  if constexpr (kBytes == 8) {
    u64 bits = otherwise;
    LOAD_IF("u64", "+l");
    return bits;
  } else {
    u32 bits = otherwise;
    if constexpr (kBytes == 4) LOAD_IF("u32", "+r");
    else if constexpr (kBytes == 2) LOAD_IF("u16", "+r");
    else LOAD_IF("u8", "+r");
    return bits;
  }
#undef LOAD_IF
}

template <typename Int>
__device__ inline Int decoded(u64 bits, Int*) {
  return Int(bits);
}
__device__ inline float decoded(u64 bits, float*) { return __uint_as_float(u32(bits)); }
__device__ inline float decoded(u64 bits, double*) { return __longlong_as_double(bits); }
__device__ inline float decoded(u64 bits, f16*) { return unpack_pair<f16>(u32(bits)).x; }
__device__ inline float decoded(u64 bits, bf16*) { return unpack_pair<bf16>(u32(bits)).x; }

// One element, as a float unless it is an integer.
template <typename Scalar>
__device__ inline auto load_if(const Scalar* from, bool wanted) {
  return decoded(load_bits_if<sizeof(Scalar)>(from, wanted), (Scalar*)nullptr);
}

template <typename Scalar>
__device__ inline void store_one(Scalar* to, float x) {
  if constexpr (sizeof(Scalar) == 2) to->bits = pack_pair<Scalar>(x, 0);
  else *to = x;
}

// Writes two words if `wanted`. It never branches.
__device__ inline void store_pair_if(void* to, u32 first, u32 second, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2};}" ::"l"(to), "r"(first),
               "r"(second), "r"(int(wanted)));
}

// Keeps a load before this point. The compiler would move it past a branch, to wait for it there.
__device__ inline void pin(u32& word) { asm volatile("" : "+r"(word)); }
__device__ inline void pin(float& word) { asm volatile("" : "+f"(word)); }
