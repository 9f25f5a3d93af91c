// Where the gradients of learnt tensors are added up, by atomics. totals.cu clears them first and rounds them last.
#pragma once
#include "common/base.cuh"

// An exact sum of floats, which therefore has no order. Bin n counts units of 2^(32 n - 150), and has room for 2^31
// amounts of any size.
struct ExactSum {
  static constexpr int kBins = 9, kBinBits = 32;
  u64 bins[kBins];
  float not_finite;

  __device__ void add(float amount) {
    if (!is_finite(amount)) return void(atomicAdd(&not_finite, amount));
    const u32 bits = __float_as_uint(amount), exponent = bits >> 23 & 0xff, place = max(exponent, 1u);
    const u64 units = u64(bits & 0x7fffff | (exponent ? 0x800000 : 0)) << place % kBinBits;
    const u64 low = u32(units), high = units >> kBinBits;
    if (low) atomicAdd(bins + place / kBinBits, amount < 0 ? -low : low);
    if (high) atomicAdd(bins + place / kBinBits + 1, amount < 0 ? -high : high);
  }
};

// Of one tensor. A small one has several copies, so that blocks do not contend for its addresses.
struct Total {
  void* sums;             // [copies, ways, length], of float or ExactSum
  alignas(8) u32 copies;  // a power of two
  i64 length;

  // Elements are dealt out to the ways in turn. Where each lane holds kWays in a row, a warp's then lie side by side.
  __device__ i64 place(u32 copy, int ways, u64 index) const {
    return (copy * ways + u32(index) % ways) * length + index / ways;
  }
};

template <bool kIsExact, int kWays = 1>
struct GlobalSink {
  const Total* totals;

  template <typename Flat>
  __device__ void operator()(int place, Flat index, float amount) const {
    if (index < 0 || amount == 0) return;
    const Total& total = totals[place];
    const i64 at = total.place(blockIdx.x & (total.copies - 1), kWays, index);
    if constexpr (kIsExact) static_cast<ExactSum*>(total.sums)[at].add(amount);
    else asm volatile("red.global.add.f32 [%0], %1;" ::"l"(static_cast<float*>(total.sums) + at), "f"(amount));
  }
};
