// How a function reads its numbers, and the tensors that it captured.
#pragma once
#include "common/access.cuh"

// An integer, a float's bits or an address. A tensor takes its address, then each dimension's size and stride in bytes.
using Slot = i64;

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
    return load_if(reinterpret_cast<const Scalar*>(address), is_inside);
  }

  __device__ Flat index() const { return is_inside ? flat : -1; }
};
