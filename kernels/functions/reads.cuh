// How a function reads its numbers, and the tensors that it captured.
#pragma once
#include "ptx/instructions.cuh"

// An integer, a float's bits or an address. A tensor takes its address, then each dimension's size and stride in bytes.
using Slot = i64;

// Reads kBytes of read-only memory if `wanted`, and gives zeros otherwise. It never branches.
template <int kBytes>
__device__ inline auto load_bits_if(const void* from, bool wanted) {
#define LOAD_IF(type, constraint)                                                \
  asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." type " %0, [%1];}" \
      : constraint(bits)                                                         \
      : "l"(from), "r"(int(wanted)))
  if constexpr (kBytes == 8) {
    u64 bits = 0;
    LOAD_IF("u64", "+l");
    return bits;
  } else {
    u32 bits = 0;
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

// An element of a tensor, found one index at a time. Flat is int, or i64 if the tensor's size or strides need that.
template <typename Flat>
struct Spot {
  const Slot* dimension;
  const char* address;
  Flat flat;
  bool is_inside;

  __device__ static Spot first(const Slot* tensor) { return {tensor + 1, (const char*)tensor[0], 0, true}; }

  template <bool kMayBeNegative, typename Int>
  __device__ Spot at(Int index) const {
    if constexpr (sizeof(Int) == 4 && sizeof(Flat) == 4) return step<kMayBeNegative, u32, u32>(index);
    else if constexpr (sizeof(Flat) == 4) return step<kMayBeNegative, u64, u32>(index);
    else return step<kMayBeNegative, u64, u64>(index);
  }

  // Without its sign a negative index is huge, so the smaller of the two is the wrapped one.
  template <bool kMayBeNegative, typename Index, typename Offset>
  __device__ Spot step(Index index) const {
    const Index size = dimension[0], wrapped = kMayBeNegative ? min(index, index + size) : index;
    return {dimension + 2, address + u64(Offset(wrapped)) * Offset(dimension[1]),
            Flat(Offset(flat) * Offset(size) + Offset(wrapped)), bool(is_inside & (wrapped < size))};
  }

  template <typename Scalar>
  __device__ auto read() const {
    return decoded(load_bits_if<sizeof(Scalar)>(address, is_inside), (Scalar*)nullptr);
  }

  __device__ Flat index() const { return is_inside ? flat : -1; }
};
